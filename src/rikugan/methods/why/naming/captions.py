"""The best short name that a part can honestly have."""

from __future__ import annotations

from collections.abc import Iterable

from rikugan.core.text import printable
from rikugan.methods.why.naming.writes import Written
from rikugan.methods.why.sentences import quoted
from rikugan.views.why_schema import PartReading

_MOST_WORDS = 3
_LIKE_THE_TOP = 0.6
"""Of its strongest example, or of its activation here. A weaker one doesn't name the part."""


def captioned(reading: PartReading, written: Written, *, usual: bool, token: str, attended: str | None) -> PartReading:
    """`token` is the one that the part is at, and `attended` the one that a head's score mostly comes from."""
    is_head, examples = written.part.kind == "head", reading.examples
    seen = [(abs(x.activation), x.tokens[x.peak]) for x in examples]
    seen = sorted([*seen, (abs(written.activation), token)], key=lambda each: -each[0])
    peaks = [text for size, text in seen if size >= _LIKE_THE_TOP * seen[0][0]]
    active = written.activation != 0 and not is_head
    choices = {
        "label": printable(reading.label or ""),
        "words": ", ".join(map(printable, reading.words[:_MOST_WORDS])),
        "attention": attended is not None and f"reads {quoted(attended)}",
        "usual": active and usual and "often this active",
        "examples": active and examples and not reading.examples_weak and f"on {_distinct(peaks)}",
        "prompt": active and f"on {quoted(token)} here",
    }
    source, caption = next(((source, text) for source, text in choices.items() if text), (None, ""))
    return reading.model_copy(update={"caption": caption, "caption_from": source})


def _distinct(tokens: Iterable[str]) -> str:
    spelt: dict[str, str] = {}
    for token in tokens:
        spelt.setdefault(token.strip().casefold(), quoted(token))
    return ", ".join(list(spelt.values())[:_MOST_WORDS])
