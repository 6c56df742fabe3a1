"""From what a user types to token ids: text, ids, chat messages or a `Prompt`. Nothing is truncated or padded."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from rikugan.core.errors import Advice, PromptError, whole_number
from rikugan.core.files import PathLike
from rikugan.core.limits import bounded
from rikugan.core.positions import ENCODER
from rikugan.model.inputs import chat, framing, vision
from rikugan.model.inputs import messages as layout
from rikugan.model.inputs.chat import TemplateOptions
from rikugan.model.inputs.media import Media
from rikugan.model.inputs.messages import Messages
from rikugan.model.seq2seq.inputs import joined

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding

NO_TOKENIZER = Advice(
    "This Prober has no tokenizer. Pass token ids, or use rk.Prober(model, tokenizer).",
    page="This model came without a tokenizer, so it can't read text. Load another.",
)
_MOST_CHARACTERS_PER_TOKEN = 256
_SEPARATOR = "<|endoftext|>"
SPAN_MARK = re.compile(r"\[\[(\w{1,40}):(.{1,2000}?)\]\]", re.DOTALL)
MESSAGE, TURN = "last_message", "last_turn"
"""Spans that every chat has: its last message, and that with the rest of the prompt."""


@dataclass(frozen=True)
class Prompt:
    """Text or chat messages, with images and named parts.

    Args:
        text: Text or chat messages. With an image, plain text becomes a user's turn, unless it holds the model's own
            image placeholder.
        image: A file's name, a PIL image or an array; or a list of them, whose positions are "image0", "image1" and so
            on. A message may also hold its own, as the part `{"type": "image", "image": …}`.
        spans: Names for parts of the text, which then serve as positions. Each is a piece of the text that occurs once,
            or a pair (start, stop) of character offsets.
        tiles: Whether to cut a large image into tiles. By default the processor decides.
        template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.
        decoder: For an encoder-decoder, the text or the token ids that its decoder has written so far.

    Example:
        >>> prompt = rk.Prompt("The Eiffel Tower is in", spans={"subject": "Eiffel Tower"})
        >>> p.run(prompt).read("blocks.0.hook_resid_post", "subject")
    """

    text: str | Messages = ""
    image: Any = None
    spans: Mapping[str, str | tuple[int, int]] | None = None
    tiles: bool | None = None
    template_options: TemplateOptions | None = None
    decoder: str | Sequence[int] | None = None

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in vars(self).items() if name != "text" and value is not None)
        return f"Prompt({', '.join([repr(self.text), *named])})"

    @classmethod
    def marked(
        cls, text: str, *, image: Any = None, tiles: bool | None = None, template_options: TemplateOptions | None = None
    ) -> Prompt:
        """Make a prompt from text whose spans are written in place.

        Args:
            text: With each span as [[name:its text]]. A space before one joins it.
            image: A file's name, a PIL image or an array; or a list of them.
            tiles: Whether to cut a large image into tiles. By default the processor decides.
            template_options: Variables for the chat template, as in `{"enable_thinking": False}` or `{"tools": […]}`.

        Returns:
            The prompt, without the marks.

        Raises:
            PromptError: A name is used twice.

        Example:
            >>> rk.Prompt.marked("The [[subject:Eiffel Tower]] is in").spans
        """
        if not isinstance(text, str):
            raise PromptError("Only plain text can be marked. For a chat, use rk.Prompt(messages, spans={name: text}).")
        plain, spans = "", {}
        for index, piece in enumerate(pieces := SPAN_MARK.split(text)):
            if index % 3 == 2:
                if pieces[index - 1] in spans:
                    raise PromptError(f"The span {pieces[index - 1]!r} is marked twice. Give each its own name.")
                spans[pieces[index - 1]] = (len(plain) - plain.endswith(" "), len(plain) + len(piece))
            plain += piece if index % 3 != 1 else ""
        return cls(plain, image, spans or None, tiles, template_options)

    @property
    def has_images(self) -> bool:
        """Whether it has any, beside its text or in its messages."""
        return bool(_beside(self)) or (chat.is_chat(self.text) and layout.holds_images(self.text))

    @property
    def with_marks(self) -> str:
        """The inverse of `marked`."""
        text = str(self.text)
        for name, (start, stop) in reversed(dict[str, Any](self.spans or {}).items()):
            start += text[start] == " "
            text = f"{text[:start]}[[{name}:{text[start:stop]}]]{text[stop:]}"
        return text


def _beside(prompt: Prompt) -> list[Any]:
    return list(prompt.image) if isinstance(prompt.image, list | tuple) else [prompt.image] * (prompt.image is not None)


Input = str | Sequence[int] | Messages | Prompt | Mapping[str, Any] | Image | PathLike


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    spans: dict[str, tuple[int, ...]] = field(default_factory=dict)
    bos: bool = False
    media: Media | None = None


def is_many(x: Any) -> bool:
    """Whether `x` is a list of inputs, rather than one input that is a list."""
    if hasattr(x, "ndim"):
        pixels = hasattr(x, "is_floating_point") and x.is_floating_point()
        return bool(x.ndim == (4 if pixels else 2) and len(x) > 1 and str(x.dtype) != "uint8")
    if not isinstance(x, list | tuple) or not x:
        return False
    if isinstance(x[0], Mapping):
        return "input_ids" in x[0] or "pixel_values" in x[0]
    return isinstance(x[0], str | Prompt | list | tuple | Image | os.PathLike) or getattr(x[0], "ndim", 0) > 0


def encode(
    binding: Binding, x: Any, bos: bool | None = None, template_options: TemplateOptions | None = None
) -> Encoded:
    """`bos`: None leaves it to the tokenizer or template, True ensures one, False removes it."""
    if template_options is not None:
        x = _with_options(x, template_options)
    if isinstance(x, Encoded):
        return x
    tokenizer = binding.vocabulary.tokenizer
    ids, spans, media = _read(binding, x)
    if media is not None:
        has_bos = binding.traits.reads_text and ids[0] == getattr(tokenizer, "bos_token_id", None)
        if bos not in (None, has_bos):
            raise PromptError("With an image, the processor decides about BOS. Leave bos= out.")
        _require_fit(binding, ids, skip=set(media.layout.visual if binding.traits.reads_text else range(len(ids))))
        return Encoded(tuple(ids), spans | media.layout.spans, has_bos, media)

    bos_id = _added_bos(binding) if bos is None else bos_id_of(binding)
    if bos and bos_id is None:
        raise PromptError(f"bos=True, but {binding.shape.name} has no beginning-of-sequence token.")
    shift = 0 if bos is None else int(bos) - (ids[:1] == [bos_id])
    ids = [bos_id, *ids] if shift > 0 and bos_id is not None else ids[max(0, -shift) :]
    moved = {name: tuple(p + shift for p in positions if p + shift >= 0) for name, positions in spans.items()}
    decoder = _decoder_of(binding, x)
    if binding.stacks is None or not ids:
        _require_fit(binding, ids)
    else:
        tokenized = isinstance(x, str) or (isinstance(x, Prompt) and isinstance(x.text, str))
        ids, moved = joined(binding, binding.stacks, ids, moved, decoder, tokenized=tokenized)
        _require_fit(binding, ids[: len(moved[ENCODER])])
        _require_fit(binding, ids[len(moved[ENCODER]) :])
    return Encoded(tuple(ids), moved, ids[0] == bos_id)


def _decoder_of(binding: Binding, x: Any) -> str | list[int] | None:
    given = x.get("decoder_input_ids") if isinstance(x, Mapping) else x.decoder if isinstance(x, Prompt) else None
    if given is not None and binding.stacks is None:
        raise PromptError(f"{binding.shape.name} is {binding.traits.noun}, so it has no decoder to give text to.")
    return given if given is None or isinstance(given, str) else _checked_ids(given)


def _added_bos(binding: Binding) -> int | None:
    found = framing.class_id(binding)
    return getattr(binding.vocabulary.tokenizer, "bos_token_id", None) if found is None else found


def bos_id_of(binding: Binding) -> int | None:
    found = _added_bos(binding)
    return getattr(binding.config, "bos_token_id", None) if found is None else found


def opening_id(binding: Binding) -> int | None:
    """A token to stand before a text and be its attention sink: BOS, or else the one that separates documents.

    Where the tokenizer adds no BOS the separator comes first, since the BOS of some chat models opens a turn.
    """
    if binding.stacks is not None:
        return None
    tokenizer, separator = binding.vocabulary.tokenizer, None
    if tokenizer is not None and tokenizer("a")["input_ids"][0] != tokenizer.bos_token_id:
        separator = tokenizer.get_added_vocab().get(_SEPARATOR)
    ends = (getattr(source, "eos_token_id", None) for source in (binding.config, tokenizer))
    named = (separator, bos_id_of(binding), *(end[0] if isinstance(end, list) and end else end for end in ends))
    return next((token for token in named if isinstance(token, int) and 0 <= token < binding.shape.n_tokens), None)


def _with_options(x: Any, options: TemplateOptions) -> Any:
    """They are added to a Prompt's own, and win over them."""
    if not isinstance(options, Mapping):
        raise PromptError(f"template_options is a dict such as {{'enable_thinking': False}}, not {options!r:.80}.")
    if isinstance(x, Prompt):
        return replace(x, template_options={**(x.template_options or {}), **options})
    if chat.is_chat(x):
        return Prompt(x, template_options=options)
    _require_no_options(options)
    return x


def _require_no_options(options: TemplateOptions | None) -> None:
    if options:
        raise PromptError(
            "Template options are for chat messages, and this input doesn't go through a chat template. "
            "Give [{'role': 'user', 'content': '…'}], or leave them out."
        )


def _read(binding: Binding, x: Any) -> tuple[list[int], dict[str, tuple[int, ...]], Media | None]:
    prompt = Prompt(image=x) if isinstance(x, Image | os.PathLike) else x
    if not binding.traits.reads_images and (getattr(prompt, "image", None) is not None or _has_pixels(x)):
        raise PromptError(f"{binding.shape.name} reads text only, so it can't take an image.")
    if _has_pixels(x):
        ids, media = vision.from_processed(binding, x)
        return ids, {}, media
    if not binding.traits.reads_text:
        if isinstance(prompt, Prompt) and (prompt.text or prompt.image is None):
            raise PromptError(f"{binding.shape.name} is {binding.traits.noun}, and reads no text. Give just an image.")
        ids, media = vision.to_classify(binding, prompt.image if isinstance(prompt, Prompt) else x)
        return ids, {}, media
    if isinstance(x, Mapping) and "input_ids" in x:
        framing.require_usual_types(binding, x, ids := vision.unpadded_ids(x))
        return ids, {}, None
    if isinstance(x, str) or chat.is_chat(x):
        prompt = Prompt(x)
    if not isinstance(prompt, Prompt):
        return _checked_ids(x), {}, None
    text_only = binding.spec.task != "vision-language" or not prompt.has_images
    return (*_tokenize(binding, prompt), None) if text_only else _tokenize_with_images(binding, prompt)


def _has_pixels(x: Any) -> bool:
    return isinstance(x, Mapping) and "pixel_values" in x


def _tokenize_with_images(binding: Binding, prompt: Prompt) -> tuple[list[int], dict[str, tuple[int, ...]], Media]:
    own, place, images = prompt.text, vision.placeholder(binding), _beside(prompt)
    options, message = prompt.template_options, None
    if isinstance(own, str) and (place in own or not binding.chat_template_owner):
        _require_no_options(options)
        text = own if place in own else place * len(images) + own
    else:
        messages = [{"role": "user", "content": own}] if isinstance(own, str) else own
        messages, images = layout.take_images(messages, images, place=binding.chat_template_owner is binding.processor)
        text = chat.render(binding, messages, options, image=True)
        if not isinstance(own, str) and binding.vocabulary.tokenizer.is_fast:
            message = chat.last_message_span(binding, messages, text, options, image=True)
    _require_text(binding, text)
    ids, media = vision.with_images(binding, text, images, prompt.tiles)
    if not prompt.spans and message is None:
        return ids, {}, media
    found = binding.vocabulary.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    places = [each.span() for each in re.finditer(re.escape(place), text)]
    moved = _after_expansion(found["input_ids"], found["offset_mapping"], places, ids, media)
    typed, origin = (own, text.rfind(own)) if isinstance(own, str) and own in text else (text, 0)
    offsets = [(left - origin, right - origin) for left, right in found["offset_mapping"]]
    spans = {}
    for label, span in (prompt.spans or {}).items():
        if label in media.layout.spans.keys() - {"visual"}:
            raise PromptError(f"A span can't be called {label!r}, which selects that image. Rename it.")
        if not moved.keys() >= set(positions := _span(label, span, typed, offsets)):
            raise PromptError(f"The span {label!r} touches the image's tokens. Mark only text.")
        spans[label] = tuple(moved[position] for position in positions)
    if message is not None and message[0] < message[1] and MESSAGE not in spans:
        inside = _span(MESSAGE, message, text, offsets)
        start = max((new + 1 for old, new in moved.items() if old < inside[0]), default=0)
        stop = min((new for old, new in moved.items() if old > inside[-1]), default=len(ids))
        spans |= {MESSAGE: tuple(range(start, stop)), TURN: tuple(range(start, len(ids)))}
    return ids, spans, media


def _after_expansion(
    plain: list[int], offsets: list[tuple[int, int]], places: list[tuple[int, int]], ids: list[int], media: Media
) -> dict[int, int]:
    """Where each token of the text lies among `ids`, once the processor has put an image's tokens at each place."""
    taken = [[n for n, (left, right) in enumerate(offsets) if left < stop and right > start] for start, stop in places]
    images = [image.visual for image in media.layout.images]
    old = zip([0, *(own[-1] + 1 for own in taken)], [*(own[0] for own in taken), len(plain)], strict=True)
    new = zip([0, *(own[-1] + 1 for own in images)], [*(own[0] for own in images), len(ids)], strict=True)
    matcher, moved = SequenceMatcher(None, plain, ids, autojunk=False), dict[int, int]()
    for (start, stop), (first, end) in zip(old, new, strict=True):
        if start == 0:
            shift = int(ids[0] != plain[0])
        elif stop == len(plain):
            shift = len(ids) - len(plain)
        else:
            match = matcher.find_longest_match(start, stop, first, end)
            shift = match.b - match.a
        moved |= {n: n + shift for n in range(start, stop) if first <= n + shift < end and ids[n + shift] == plain[n]}
    return moved


def _checked_ids(x: Any) -> list[int]:
    if hasattr(x, "tolist"):
        x = x.tolist()
        x = x[0] if isinstance(x, list) and len(x) == 1 and isinstance(x[0], list) else x
    if not isinstance(x, list | tuple | range):
        raise PromptError(
            f"A prompt is text, a list of token ids, chat messages or an rk.Prompt, but this is {type(x).__name__}."
        )
    return [whole_number(token, "Each token id", PromptError) for token in bounded(x, "token ids", PromptError)]


def _tokenize(binding: Binding, prompt: Prompt) -> tuple[list[int], dict[str, tuple[int, ...]]]:
    tokenizer = binding.vocabulary.tokenizer
    if tokenizer is None:
        raise PromptError(NO_TOKENIZER)
    is_chat, options = not isinstance(prompt.text, str), prompt.template_options
    if not is_chat:
        _require_no_options(options)
    text = prompt.text if isinstance(prompt.text, str) else chat.render(binding, prompt.text, options)
    _require_text(binding, text)
    placed = bool(prompt.spans) or (is_chat and tokenizer.is_fast)
    found = tokenizer(
        text,
        add_special_tokens=not is_chat,
        return_offsets_mapping=placed,
        return_special_tokens_mask=True,
        verbose=False,
    )
    ids: list[int] = list(found["input_ids"])
    # The mask marks only what the tokenizer added. Its BOS goes if the text brings one.
    doubled = int(ids[:2] == [_added_bos(binding)] * 2 and found["special_tokens_mask"][0])
    ids = framing.without_second_close(binding, ids, found["special_tokens_mask"])
    ids, offsets = ids[doubled:], found["offset_mapping"][doubled:] if placed else []
    spans = {label: _span(label, span, text, offsets) for label, span in (prompt.spans or {}).items()}
    if placed and not isinstance(prompt.text, str) and MESSAGE not in spans:
        with suppress(PromptError):  # the message is empty, or not plain text
            span = chat.last_message_span(binding, prompt.text, text, options)
            spans[MESSAGE] = _span(MESSAGE, span, text, offsets)
    if MESSAGE in spans:
        spans[TURN] = tuple(range(spans[MESSAGE][0], len(ids)))
    return ids, spans


def conversation(binding: Binding, messages: Messages) -> Prompt:
    """The chat itself, or for a model with no template, its messages joined into one text to continue."""
    if binding.chat_template_owner is not None:
        return Prompt(messages)
    listed, text, start = layout.checked(messages), "", 0
    layout.require_text_only(listed, f"{binding.shape.name}, which has no chat template,")
    for message in listed:
        content = layout.as_text(message)
        gap = message["role"] != "assistant" and text[-1:].strip() and content[:1].strip()
        text, start = f"{text}{' ' if gap else ''}{content}", len(text)
    placed = text[start:].strip() and getattr(binding.vocabulary.tokenizer, "is_fast", False)
    return Prompt(text, spans={MESSAGE: (start, len(text))} if placed else None)


def _require_text(binding: Binding, text: str) -> None:
    limit = binding.shape.context_length
    if not text:
        raise PromptError(_empty(limit))
    if limit is not None and len(text) > limit * _MOST_CHARACTERS_PER_TOKEN:
        raise PromptError(
            f"The prompt has {len(text):,} characters, far past the {limit} tokens that {binding.shape.name} reads.",
            too_long=True,
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"Character {error.start} of the prompt is not valid Unicode. Was it read with the wrong encoding?"
        ) from error


def _require_fit(binding: Binding, ids: list[int], skip: Container[int] = ()) -> None:
    shape = binding.shape
    if not ids:
        raise PromptError(_empty(shape.context_length))
    if shape.context_length is not None and len(ids) > shape.context_length:
        raise PromptError(
            f"The prompt has {len(ids)} tokens, but {shape.name} reads at most {shape.context_length}.",
            too_long=True,
        )
    for position, token in enumerate(ids):
        if not 0 <= token < shape.n_tokens and position not in skip:
            raise PromptError(
                f"Token {position} has the id {token}, but {shape.name} has ids from 0 to {shape.n_tokens - 1}."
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
    if not isinstance(span, list | tuple) or len(span) != 2:
        raise PromptError(f"The span {name!r} is {span!r:.80}. Give a piece of the text, or (start, stop) offsets.")
    start, stop = (whole_number(end, f"Each end of the span {name!r}", PromptError) for end in span)
    positions = tuple(p for p, (left, right) in enumerate(offsets) if left < stop and right > start)
    if not positions or not 0 <= start < stop <= len(text):
        raise PromptError(f"The span {name!r} is characters {start} to {stop}, but the prompt has {len(text)}.")
    return positions
