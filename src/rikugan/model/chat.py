"""Chat messages as text, through the model's own template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from rikugan.core.errors import PromptError

if TYPE_CHECKING:
    from rikugan.model.binding import Binding

Messages = Sequence[Mapping[str, Any]]


def is_chat(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Mapping)


def require_messages(messages: Any) -> None:
    if not is_chat(messages):
        raise PromptError(
            f"A chat is a list of messages like {{'role': 'user', 'content': '…'}}, not {messages!r:.80}."
        )
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message or "content" not in message:
            raise PromptError(
                f"Chat message {number} must be like {{'role': 'user', 'content': '…'}}: {message!r:.200}"
            )


def render(binding: Binding, messages: Messages, *, image: bool = False) -> str:
    owner = binding.chat_template_owner
    if owner is None:
        raise PromptError(f"{binding.shape.name} has no chat template. Pass plain text, or load an instruct model.")
    require_messages(messages)
    if binding.spec.task == "vision-language" and owner is binding.processor:
        messages = _in_parts(messages, image=image)
    prefilled = messages[-1]["role"] == "assistant"
    try:
        return str(
            owner.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
            )
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise PromptError(f"The chat template of {binding.shape.name} refused these messages: {error}") from error


def last_message_span(binding: Binding, messages: Messages, text: str) -> tuple[int, int]:
    """The characters of `text`, the rendered chat, that the last message put there. None of them, unless it is text."""
    if not isinstance(messages[-1]["content"], str):
        return 0, 0
    other = render(binding, [*messages[:-1], {**messages[-1], "content": "\ue000"}])
    start = _shared_length(text, other)
    return start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_length(one: str, other: str) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def _in_parts(messages: Messages, *, image: bool) -> Messages:
    """Contents as the lists that processors' templates take. An unplaced image opens the last user's turn."""

    def parts(content: Any) -> list[Any]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
            raise PromptError(f"A message holds text, or a list of parts like {{'type': 'image'}}: {content!r:.80}")
        return list(content)

    listed = [{**message, "content": parts(message["content"])} for message in messages]
    placed = any(part.get("type") != "text" for message in listed for part in message["content"])
    if placed and not image:
        raise PromptError("These messages have a place for an image. Pass it as rk.Prompt(messages, image=…).")
    if image and not placed:
        next((m for m in reversed(listed) if m["role"] == "user"), listed[0])["content"].insert(0, {"type": "image"})
    return listed
