"""A notice's text together with its code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rikugan.core.results.description import Notice

UNCODED = "other"


class CodedText(str):
    """Plain text to `warnings`, to JSON and in `metadata["notices"]`, which keeps its code for the description."""

    __slots__ = ("code",)
    code: str

    def __new__(cls, code: str, text: str) -> CodedText:
        made = super().__new__(cls, text)
        made.code = code
        return made

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return CodedText, (self.code, str.__str__(self))


def code_of(text: str) -> str:
    return text.code if isinstance(text, CodedText) else UNCODED


def merged(described: Sequence[Notice], texts: Iterable[str]) -> list[Notice]:
    """The notices of a description, and after them those of `texts` that it lacks."""
    known = {notice.text for notice in described}
    return [*described, *(Notice(code=code_of(text), text=str(text)) for text in texts if text not in known)]
