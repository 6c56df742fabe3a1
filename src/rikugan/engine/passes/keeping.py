"""Where a pass puts the sites that it keeps, on their way to the host.

A long pass has a few large tensors, and must not hold them all on the device. A generated token has hundreds of small
ones, where the cost is in handling each: those of one shape are joined, and cut apart only when tokens are merged.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rikugan.engine.passes.copying import to_host
from rikugan.model.sites import Site
from rikugan.recording.segment import Segment, joined_passes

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

    def add_length(self, site: Site, value: Tensor) -> None:
        """Keep only the length of each of its vectors."""
        self.add(site, length_of(value))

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

    def columns(self, row: int, first: int, stop: int) -> Mapping[Site, Tensor]:
        """Views of one row, from its index `first` to `stop`."""
        views: dict[int, Tensor] = {}
        for site, slot in self._slots.items():
            if slot not in views:
                whole = self._tensors[slot]
                view = whole[row if len(whole) > 1 else 0]  # rows may share one mask
                is_all = view.shape[site.position_axis] == stop - first
                views[slot] = view if is_all else view.narrow(site.position_axis, first, stop - first)
        return {site: views[slot] for site, slot in self._slots.items()}


class KeptToken(Kept):
    """Of a pass of one position. The order of a value's cells is all that counts, so heads may come before it."""

    def __init__(self, widths: Mapping[Site, tuple[int, ...]], *, overwritten: bool) -> None:
        super().__init__(overwritten=overwritten)
        self._widths = widths
        self._places: list[tuple[int, int]] = []
        self._blocks: list[Tensor] = []
        self._measured: set[int] = set()

    def add(self, site: Site, value: Tensor) -> None:
        if value is not self._newest:
            self._newest = value
            self._tensors.append(value.clone() if self._overwritten else value)
        self._slots[site] = len(self._tensors) - 1

    def add_length(self, site: Site, value: Tensor) -> None:
        self._newest, self._slots[site] = None, len(self._tensors)
        self._measured.add(len(self._tensors))
        self._tensors.append(value.clone() if self._overwritten else value)

    def fetch(self, others: Sequence[Tensor]) -> list[Tensor]:
        groups: dict[Any, tuple[int, list[Tensor]]] = {}
        for slot, value in enumerate(self._tensors):
            kind = (slot in self._measured, value.shape, value.dtype, value.device)
            number, alike = groups.get(kind) or groups.setdefault(kind, (len(groups), []))
            self._places.append((number, len(alike)))
            alike.append(value)
        blocks = []
        for (measured, shape, *_), (_, alike) in groups.items():
            block = torch.cat(alike, 1).reshape(shape[0], len(alike), -1)
            blocks.append(length_of(block) if measured else block)
        copied = to_host([*others, *blocks])
        self._blocks, self._tensors = copied[len(others) :], []
        return copied[: len(others)]

    def columns(self, row: int, first: int, stop: int) -> Mapping[Site, Tensor]:
        return TokenColumns([block[row] for block in self._blocks], self._slots, self._places, self._widths)


class TokenColumns(Mapping[Site, Tensor]):
    """The columns of one position, as a few blocks [column, cell]. A view is made only for a site that is read."""

    def __init__(
        self,
        blocks: Sequence[Tensor],
        slots: Mapping[Site, int],
        places: Sequence[tuple[int, int]],
        widths: Mapping[Site, tuple[int, ...]],
    ) -> None:
        self.blocks = blocks
        self.layout = (slots, places)
        """Each site's slot, and each slot's block and its index there."""
        self.widths = widths
        self._views: dict[int, Tensor] = {}

    def __getitem__(self, site: Site) -> Tensor:
        slots, places = self.layout
        if (slot := slots[site]) not in self._views:
            block, index = places[slot]
            self._views[slot] = self.blocks[block][index].view(1, *self.widths.get(site, (-1,)))
        return self._views[slot]

    def __contains__(self, site: object) -> bool:
        return site in self.layout[0]

    def __iter__(self) -> Iterator[Site]:
        return iter(self.layout[0])

    def __len__(self) -> int:
        return len(self.layout[0])


def unpacked(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Ordinary segments for those of single tokens. Their columns keep nothing else alive."""
    for (layout, rewrites), group in groupby(segments, lambda s: (getattr(s.columns, "layout", None), s.rewrites)):
        if layout is None:
            yield from group
            continue
        run: list[Any] = list(group)
        (slots, places), widths = layout, run[0].columns.widths
        alike = zip(*(segment.columns.blocks for segment in run), strict=True)
        blocks = [torch.stack(block, 1).unbind() for block in alike]
        columns: dict[int, Tensor] = {}
        for site, slot in slots.items():
            if slot not in columns:
                block, index = places[slot]
                columns[slot] = blocks[block][index].view(len(run), *widths.get(site, (-1,))).clone()
        joined = {site: columns[slot] for site, slot in slots.items()}
        yield Segment(run[0].start, run[-1].stop, joined, rewrites, lean=joined_passes(run, joined))


def separated(columns: Mapping[Site, Tensor]) -> Mapping[Site, Tensor]:
    """Copies of one row's views, which don't keep the rest of its batch alive. `unpacked` does that for a token."""
    if isinstance(columns, TokenColumns):
        return columns
    distinct = {id(view): view for view in columns.values()}
    copies = {key: view.clone(memory_format=torch.contiguous_format) for key, view in distinct.items()}
    return {site: copies[id(view)] for site, view in columns.items()}
