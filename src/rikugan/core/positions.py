"""Ways to name token positions, and their one absolute form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rikugan.core.errors import Advice, ArgumentError, RikuganError, did_you_mean, option_name, whole_number
from rikugan.core.limits import MOST_ITEMS, bounded

PositionsLike = int | str | slice | Iterable[int] | None
"""None or "all"; "last", "text", "visual", "image1"; a span; indices; or a slice, open to future tokens."""
ENCODER, DECODER = "encoder", "decoder"
"""The two spans of an encoder-decoder's prompt. The decoder's takes in future tokens."""


@dataclass(frozen=True)
class Onward:
    """Every position from `start` on, future ones too."""

    start: int = 0


Positions = tuple[int, ...] | Onward
Selector = tuple[int, ...] | str | slice | None


def indices(value: Any, what: str, error: type[RikuganError] = ArgumentError) -> tuple[int, ...]:
    """One index or several, as a non-empty tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    several = isinstance(value, Iterable) and not isinstance(value, str)
    items = bounded(value, what, error) if several else [value]
    found = tuple(whole_number(item, f"Each of {what}", error) for item in items)
    if not found:
        raise error(
            option_name(what)
            + " is empty, so it selects nothing. "
            + Advice("Pass None", page="Leave it out")
            + " to select all."
        )
    return found


def selector(value: PositionsLike, what: str, error: type[RikuganError] = ArgumentError) -> Selector:
    """`value` checked and frozen, but not yet tied to a prompt."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, slice):
        if value.step not in (None, 1):
            raise error(f"A slice of {what} can't have a step. Pass range(start, stop, step) instead.")
        start, stop = (
            None if end is None else whole_number(end, f"Each end of {what}", error)
            for end in (value.start, value.stop)
        )
        if stop is not None and stop > MOST_ITEMS:
            raise error(f"The {what} end at {stop:,}, but the limit is {MOST_ITEMS:,}. Leave the end open to take all.")
        return slice(start, stop)
    return indices(value, what, error)


def resolve(
    chosen: Selector, prompt_length: int, spans: Mapping[str, Sequence[int]], error: type[RikuganError] = ArgumentError
) -> Positions:
    """Absolute positions. Negative ones count from the end of the prompt."""

    def absolute(position: int) -> int:
        if position < -prompt_length:
            raise error(f"Position {position} lies before the start of this {prompt_length}-token prompt.")
        return position + prompt_length if position < 0 else position

    visual = set(spans.get("visual", ()))
    if chosen == "image0" and chosen not in spans:
        chosen = "visual"
    if chosen is None or chosen == "all" or (chosen == "text" and not visual):
        return Onward()
    if chosen == "visual" and not visual:
        raise error('"visual" selects the tokens of an image, and this prompt has none.')
    if chosen == DECODER and has_decoder(spans):
        return Onward(len(spans[ENCODER]))
    if isinstance(chosen, str):
        named = {"last": [prompt_length - 1], "text": [p for p in range(prompt_length) if p not in visual], **spans}
        if chosen not in named:
            known = ["all", *named]
            raise error(f"No positions are called {chosen!r}.{did_you_mean(chosen, known)} The names are {known}.")
        found = tuple(named[chosen])
    elif isinstance(chosen, slice):
        if chosen.stop is None:
            return Onward(absolute(chosen.start or 0))
        found = tuple(range(absolute(chosen.start or 0), absolute(chosen.stop)))
    else:
        found = tuple(absolute(position) for position in chosen)
    if not found:
        raise error(f"{chosen!r} selects no position of this {prompt_length}-token prompt.")
    if len(set(found)) < len(found):
        raise error(f"The positions {list(found)} name one token twice. List each once.")
    return found


def has_decoder(spans: Mapping[str, Sequence[int]]) -> bool:
    return ENCODER in spans and tuple(spans.get(DECODER, ())[:1]) == (len(spans[ENCODER]),)


def first(positions: Positions) -> int:
    return positions.start if isinstance(positions, Onward) else min(positions)


def needs_length(positions: Positions) -> int:
    """How long a sequence must be for every one of `positions` to be reached."""
    return 1 + (positions.start if isinstance(positions, Onward) else max(positions))


def within(positions: Positions, length: int) -> list[int]:
    """The positions, listed, for a sequence that must hold them all."""
    if needs_length(positions) > length:
        raise ArgumentError(f"There is no position {needs_length(positions) - 1}. Choose from 0 to {length - 1}.")
    return list(range(positions.start, length) if isinstance(positions, Onward) else positions)
