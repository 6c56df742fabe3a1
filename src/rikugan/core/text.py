"""Text from users and models: made safe to print, and joined with the right spaces."""

from __future__ import annotations

import html
import re
import unicodedata

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(
    r"""[\\`*\[\]|~$@]                   # anywhere
    | (?<![^\W_])_ | _(?![^\W_])        # an underscore, except inside a word
    | :(?=//) | (?<=[wW]{3})\.          # what makes an address a link
    | ^[-+#=] | (?<=\d)[.)](?=\ |$)     # what would open a heading or a list""",
    re.VERBOSE,
)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey: escapes, carriage returns and direction overrides."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def visible(token: str) -> str:
    """A token label on one line, with its whitespace showing."""
    return printable(token).replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")


def markdown_text(text: object) -> str:
    """One line of Markdown that a viewer shows as this very text, also inside a table."""
    line = printable(" ".join(str(text).split()))
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", line), quote=False)


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote inside a sentence."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def lacks_space(ending: str, answer: str) -> bool:
    """Whether an answer would be joined to the last character of its prompt, in a script that puts spaces there."""
    return _in_a_word(answer[:1]) and (_in_a_word(ending) or ending in tuple(".,:;!?)"))


def _in_a_word(character: str) -> bool:
    return character.isalnum() and unicodedata.east_asian_width(character) not in ("W", "F")
