"""Text from users and models, made safe to print."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey: escapes, carriage returns and direction overrides."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def visible(token: str) -> str:
    """A token label on one line, with its whitespace showing."""
    return printable(token).replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote inside a sentence."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
