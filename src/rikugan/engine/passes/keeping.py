"""Where a pass puts the sites that it keeps. They go to the host as it runs, so its device never holds them all."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.engine.passes.copying import to_host
from rikugan.model.sites import Site

WAITING_BYTES = 2**25
"""How much may gather on a device before it is copied. A copy of this size takes far longer than its wait."""


def length_of(value: Tensor) -> Tensor:
    """[..., d] -> [..., 1], in float32 or wider."""
    wide = torch.promote_types(value.dtype, torch.float32)
    lengths: Tensor = torch.linalg.vector_norm(value, dim=-1, keepdim=True, dtype=wide)
    return lengths


class Kept:
    """Sites [row, ...]. One that is the same tensor as the one before it is kept once."""

    def __init__(self, *, overwritten: bool, on_device: bool = False) -> None:
        """`overwritten` says that the model may write to a tensor after it was seen."""
        self._overwritten = overwritten
        self._on_device = on_device
        self._tensors: list[Tensor] = []
        self._slots: dict[Site, int] = {}
        self._newest: Tensor | None = None
        self._n_copied = 0
        self._waiting_bytes = 0

    def add(self, site: Site, value: Tensor) -> None:
        if value is not self._newest:
            self._newest = value
            self._append(value.detach() if value.requires_grad else value)
        self._slots[site] = len(self._tensors) - 1

    def _append(self, value: Tensor) -> None:
        if value.is_cpu or self._on_device:
            wasteful = value.untyped_storage().nbytes() != value.nbytes  # a slice keeps its whole buffer alive
            copies = self._overwritten or wasteful
            self._tensors.append(value.clone(memory_format=torch.contiguous_format) if copies else value)
        elif value.nbytes >= WAITING_BYTES:
            self._tensors += to_host([value])
        else:
            self._tensors.append(value.clone() if self._overwritten else value)
            self._waiting_bytes += value.nbytes
            if self._waiting_bytes >= WAITING_BYTES:
                self.fetch(())

    def share(self, site: Site, earlier: Site) -> None:
        self._slots[site] = self._slots[earlier]

    def fetch(self, others: Sequence[Tensor]) -> list[Tensor]:
        """Copy what is waiting to the host, and with it `others`, which are returned."""
        first = len(self._tensors) if self._on_device else self._n_copied
        copied = to_host([*others, *self._tensors[first:]])
        self._tensors[first:] = copied[len(others) :]
        self._n_copied, self._waiting_bytes = len(self._tensors), 0
        return copied[: len(others)]

    @property
    def batched(self) -> dict[Site, Tensor]:
        return {site: self._tensors[slot] for site, slot in self._slots.items()}

    def columns(self, row: int, first: int, stop: int) -> dict[Site, Tensor]:
        """Views of one row, from its index `first` to `stop`."""
        views: dict[int, Tensor] = {}
        for site, slot in self._slots.items():
            if slot not in views:
                whole = self._tensors[slot]
                view = whole[row if len(whole) > 1 else 0]  # rows may share one mask
                is_all = view.shape[site.position_axis] == stop - first
                views[slot] = view if is_all else view.narrow(site.position_axis, first, stop - first)
        return {site: views[slot] for site, slot in self._slots.items()}
