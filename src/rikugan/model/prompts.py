"""From what a user types to token ids: text, ids, chat messages or a `Prompt`. Nothing is truncated or padded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from rikugan.core.errors import PromptError, whole_number

if TYPE_CHECKING:
    from rikugan.model.binding import Binding

Messages = Sequence[Mapping[str, Any]]
_MOST_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class Prompt:
    """Text or chat messages, with an image and named parts.

    A span is a piece of the text that occurs once, or a pair (start, stop) of character offsets.
    """

    text: str | Messages
    image: Any = None
    spans: Mapping[str, str | tuple[int, int]] | None = None


Input = str | Sequence[int] | Messages | Prompt


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    spans: dict[str, tuple[int, ...]] = field(default_factory=dict)
    bos: bool = False


def is_many(x: Any) -> bool:
    """Whether `x` is a list of inputs, rather than one input that is a list."""
    if hasattr(x, "ndim"):
        return bool(x.ndim == 2 and len(x) > 1)
    if not isinstance(x, list | tuple) or not x:
        return False
    return isinstance(x[0], str | Prompt | list | tuple) or getattr(x[0], "ndim", 0) > 0


def encode(binding: Binding, x: Input, bos: bool | None = None) -> Encoded:
    """`bos`: None leaves it to the tokenizer or template, True ensures one, False removes it."""
    tokenizer = binding.vocabulary.tokenizer
    prompt = x if isinstance(x, Prompt) else Prompt(x) if isinstance(x, str) or _is_chat(x) else None  # type: ignore[arg-type]
    ids, spans = (_checked_ids(x), {}) if prompt is None else _tokenize(binding, prompt)

    bos_id = getattr(tokenizer, "bos_token_id", None)
    if bos_id is None and bos is not None:
        bos_id = getattr(binding.config, "bos_token_id", None)
    if bos and bos_id is None:
        raise PromptError(f"bos=True, but {binding.shape.name} has no beginning-of-sequence token.")
    shift = 0 if bos is None else int(bos) - (ids[:1] == [bos_id])
    ids = [bos_id, *ids] if shift > 0 and bos_id is not None else ids[max(0, -shift) :]
    _require_fit(binding, ids)
    moved = {name: tuple(p + shift for p in positions if p + shift >= 0) for name, positions in spans.items()}
    return Encoded(tuple(ids), moved, ids[0] == bos_id)


def _is_chat(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Mapping)


def _checked_ids(x: Any) -> list[int]:
    if hasattr(x, "tolist"):
        x = x.tolist()
        x = x[0] if isinstance(x, list) and len(x) == 1 and isinstance(x[0], list) else x
    if not isinstance(x, list | tuple | range):
        raise PromptError(
            f"A prompt is text, a list of token ids, chat messages or an rk.Prompt, but this is {type(x).__name__}."
        )
    return [whole_number(token, "Each token id", PromptError) for token in x]


def _tokenize(binding: Binding, prompt: Prompt) -> tuple[list[int], dict[str, tuple[int, ...]]]:
    tokenizer, name = binding.vocabulary.tokenizer, binding.shape.name
    if prompt.image is not None:
        raise PromptError(f"{name} reads text only, so it can't take an image.")
    if tokenizer is None:
        raise PromptError("This Prober has no tokenizer. Pass token ids, or use rk.Prober(model, tokenizer).")
    is_chat = not isinstance(prompt.text, str)
    text = prompt.text if isinstance(prompt.text, str) else _render(binding, prompt.text)
    _require_text(binding, text)
    found = tokenizer(text, add_special_tokens=not is_chat, return_offsets_mapping=bool(prompt.spans), verbose=False)
    ids: list[int] = list(found["input_ids"])
    doubled = int(
        not is_chat and ids[:2] == [tokenizer.bos_token_id] * 2 and not text.startswith(tokenizer.bos_token * 2)
    )
    offsets = found["offset_mapping"][doubled:] if prompt.spans else []
    return ids[doubled:], {label: _span(label, span, text, offsets) for label, span in (prompt.spans or {}).items()}


def _render(binding: Binding, messages: Messages) -> str:
    tokenizer = binding.vocabulary.tokenizer
    if not tokenizer.chat_template:
        raise PromptError(f"{binding.shape.name} has no chat template. Pass plain text, or load an instruct model.")
    if not _is_chat(messages):
        raise PromptError("A Prompt's text must be a string, or a list of chat messages.")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
            raise PromptError(
                f"Chat message {number} must be like {{'role': 'user', 'content': '…'}}: {message!r:.200}"
            )
    prefilled = messages[-1]["role"] == "assistant"
    try:
        return str(
            tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
            )
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise PromptError(f"The chat template of {binding.shape.name} refused these messages: {error}") from error


def _require_text(binding: Binding, text: str) -> None:
    limit = binding.shape.context_length
    if not text:
        raise PromptError(_empty(limit))
    if limit is not None and len(text) > limit * _MOST_CHARACTERS_PER_TOKEN:
        raise PromptError(
            f"The prompt has {len(text):,} characters, far past the {limit} tokens that {binding.shape.name} reads. "
            "Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"Character {error.start} of the prompt is not valid Unicode. Was it read with the wrong encoding?"
        ) from error


def _require_fit(binding: Binding, ids: list[int]) -> None:
    shape = binding.shape
    if not ids:
        raise PromptError(_empty(shape.context_length))
    if shape.context_length is not None and len(ids) > shape.context_length:
        raise PromptError(
            f"The prompt has {len(ids)} tokens, but {shape.name} reads at most {shape.context_length}. Shorten it."
        )
    for position, token in enumerate(ids):
        if not 0 <= token < shape.vocab_size:
            raise PromptError(
                f"Token {position} has the id {token}, but {shape.name} has ids from 0 to {shape.vocab_size - 1}."
            )


def _empty(limit: int | None) -> str:
    return f"The prompt is empty. It needs at least 1 token{'' if limit is None else f', and at most {limit}'}."


def _span(name: str, span: str | tuple[int, int], text: str, offsets: list[tuple[int, int]]) -> tuple[int, ...]:
    if name in ("all", "last", "text", "visual"):
        raise PromptError(f"A span can't be called {name!r}, which already selects positions. Rename it.")
    if isinstance(span, str):
        if not span or text.count(span) != 1:
            raise PromptError(
                f"The span {name!r} is {span!r}, which occurs {text.count(span)} times in the prompt. "
                "Give a piece that occurs once, or (start, stop) character offsets."
            )
        span = (text.index(span), text.index(span) + len(span))
    start, stop = span
    positions = tuple(p for p, (left, right) in enumerate(offsets) if left < stop and right > start)
    if not positions or not 0 <= start < stop <= len(text):
        raise PromptError(f"The span {name!r} is characters {start} to {stop}, but the prompt has {len(text)}.")
    return positions
