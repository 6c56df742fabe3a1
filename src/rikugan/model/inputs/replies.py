"""What a chat model wrote, taken apart into its reasoning, its answer and the markers around them.

Reasoning comes between two tags at the start of a reply (Qwen, DeepSeek), or on a channel of its own (gpt-oss).
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

PartKind = Literal["reasoning", "content", "call", "marker"]
CHANNEL = "<|channel|>"
_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}
_CHANNEL_MARKER = re.compile(
    r"(?P<header>(?:<\|start\|>assistant)?(?: to=[^\s<]{1,200} ?)?<\|channel\|>[^<]{0,200}"
    r"(?:<\|constrain\|>[^<]{0,40})?(?:<\|message\|>|$))|<\|(?:end|return|call)\|>|<\|start\|>\w*$"
)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class ReplyPart(NamedTuple):
    kind: PartKind
    text: str
    tool: str | None = None
    """The tool that a call goes to."""


def split_reply(reply: str, prompt: str = "") -> list[ReplyPart]:
    """The parts in order, which join to give `reply` again. The end of `prompt` may have opened the reasoning."""
    parts = _by_channel(reply) if CHANNEL in reply else _by_tags(reply, prompt.rstrip())
    return [part for part in parts if part.text]


def message_of(parts: Sequence[ReplyPart]) -> dict[str, Any]:
    """The assistant's message in the layout of transformers' chat templates."""
    calls = [
        {"type": "function", "function": {"name": part.tool, "arguments": part.text}}
        for part in parts
        if part.kind == "call"
    ]
    reasoning = [part.text for part in parts if part.kind == "reasoning"]
    content = [part.text for part in parts if part.kind == "content"]
    if calls and reasoning:  # gpt-oss's template refuses a call that comes with both
        reasoning, content = reasoning + content, []
    message: dict[str, Any] = {"role": "assistant", "content": "\n\n".join(content)}
    if reasoning:
        message["reasoning_content"] = "\n\n".join(reasoning)
    if calls:
        message["tool_calls"] = calls
    return message


def _by_tags(reply: str, prompt: str) -> list[ReplyPart]:
    for opener, closer in _TAGS.items():
        if prompt.endswith(opener) or reply.lstrip().startswith(opener):
            inside, closed, after = reply.partition(closer)
            reasoning = inside.lstrip().removeprefix(opener).lstrip()
            start, stop = len(inside) - len(reasoning), len(inside) - len(reasoning) + len(reasoning.rstrip())
            answer = after.lstrip()
            return [
                ReplyPart("marker", inside[:start]),
                ReplyPart("reasoning", inside[start:stop]),
                ReplyPart("marker", inside[stop:] + closed + after[: len(after) - len(answer)]),
                ReplyPart("content", answer),
            ]
    return [ReplyPart("content", reply)]


def _by_channel(reply: str) -> Iterator[ReplyPart]:
    body, start = ReplyPart("content", ""), 0
    for marker in _CHANNEL_MARKER.finditer(reply):
        yield body._replace(text=reply[start : marker.start()])
        yield ReplyPart("marker", marker[0])
        header, start = marker["header"] or "", marker.end()
        if recipient := _RECIPIENT.search(header):
            body = ReplyPart("call", "", recipient[1])
        else:
            body = ReplyPart("reasoning" if f"{CHANNEL}analysis" in header else "content", "")
    yield body._replace(text=reply[start:])
