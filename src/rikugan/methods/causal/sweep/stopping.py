"""With `tolerance=`, a cell stops taking examples once its mean is known well enough.

Examples are taken in a shuffled order, since files come sorted, and in rounds whose sizes depend on nothing else. After
a round, a cell that has n of the N examples stops if

- its 95% interval lies within the tolerance of its mean, on both sides; and
- the interval's whole width × √(1 − n/N) is at most the tolerance.

The second keeps it near the mean of all N, which only the examples not taken can move. That mean is then off by the
tolerance only at four standard errors, which allows for the many cells, and for looking more than once.

An effect that is rare shows no spread until it is met. So a cell must also have had some effect in eight
examples, or else go on to 300, by when an effect in one example of a hundred has shown nineteen times in twenty.
"""

from __future__ import annotations

import random
from collections.abc import Iterator

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, finite_number, option_name
from rikugan.core.intervals import IntervalEstimate, ratio_of_means

LEAST_EXAMPLES = 16
_LEAST_AFFECTED = 8
_LEAST_WITHOUT_EFFECT = 300
_NO_EFFECT = 1e-5
"""About what float32 rounding makes. Under a very fine tolerance, it is a thousandth of that instead."""


def checked_tolerance(given: float | None) -> float | None:
    if given is not None and finite_number(given, "tolerance") <= 0:
        raise ArgumentError(
            option_name("tolerance") + f" is {given}, but it must be above 0. Leave it out to take every example."
        )
    return None if given is None else float(given)


def order_of(n: int, tolerance: float | None) -> list[int]:
    """The examples, as they are taken."""
    order = list(range(n))
    if tolerance is not None and n > LEAST_EXAMPLES:
        random.Random(0).shuffle(order)
    return order


def rounds(n: int, tolerance: float | None) -> Iterator[range]:
    """Places in that order. Each round adds a quarter."""
    start, stop = 0, n if tolerance is None else LEAST_EXAMPLES
    while start < n:
        yield range(start, min(stop, n))
        start, stop = stop, stop + stop // 4


def settled(effect: Tensor, gap: Tensor | None, tolerance: float, n_examples: int) -> Tensor:
    """effect [example so far, ...], with NaN where a cell didn't take one -> the cells that need no more.

    With each example's `gap`, the tolerance is a share of the mean gap, for the effect and for its ratio to the gap.
    """
    present, unit = ~effect.isnan(), torch.tensor(1.0)
    count = present.sum(0)

    def narrow(mean: IntervalEstimate, limit: Tensor | float) -> Tensor:
        within = torch.maximum(mean.high - mean.value, mean.value - mean.low) <= limit
        return within & ((mean.high - mean.low) * (1 - count / n_examples).sqrt() <= limit)

    if gap is not None:
        unit = gap.reshape(-1, *[1] * (effect.ndim - 1)).where(present, torch.nan).nanmean(0).abs()
    affected = (effect.abs() > min(_NO_EFFECT, tolerance / 1000) * unit).sum(0)
    enough = count >= torch.where(affected >= _LEAST_AFFECTED, LEAST_EXAMPLES, _LEAST_WITHOUT_EFFECT)
    found = enough & narrow(ratio_of_means(effect), tolerance * unit)
    return found if gap is None else found & narrow(ratio_of_means(effect, gap), tolerance)
