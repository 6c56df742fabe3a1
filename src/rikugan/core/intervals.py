"""Means and ratios of means over examples, with 95% intervals that hold from two examples up.

For r = mean(y) / mean(x), the residuals e = (y − r x) / mean(x) give r ± t · sd(e) / √n, with Student's t for n − 1
degrees of freedom: the delta method, and for x = 1 the ordinary t interval. Effects are often skewed, so the end on the
side of the skew g moves out by g (2t² + 1) / (6√n) standard errors, the first term of the Cornish-Fisher expansion.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once

LEVEL = 0.95
_BISECTIONS = 52


class IntervalEstimate(NamedTuple):
    value: Tensor
    low: Tensor
    """NaN where fewer than two examples have the cell, since one says nothing of the spread. Infinite where the
    denominator may be zero."""
    high: Tensor


class _Sample(NamedTuple):
    """Each is [cell], over the examples that have the cell."""

    n: Tensor
    mean: Tensor
    error: Tensor
    """The mean's standard error."""
    skew: Tensor

    @classmethod
    def of(cls, values: Tensor) -> _Sample:
        """`values` are [example, cell], with NaN where an example lacks a cell."""
        n, mean = (~values.isnan()).sum(0), values.nanmean(0)
        deviations = values - mean
        spread = (deviations.square().nansum(0) / (n - 1)).sqrt()
        skew = (deviations / spread).pow(3).nansum(0) / n
        return cls(n, mean, spread / n.double().sqrt(), skew)


def _in_pieces(values: Tensor) -> tuple[Tensor, ...]:
    """[example, ...] -> some [example, cell]. Each is worked on in several float64 copies."""
    return values.reshape(len(values), -1).split(rows_at_once(8 * len(values)), 1)


def ratio_of_means(values: Tensor, over: Tensor | None = None, *, intervals: bool = True) -> IntervalEstimate:
    """mean(values) / mean(over), for values [example, ...] and `over` [example], by default ones.

    A cell that an example lacks (NaN) is averaged over the others, above and below the line.
    """
    below = (torch.ones(len(values)) if over is None else over).double()[:, None]
    found = []
    for cells in _in_pieces(values):
        top, bottom = cells.double(), below.where(~cells.isnan(), torch.nan)
        ratio = top.nansum(0) / bottom.nansum(0)
        ratio = ratio.where(ratio.isfinite(), torch.nan)
        margins = torch.full((2, len(ratio)), torch.nan)
        if intervals:
            margins = _margins(_Sample.of((top - ratio * bottom) / bottom.nanmean(0)))
        if intervals and over is not None:
            margins = margins.where(~cancels_out(bottom), torch.tensor([[-math.inf], [math.inf]]))
        found.append(torch.cat([ratio[None], ratio + margins]).float())
    return IntervalEstimate(*torch.cat(found, 1).reshape(3, *values.shape[1:]))


def significant(values: Tensor) -> Tensor:
    """[example, ...] -> the cells whose mean differs from zero, allowing for how many there are.

    This is Benjamini and Hochberg's rule: the most cells, k of m, that all pass a t test at 5% × k / m. On average at
    most one in twenty of them is there by chance, and with no true effect anywhere, nineteen grids of twenty have none.
    A cell whose examples all have the very same value, as copies of one example do, has no spread to judge by: it
    neither passes nor counts.
    """
    pieces = [_Sample.of(cells.double()) for cells in _in_pieces(values)]
    sample = _Sample(*map(torch.cat, zip(*pieces, strict=True)))
    tested = sample.error > 0
    low, high = sample.mean + _margins(sample)
    passing = tested & ((low > 0) | (high < 0))
    while count := int(passing.sum()):
        t = _critical_values(sample.n, (1 - LEVEL) * count / int(tested.sum()))
        passing &= sample.mean.abs() > t * sample.error
        if passing.sum() == count:
            break
    return passing.reshape(values.shape[1:])


def cancels_out(values: Tensor) -> Tensor:
    """[example, cell] -> where the examples disagree in sign, and their mean can't be told from zero."""
    sample = _Sample.of(values.double())
    mixed = (values <= 0).any(0) & (values >= 0).any(0)
    return mixed & (sample.mean.abs() <= _critical_values(sample.n, 1 - LEVEL) * sample.error)


def _margins(sample: _Sample) -> Tensor:
    """[2, cell]: from the mean to each end of its interval."""
    t = _critical_values(sample.n, 1 - LEVEL)
    shift = sample.skew * (2 * t.square() + 1) / (6 * sample.n.double().sqrt())
    return torch.stack([shift.clamp(max=0) - t, shift.clamp(min=0) + t]) * sample.error


def _critical_values(counts: Tensor, chance: float) -> Tensor:
    distinct, which = counts.unique(return_inverse=True)
    found = [critical_value(n - 1, chance) if n > 1 else math.nan for n in distinct.tolist()]
    return torch.tensor(found, dtype=torch.float64)[which]


@lru_cache(maxsize=4096)
def critical_value(degrees: int, chance: float) -> float:
    """The t that Student's distribution exceeds in size with this chance."""
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTIONS):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, degrees) < 1 - chance else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _within(angle: float, degrees: int) -> float:
    """P(|T| < √degrees · tan(angle)), which for whole degrees of freedom is a finite series in cos²(angle)."""
    sine, cosine = math.sin(angle), math.cos(angle)
    steps = np.arange(1 + degrees % 2, degrees - 1, 2)
    series = 1 + float(np.cumprod(steps / (steps + 1) * cosine**2).sum())
    if degrees % 2 == 0:
        return sine * series
    return (angle + (sine * cosine * series if degrees > 1 else 0)) * 2 / math.pi
