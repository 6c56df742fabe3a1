"""Reading and writing part of an axis. Consecutive indices need no index tensor, and others reach a device once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from rikugan.core.positions import Onward

IndexList = range | tuple[int, ...]
"""Distinct indices. A range has no step."""
Pick = tuple[int, IndexList]
"""An axis, and indices along it."""
EVERY = range(2**31)


def compact(indices: Iterable[int] | Onward | None) -> IndexList:
    """A range if they are consecutive. None is every index."""
    if indices is None or isinstance(indices, Onward):
        return EVERY[0 if indices is None else indices.start :]
    if isinstance(indices, range) and indices.step == 1:
        return indices
    listed = tuple(indices)
    run = range(listed[0], listed[0] + len(listed)) if listed else range(0)
    return run if listed == tuple(run) else listed


def overlap(chosen: IndexList, present: IndexList) -> tuple[IndexList, IndexList]:
    """Where the indices that both have lie in `present`, and in `chosen`. They are in the order of `chosen`."""
    if isinstance(chosen, range) and isinstance(present, range):
        first = max(chosen.start, present.start)
        stop = max(first, min(chosen.stop, present.stop))
        return range(first - present.start, stop - present.start), range(first - chosen.start, stop - chosen.start)
    if isinstance(present, range) and present.start == 0 and max(chosen) < present.stop:
        return chosen, range(len(chosen))
    if isinstance(chosen, range):
        pairs = sorted((index - chosen.start, at) for at, index in enumerate(present) if index in chosen)
    elif isinstance(present, range):
        pairs = [(row, index - present.start) for row, index in enumerate(chosen) if index in present]
    else:
        places = {index: at for at, index in enumerate(present)}
        pairs = [(row, places[index]) for row, index in enumerate(chosen) if index in places]
    return compact(at for _, at in pairs), compact(row for row, _ in pairs)


def picked(indices: IndexList, places: IndexList) -> IndexList:
    """`indices[places]`"""
    if isinstance(places, range):
        return compact(indices[places.start : places.stop])
    return compact(indices[place] for place in places)


@lru_cache(maxsize=1024)
def constant(values: tuple[float, ...], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Shared by every layer and token that asks for it, so never write to it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def as_tensor(indices: IndexList, device: torch.device) -> Tensor:
    """Never write to it."""
    if isinstance(indices, range):
        return torch.arange(indices.start, indices.stop, device=device)
    return constant(indices, device)


def take(x: Tensor, axis: int, indices: IndexList) -> Tensor:
    """It may be a view of `x`."""
    if isinstance(indices, range):
        return x if len(indices) == x.shape[axis] else x.narrow(axis, indices.start, len(indices))
    return x.index_select(axis, constant(indices, x.device))


def put(x: Tensor, axis: int, indices: IndexList, values: Tensor) -> None:
    if isinstance(indices, range):
        x.narrow(axis, indices.start, len(indices)).copy_(values)
    else:
        x[(slice(None),) * axis + (constant(indices, x.device),)] = values


def add_at(x: Tensor, axis: int, indices: IndexList, values: Tensor) -> None:
    if isinstance(indices, range):
        x.narrow(axis, indices.start, len(indices)).add_(values)
    else:
        x.index_add_(axis, constant(indices, x.device), values)


def rewritten(x: Tensor, picks: Sequence[Pick], change: Callable[[Tensor], Tensor]) -> Tensor:
    """`x` with the picked cells changed. `x` itself is never written to, and gradients flow."""
    if not picks:
        return change(x)
    (axis, indices), rest = picks[0], picks[1:]
    changed = rewritten(take(x, axis, indices), rest, change)
    if indices == range(x.shape[axis]):
        return changed
    whole = x.clone(memory_format=torch.contiguous_format)
    put(whole, axis, indices, changed)
    return whole
