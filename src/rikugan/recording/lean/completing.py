"""All that a lean recording lacks, computed a layer at a time, so that it can do without its model."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import CancelledError
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.recording.lean.listener import RECOMPUTED
from rikugan.recording.reader import Reader
from rikugan.recording.segment import Segment

_ROTATED = {sites.Q: sites.ROT_Q, sites.K: sites.ROT_K}


class Completion:
    """`deadline` is a `time.monotonic()` after which the work is given up, with a `CancelledError`."""

    def __init__(self, reader: Reader, edits: Sequence[Edit], deadline: float = math.inf) -> None:
        self._reader, self._deadline, shape = reader, deadline, reader.shape
        edited = {edit.site for edit in edits}
        self.lacking: list[tuple[int, Site]] = []
        """Each segment's number with a site, in the order in which `columns` gives them."""
        self.twins: list[tuple[int, Site, Site]] = []
        """Those that are the same tensor as another site: Q and K, in a layer that doesn't rotate them."""
        for index, layer in enumerate(shape.layers):
            own = [Site(index, kind) for kind in RECOMPUTED if kind in layer.paths]
            for number, segment in enumerate(reader.segments):
                for site in (site for site in own if segment.lean is not None and site not in segment.columns):
                    twin = site.sibling(_ROTATED.get(site.kind, site.kind))
                    if twin != site and not layer.rotary and twin.name not in edited:
                        self.twins.append((number, site, twin))
                    else:
                        self.lacking.append((number, site))

    @property
    def n_bytes(self) -> int:
        shape, lengths = self._reader.shape, [segment.stop - segment.start for segment in self._reader.segments]
        cells = sum(lengths[number] * math.prod(shape.widths[site]) for number, site in self.lacking)
        return int(cells * getattr(torch, shape.dtype).itemsize)

    def columns(self) -> Iterator[Tensor]:
        for _, in_layer in groupby(self.lacking, lambda pair: pair[1].layer):
            again = None
            for number, in_segment in groupby(in_layer, lambda pair: pair[0]):
                if time.monotonic() > self._deadline:
                    raise CancelledError("There was no time to compute the whole recording.")
                segment, wanted = self._reader.segments[number], [site for _, site in in_segment]
                assert segment.lean is not None
                again = again or self._reader.recomputation(wanted[0])
                found = again.everything(segment.lean, segment.stop)
                yield from (found.pop(site) for site in wanted)

    def segments(self) -> list[Segment]:
        """Full ones in memory, which share what was stored."""
        before = self._reader.segments
        columns = [dict(segment.columns) for segment in before]
        for (number, site), column in zip(self.lacking, self.columns(), strict=True):
            columns[number][site] = column
        for number, site, twin in self.twins:
            columns[number][site] = columns[number][twin]
        return [
            replace(segment, columns=own, lean=None, file=None) for segment, own in zip(before, columns, strict=True)
        ]
