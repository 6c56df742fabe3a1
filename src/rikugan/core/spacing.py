"""The space that goes between a prompt and its answer."""

from __future__ import annotations

import unicodedata


def lacks_space(ending: str, answer: str) -> bool:
    """Whether an answer would be joined to the last character of its prompt, in a script that puts spaces there."""
    return _in_a_word(answer[:1]) and (_in_a_word(ending) or ending in tuple(".,:;!?)"))


def _in_a_word(character: str) -> bool:
    return character.isalnum() and unicodedata.east_asian_width(character) not in ("W", "F")
