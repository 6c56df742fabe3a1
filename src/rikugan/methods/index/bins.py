"""Histograms whose bins are fixed before any value is seen, so that counts just add up.

A bin is a float's exponent and first four binary digits: 16 to each doubling, from 2⁻¹⁴ to 2¹⁸. So evenly spaced
bars whose width is a power of two are exact sums of bins, whatever the scale turns out to be.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

BINS = 512
"""For each sign, by magnitude. The first starts just above zero, and the last has no end."""
_DROPPED_BITS = 19
_OFFSET = ((127 - 14) << 4) - 1
_LOWER = ((torch.arange(BINS, dtype=torch.int32) + _OFFSET) << _DROPPED_BITS).view(torch.float32).double()
_LOWER[0] = 0


@dataclass(frozen=True)
class ActivationHistogram:
    """Of the activations that are not zero. A bar holds its edge nearer to zero."""

    edges: list[float]
    counts: list[int]
    below: int
    above: int
    """How many lie beyond the last edge."""


def bins_of(values: Tensor, *, signed: bool) -> Tensor:
    """int32, from float32. Negative values take the second `BINS`. Zeros fall in the first bin of their sign."""
    bits = values.view(torch.int32)
    found = (bits >> _DROPPED_BITS).bitwise_and_(0xFFF).sub_(_OFFSET).clamp_(0, BINS - 1)
    return found.add_(bits >> 31, alpha=-BINS) if signed else found


def histogram(counts: Tensor, lowest: float, highest: float) -> ActivationHistogram:
    """Bars from `lowest` ≤ 0 to `highest` ≥ 0, at most 32 on each side."""
    reach = min(max(highest, -lowest), float(_LOWER[-2]))
    if reach == 0:
        return ActivationHistogram([], [], 0, 0)
    width = 2.0 ** max(-14, math.floor(math.log2(reach)) - 4)

    def side(bins: Tensor, end: float) -> list[int]:
        n_bars = int(min(end, reach) // width) + (end > 0)
        bar = (_LOWER[: len(bins)] // width).long().clamp(max=n_bars)
        return torch.zeros(n_bars + 1, dtype=torch.long).index_add(0, bar, bins.long()).tolist()

    (*up, above), (*down, below) = side(counts[:BINS], highest), side(counts[BINS:], -lowest)
    return ActivationHistogram([n * width for n in range(-len(down), len(up) + 1)], [*down[::-1], *up], below, above)


def quantiles(counts: Tensor, n: int) -> list[tuple[float, float, int]]:
    """The positive activations in up to `n` equal parts, cut at the nearest edge of a bin: (low, high, how many)."""
    before = torch.cat([torch.zeros(1, dtype=torch.long), counts[:BINS].cumsum(0)])
    cuts = sorted({0, BINS, *(int((before - int(before[-1]) * k / n).abs().argmin()) for k in range(1, n))})
    edges = [*_LOWER.tolist(), math.inf]
    parts = [(edges[a], edges[b], int(before[b] - before[a])) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    return [part for part in parts if part[2]]
