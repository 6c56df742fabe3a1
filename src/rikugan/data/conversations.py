"""The ways in which datasets write down a conversation, as the messages that chat templates take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rikugan.core.errors import FileError
from rikugan.data.json_rows import list_in

CHAT_COLUMNS = ("messages", "conversations", "conversation")
_REPLIES = {
    "prompt": ("completion", "response", "chosen", "output", "answer"),
    "instruction": ("output", "response"),
    "question": ("answer", "response"),
    "input": ("output",),
}
EXCHANGE_COLUMNS = ("system", "context", *_REPLIES, *(reply for names in _REPLIES.values() for reply in names))
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")
_MOST_MESSAGES = 1000


def is_message(row: Any) -> bool:
    return isinstance(row, Mapping) and ({"from", "value"} <= row.keys() or {"role", "content"} <= row.keys())


def messages_of(place: str, turns: Iterable[Any], system: Any = None) -> list[Any]:
    """ShareGPT's `from` and `value` become `role` and `content`. `system` is a system prompt that is kept apart."""

    def message(turn: Any) -> Any:
        if not isinstance(turn, Mapping) or "role" in turn or "from" not in turn:
            return turn
        speaker, value = str(turn["from"]).strip().lower(), turn.get("value")
        if not isinstance(value, str):
            raise FileError(f"{place} has a turn whose value is {value!r:.80}, but it must be text.")
        if speaker == "function_call" and (calls := list_in(value if value.startswith("[") else f"[{value}]")):
            return {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in calls]}
        role = _ROLES.get(speaker, speaker)
        if role not in ("system", "user", "assistant", "tool"):
            raise FileError(f"{place} has a turn from {speaker!r:.80}. Call it human, gpt, system or tool.")
        return {"role": role, "content": value}

    found = [message(turn) for turn in turns]
    has_own = isinstance(found[0], Mapping) and found[0].get("role") == "system"
    return [{"role": "system", "content": system}, *found] if _is_text(system) and not has_own else found


def exchange_in(place: str, fields: Mapping[str, Any]) -> str | list[Any] | None:
    """A row that keeps a prompt and its reply in two fields. A `completion` of plain text just continues its prompt."""
    named = ((ask, reply) for ask, replies in _REPLIES.items() for reply in replies)
    ask, reply = next((both for both in named if all(_is_turn(fields.get(name)) for name in both)), (None, None))
    if ask is None or reply is None:
        return None
    asked, answered = fields[ask], fields[reply]
    if reply == "completion" and isinstance(asked, str) and isinstance(answered, str):
        return asked + answered
    if isinstance(asked, str):
        more = [fields[name] for name in ("input", "context") if name != ask and _is_text(fields.get(name))]
        asked = [{"role": "user", "content": "\n\n".join([asked, *more])}]
    if isinstance(answered, str):
        answered = [{"role": "assistant", "content": answered}]
    repeats_prompt = any(turn.get("role", turn.get("from")) in ("user", "human") for turn in answered[:2])
    return messages_of(place, answered if repeats_prompt else [*asked, *answered], fields.get("system"))


def joined_turns(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Rows that are single messages become one chat. A system message, or another conversation's id, starts the next.

    An endless log is cut before a user's turn, so that it still streams.
    """
    start, chat = "", list[Any]()
    for place, row in rows:
        turn = is_message(row) or bool(chat and isinstance(row, Mapping) and "role" in row)
        if chat and (not turn or _starts_another(row, chat)):
            yield start, chat
            chat = []
        if turn:
            start = start if chat else place
            chat.append(row)
        else:
            yield place, row
    if chat:
        yield start, chat


def _starts_another(turn: Mapping[str, Any], chat: list[Any]) -> bool:
    role = turn.get("role", turn.get("from"))
    moved_on = any(turn.get(name) != chat[0].get(name) for name in ("conversation_id", "chat_id", "thread_id"))
    return moved_on or role == "system" or (len(chat) >= _MOST_MESSAGES and role in ("user", "human"))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_turn(value: Any) -> bool:
    return _is_text(value) or (isinstance(value, list) and bool(value) and all(isinstance(x, Mapping) for x in value))
