"""Matching the positions of two recordings by a diff of their tokens."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache


def align(ours: Sequence[int], theirs: Sequence[int]) -> list[int | None]:
    """For each of our positions, theirs or None.

    Equal runs match, and so does a replaced run of the same length: " France" against " Italy" is the point of a
    comparison. Runs of unequal length have no true pairing, and stay unmatched. A shared beginning always matches
    itself, even where the text repeats and a later copy is the longer match.
    """
    return list(_aligned(tuple(ours), tuple(theirs)))


@lru_cache(8)  # every view of a comparison asks, and a diff of thousands of tokens takes seconds
def _aligned(ours: tuple[int, ...], theirs: tuple[int, ...]) -> list[int | None]:
    if len(ours) == len(theirs) and sum(a != b for a, b in zip(ours, theirs, strict=True)) <= 1:
        return list(range(len(ours)))  # a diff can pair repeated tokens across a single change
    pairs = enumerate(zip(ours, theirs, strict=False))
    shared = next((position for position, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    aligned: list[int | None] = [*range(shared), *[None] * (len(ours) - shared)]
    rest = SequenceMatcher(None, ours[shared:], theirs[shared:], autojunk=False)
    for _, start, stop, their_start, their_stop in rest.get_opcodes():
        if stop - start == their_stop - their_start:
            aligned[shared + start : shared + stop] = range(shared + their_start, shared + their_stop)
    return aligned
