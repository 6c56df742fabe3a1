"""The sites of generated tokens: hundreds of small tensors, whose cost is in handling each.

Those of one shape are joined into a block, and cut apart again only when many tokens are merged. With one position,
only the order of a value's cells counts, so its heads may come before its position or lie side by side.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import is_
from typing import Any

import torch
from torch import Tensor

from rikugan.engine.passes.keeping import length_of
from rikugan.model.sites import Site
from rikugan.recording.segment import Segment, joined_passes

Widths = Mapping[Site, tuple[int, ...]]


class TokenPacker:
    """Works out where each site goes for one token, and uses that for as long as the next ones are alike."""

    def __init__(self, widths: Widths) -> None:
        self._widths = widths
        self._made_for: tuple[Any, ...] = ()
        self._places: dict[Site, tuple[int, int]] = {}
        self._groups: list[tuple[bool, list[int]]] = []
        self._twins: tuple[list[int], list[int]] = ([], [])

    def pack(
        self, seen: Mapping[Site, Tensor], kept: Collection[Site], measured: Mapping[Site, Site], edited: Iterable[Site]
    ) -> list[Tensor]:
        """Values [row, ...] -> blocks [row, column, cell]. Of a `measured` site, only the length is needed."""
        at, made_for = list(seen.values()).__getitem__, (list(seen), list(edited))
        if made_for != self._made_for or not all(map(is_, map(at, self._twins[0]), map(at, self._twins[1]))):
            self._lay_out(seen, {*kept, *made_for[1]}, measured)
            self._made_for = made_for
        blocks = []
        for is_length, indices in self._groups:
            joined = torch.cat(list(map(at, indices)), 1)
            block = joined.reshape(len(joined), len(indices), -1)
            blocks.append(length_of(block) if is_length else block)
        return blocks

    def columns(self, blocks: Sequence[Tensor], row: int) -> TokenColumns:
        """Of the blocks that `pack` last gave."""
        return TokenColumns([block[row] for block in blocks], self._places, self._widths)

    def _lay_out(self, seen: Mapping[Site, Tensor], kept: Collection[Site], measured: Mapping[Site, Site]) -> None:
        groups: dict[Any, tuple[int, list[int]]] = {}
        first_seen: dict[int, tuple[int, Site]] = {}
        self._places, self._twins = {}, ([], [])

        def place(index: int, value: Tensor, *, is_length: bool) -> tuple[int, int]:
            number, indices = groups.setdefault((is_length, value.shape, value.dtype, value.device), (len(groups), []))
            indices.append(index)
            return number, len(indices) - 1

        for index, (site, value) in enumerate(seen.items()):
            if site in measured:
                self._places[measured[site]] = place(index, value, is_length=True)
            if site not in kept:
                continue
            first, twin = first_seen.setdefault(id(value), (index, site))
            self._places[site] = place(index, value, is_length=False) if first == index else self._places[twin]
            if first != index:
                self._twins[0].append(first)
                self._twins[1].append(index)
        self._groups = [(kind[0], indices) for kind, (_, indices) in groups.items()]


class TokenColumns(Mapping[Site, Tensor]):
    """The columns of one position, as a few blocks [column, cell]. A view is made only for a site that is read."""

    def __init__(self, blocks: Sequence[Tensor], places: Mapping[Site, tuple[int, int]], widths: Widths) -> None:
        self.blocks = blocks
        self.places = places
        """Each site's block, and its index there."""
        self.widths = widths
        self._views: dict[tuple[int, int], Tensor] = {}

    def __getitem__(self, site: Site) -> Tensor:
        if (place := self.places[site]) not in self._views:
            self._views[place] = self.blocks[place[0]][place[1]].view(1, *self.widths.get(site, (-1,)))
        return self._views[place]

    def __contains__(self, site: object) -> bool:
        return site in self.places

    def __iter__(self) -> Iterator[Site]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def unpacked(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Ordinary segments for those of single tokens. Their columns keep nothing else alive."""
    for (places, rewrites), group in groupby(segments, lambda s: (getattr(s.columns, "places", None), s.rewrites)):
        if places is None:
            yield from group
            continue
        run: list[Any] = list(group)
        alike, widths = zip(*(segment.columns.blocks for segment in run), strict=True), run[0].columns.widths
        blocks = [torch.stack(block, 1).unbind() for block in alike]
        columns: dict[tuple[int, int], Tensor] = {}
        for site, place in places.items():
            if place not in columns:
                columns[place] = blocks[place[0]][place[1]].view(len(run), *widths.get(site, (-1,))).clone()
        joined = {site: columns[place] for site, place in places.items()}
        yield Segment(run[0].start, run[-1].stop, joined, rewrites, lean=joined_passes(run, joined))


def separated(columns: Mapping[Site, Tensor]) -> Mapping[Site, Tensor]:
    """Copies of one row's views, which don't keep the rest of its batch alive. `unpacked` does that for a token."""
    if isinstance(columns, TokenColumns):
        return columns
    distinct = {id(view): view for view in columns.values()}
    copies = {key: view.clone(memory_format=torch.contiguous_format) for key, view in distinct.items()}
    return {site: copies[id(view)] for site, view in columns.items()}
