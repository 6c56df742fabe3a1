"""Means and ratios of means over examples, with 95% percentile intervals from resampling the examples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

RESAMPLES = 1000
LEVEL = 0.95
_CELLS_AT_ONCE = 4096
_LEAST_GAP = 1e-5


class Estimate(NamedTuple):
    value: Tensor
    low: Tensor
    """NaN where fewer than two examples have the cell, since one says nothing of the spread."""
    high: Tensor


def ratio_of_means(values: Tensor, over: Tensor | None = None, seed: int = 0, *, intervals: bool = True) -> Estimate:
    """mean(values) / mean(over), for values [example, ...] and `over` [example], by default ones.

    A cell that an example lacks (NaN) is averaged over the others, above and below the line.
    """
    n, flat = len(values), values.reshape(len(values), -1).double()
    below = (torch.ones(n) if over is None else over).double()[:, None]
    counts = torch.from_numpy(np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), RESAMPLES)).double()
    found = []
    for cells in flat.split(_CELLS_AT_ONCE, 1):
        present = ~cells.isnan()
        top, bottom = cells.where(present, 0), below.where(present, 0)
        bounds = torch.full((2, cells.shape[1]), torch.nan, dtype=torch.float64)
        if n > 1 and intervals:
            bounds = _tails((top.T @ counts.T) / (bottom.T @ counts.T)).where(present.sum(0) > 1, torch.nan)
        found.append(torch.cat([(top.sum(0) / bottom.sum(0))[None], bounds]))
    whole = torch.cat(found, 1).float()
    return Estimate(*whole.where(whole.isfinite(), torch.nan).reshape(3, *values.shape[1:]))


def lacks_contrast(clean: Tensor, corrupt: Tensor, precision: str) -> bool:
    """Whether the mean gap of the scores [example] is lost in their spread, or in the model's rounding."""
    gap, low, high = map(float, ratio_of_means(clean - corrupt))
    rounding = 4 * torch.finfo(getattr(torch, precision)).eps * float(torch.cat([clean, corrupt]).abs().mean())
    return abs(gap) < max(_LEAST_GAP, rounding) or low <= 0 <= high


def _tails(draws: Tensor) -> Tensor:
    """[cell, resample] -> [2, cell], leaving out NaN. NumPy sorts many times faster than `nanquantile` does."""
    ordered = torch.from_numpy(np.sort(draws.numpy(), 1))
    at = ordered.new_tensor([1 - LEVEL, 1 + LEVEL]) / 2 * ((~ordered.isnan()).sum(1, keepdim=True) - 1).clamp(min=0)
    return ordered.gather(1, at.floor().long()).lerp(ordered.gather(1, at.ceil().long()), at.frac()).T
