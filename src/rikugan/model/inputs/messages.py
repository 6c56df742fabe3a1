"""Chat messages as people write them, checked and put into the one layout that every chat template reads."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rikugan.core.errors import PromptError
from rikugan.core.limits import parse_json, require_shallow

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_FIELDS = ("image", "path", "url", "image_url")
_TOOL_ROLES = ("tool", "ipython")


def checked(messages: Any) -> list[Message]:
    """Copies that all have a `content`. It is a string, unless it holds an image's place or a tool's data."""
    require_shallow(messages, "The chat", PromptError)
    if not isinstance(messages, list | tuple) or not messages or not isinstance(messages[0], Mapping):
        raise PromptError(
            f"A chat is a list of messages like {{'role': 'user', 'content': '…'}}, not {messages!r:.80}."
        )
    return [_checked(number, message) for number, message in enumerate(messages)]


def _checked(number: int, given: Any) -> Message:
    # Tables fill the fields that a message lacks with None or [], and templates test only whether a field is there.
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {name: value for name, value in fields if value is not None and not (name == "tool_calls" and not value)}
    reasoning = next((message[name] for name in _REASONING_FIELDS if name in message), None)
    if "role" not in message or not ("content" in given or "tool_calls" in message or reasoning):
        raise PromptError(f"Chat message {number} must be like {{'role': 'user', 'content': '…'}}: {given!r:.200}")
    if reasoning is not None:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    return message | {"content": _content(number, message)}


def _content(number: int, message: Message) -> Any:
    content = message.get("content", "")
    listed = [content] if isinstance(content, Mapping) else content
    if isinstance(content, str):
        return content
    if isinstance(listed, list | tuple) and all(map(_is_text_part, listed)):
        return "".join(part["text"] for part in listed)
    if message["role"] in _TOOL_ROLES or has_parts(message):
        return content
    raise PromptError(
        f"Chat message {number} must hold text, or a list of parts like {{'type': 'text', 'text': '…'}}: "
        f"{content!r:.80}"
    )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str)


def has_parts(message: Message) -> bool:
    content = message["content"]
    return isinstance(content, list | tuple) and all(isinstance(part, Mapping) and "type" in part for part in content)


def require_text_only(messages: Sequence[Message], reader: str) -> None:
    for number, message in enumerate(messages):
        if has_parts(message) and message["role"] not in _TOOL_ROLES:
            part = next(part for part in message["content"] if not _is_text_part(part))
            raise PromptError(f"Chat message {number} has the part {part!r:.80}, but {reader} reads text only.")


def in_parts(messages: Sequence[Message], *, image: bool) -> list[Message]:
    """Contents as the lists that processors' templates take. `image` says whether images go with them."""
    listed = [{**message, "content": _parts(message)} for message in messages]
    placed = any(not _is_text_part(part) for message in listed for part in message["content"])
    if placed and not image:
        raise PromptError("These messages have a place for an image. Pass it as rk.Prompt(messages, image=…).")
    return listed


def _parts(message: Message) -> list[Any]:
    return list(message["content"]) if has_parts(message) else [{"type": "text", "text": as_text(message)}]


def holds_images(messages: Any) -> bool:
    """Whether any message brings an image itself, and not only a place for one."""
    listed = (message for message in checked(messages) if has_parts(message))
    return any(_image_in(part) is not None for message in listed for part in message["content"])


def take_images(messages: Any, given: Sequence[Any], *, place: bool) -> tuple[list[Message], list[Any]]:
    """The messages with a bare place for each image, and the images in that order.

    Those `given` beside the messages fill the empty places. If there is none and `place` is true, they open the last
    user's turn.
    """
    listed = checked(messages)
    parts = [part for message in filter(has_parts, listed) for part in message["content"]]
    empty = sum(part["type"] in _IMAGE_TYPES and _image_in(part) is None for part in parts)
    if empty not in (0, len(given)):
        raise PromptError(f"The messages have places for {empty} images that they don't hold, but {len(given)} came.")
    if given and not empty and place:
        last = next((message for message in reversed(listed) if message["role"] == "user"), listed[0])
        last["content"] = [*({"type": "image"} for _ in given), *_parts(last)]
    waiting, images = list(given), []
    for message in filter(has_parts, listed):
        own = [_image_in(part) for part in message["content"] if part["type"] in _IMAGE_TYPES]
        images += [waiting.pop(0) if source is None else source for source in own]
        message["content"] = [{"type": "image"} if x["type"] in _IMAGE_TYPES else x for x in message["content"]]
    return listed, images + waiting


def _image_in(part: Mapping[str, Any]) -> Any:
    """As transformers and OpenAI's API write one. Of addresses only `data:` is read, since nothing is downloaded."""
    if part["type"] not in _IMAGE_TYPES:
        return None
    source = next((part[name] for name in _IMAGE_FIELDS if part.get(name) is not None), None)
    source = source.get("url") if isinstance(source, Mapping) else source
    if not (isinstance(source, str) and source.startswith("data:")):
        return source
    try:
        return base64.b64decode(source.partition(";base64,")[2])
    except ValueError as error:
        raise PromptError(f"An image's data: address is not valid base64 ({error}).") from error


def as_text(message: Message) -> str:
    """The content, with a tool's data as JSON."""
    content = message["content"]
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def json_arguments(messages: Sequence[Message]) -> Iterator[str]:
    """The arguments of those tool calls that give them as JSON text, as OpenAI's API does."""
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if _parsed_call(call) != call:
            yield call.get("function", call)["arguments"]


def with_parsed_arguments(messages: Sequence[Message]) -> list[Message]:
    return [
        message | {"tool_calls": [_parsed_call(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _parsed_call(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _parsed_call(call["function"])}
    if isinstance(call.get("arguments"), str):
        with suppress(ValueError):
            return {**call, "arguments": parse_json(call["arguments"])}
    return call
