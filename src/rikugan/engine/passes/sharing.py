"""K and V that a later layer borrows from an earlier one, in place of having its own.

An edit in the lending layer reaches every layer that borrows from it. An edit in a borrowing layer is of what that
layer alone attends with. It has no place in the cache, so what such edits wrote is kept beside the cache.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

_KINDS = (sites.ROT_K, sites.V)
_written: WeakKeyDictionary[Any, dict[Site, list[tuple[int, Tensor]]]] = WeakKeyDictionary()
"""By cache and site: runs of edited columns [batch, head, pos, d], each with its first column."""


def is_borrowed(shape: ModelShape, site: Site) -> bool:
    return site.kind in _KINDS and site.layer is not None and shape.layers[site.layer].kv_from is not None


class SharedKeys:
    """Of one pass, whose last column is the one before `end`."""

    def __init__(self, shape: ModelShape, cache: Any, end: int) -> None:
        self._shape, self._cache, self._end = shape, cache, end
        self._lent: dict[Site, Tensor] = {}

    def lend(self, layer: int, key: Tensor, value: Tensor) -> None:
        """As they are after the layer's edits. With a cache those were made in place, so the model hands them on."""
        if self._cache is None and layer in self._shape.lenders:
            self._lent |= {Site(layer, sites.ROT_K): key, Site(layer, sites.V): value}

    def borrowed(self, site: Site, given: Tensor) -> Tensor:
        """What a borrowing layer attends with, before its edits in this pass. The model handed it `given`."""
        if self._cache is None:
            return self._lent[Site(self._shape.layers[site.layer or 0].kv_from, site.kind)].to(given.device)
        runs = _written.get(self._cache, {}).get(site, [])
        whole, first = given.clone() if runs else given, self._end - given.shape[2]
        for start, columns in runs:
            visible = columns[:, :, max(0, first - start) :]  # a window may have dropped the others
            whole.narrow(2, max(0, start - first), visible.shape[2]).copy_(visible)
        return whole

    def rewritten(self, site: Site, whole: Tensor, new: Tensor) -> Tensor:
        """`whole` with `new` as its last columns, now and in later passes. The lender's tensor stays as it is."""
        runs, start = _written.setdefault(self._cache, {}).setdefault(site, []), self._end - new.shape[2]
        if runs and runs[-1][0] + runs[-1][1].shape[2] == start:
            runs[-1] = (runs[-1][0], torch.cat([runs[-1][1], new], 2))
        else:
            runs.append((start, new))
        return torch.cat([whole[:, :, : -new.shape[2]], new], 2)
