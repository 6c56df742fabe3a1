"""The largest of many cells, found a piece at a time, so that the cost in memory doesn't grow with their number."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

_PIECE = 1 << 18


def sizes_of(values: Tensor) -> Tensor:
    """Magnitudes, with −1 where there is no value."""
    return values.detach().cpu().double().abs().nan_to_num_(-1, posinf=math.inf)


def largest(values: Tensor, count: int) -> Tensor:
    """The flat indices of the `count` values largest in magnitude, largest first, and the earlier of equals first.

    NaN is left out.
    """
    flat, best = values.flatten(), torch.zeros(0, dtype=torch.long)
    step, sizes = max(_PIECE, count), torch.zeros(0, dtype=torch.float64)
    for start in range(0, len(flat) if count else 0, step):
        own = sizes_of(flat[start : start + step])
        kept = _leading(own, count, above=float(sizes[-1]) if len(best) == count else -1)
        sizes, order = torch.cat([sizes, own[kept]]).sort(descending=True, stable=True)
        sizes, best = sizes[:count], torch.cat([best, kept + start])[order[:count]]
    return best


def _leading(sizes: Tensor, count: int, above: float) -> Tensor:
    """In order, the indices that pass `above` and could be among the first `count`."""
    kept = (sizes > above).nonzero().flatten()
    if len(kept) <= count:
        return kept
    passed = sizes[kept]
    least = passed.topk(count).values[-1]
    tied = passed == least
    return kept[(passed > least) | (tied & (tied.cumsum(0) <= count))]


def largest_in_boxes(grid: Tensor, box: tuple[int, int]) -> Tensor:
    """[row, column] -> for each box of so many rows and columns, the flat index of its value largest in magnitude."""
    width = grid.shape[1]
    step = box[0] * max(1, _PIECE // (box[0] * width))
    bands = []
    for start in range(0, len(grid), step):
        sizes = sizes_of(grid[start : start + step])[None]
        bands.append(functional.max_pool2d(sizes, box, ceil_mode=True, return_indices=True)[1][0] + start * width)
    return torch.cat(bands)


def finite_range(values: Tensor) -> tuple[float, float] | None:
    """None if no value is finite."""
    least, most = math.inf, -math.inf
    for piece in values.flatten().split(_PIECE):
        if len(finite := piece[piece.isfinite()]):
            least, most = min(least, float(finite.min())), max(most, float(finite.max()))
    return (least, most) if least <= most else None
