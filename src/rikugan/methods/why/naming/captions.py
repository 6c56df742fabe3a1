"""The best short name that a part can honestly have."""

from __future__ import annotations

from rikugan.core.text import printable
from rikugan.methods.why.naming.examples import Exemplified
from rikugan.methods.why.naming.writes import Written
from rikugan.methods.why.sentences import quoted
from rikugan.views.why_schema import PartReading

_MOST_WORDS = 3
_LIKE_THE_TOP = 0.6
"""Of its strongest example. A weaker one doesn't name the part."""


def captioned(words: PartReading, seen: Exemplified, written: Written, token: str, attended: str | None) -> PartReading:
    """`token` is the one that the part is at, and `attended` the one that a head's score mostly comes from."""
    reading = words.model_copy(update={name: getattr(seen.reading, name) for name in seen.reading.model_fields_set})
    active = written.activation != 0 and written.part.kind != "head"
    telling = reading.examples and seen.selective and not reading.examples_weak
    choices = {
        "label": printable(reading.label or ""),
        "words": ", ".join(map(printable, reading.words[:_MOST_WORDS])),
        "attention": attended is not None and f"reads {quoted(attended)}",
        "usual": active and seen.usual and "often this active",
        "examples": active and telling and f"on {_tokens(reading, token)}",
        "prompt": active and f"on {quoted(token)} here",
    }
    source, caption = next(((source, text) for source, text in choices.items() if text), (None, ""))
    return reading.model_copy(update={"caption": caption, "caption_from": source})


def _tokens(reading: PartReading, own: str) -> str:
    """Its own token, and then those of its strongest examples, each word once."""
    least, spelt = _LIKE_THE_TOP * abs(reading.examples[0].activation), dict[str, str]()
    for token in (own, *(x.tokens[x.peak] for x in reading.examples if abs(x.activation) >= least)):
        spelt.setdefault(token.strip().casefold(), quoted(token))
    return ", ".join(list(spelt.values())[:_MOST_WORDS])
