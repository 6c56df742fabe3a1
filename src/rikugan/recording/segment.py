"""A segment: the stored columns of consecutive positions. Segments never change, so recordings can share them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor

from rikugan.core.tensorfile import MappedFile
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.model.squares import Rewrite


@dataclass(frozen=True, eq=False)
class LeanPasses:
    """The passes that made a lean segment. They stay whole when a branch keeps only the segment's first positions."""

    start: int
    ends: tuple[int, ...]
    token_ids: tuple[int, ...]
    exact: bool
    """Whether only these very passes give the same numbers again."""
    columns: Mapping[Site, Tensor]
    cached: dict[tuple[Site, range, int], Tensor] = field(default_factory=dict)
    """It belongs to `lean/cache.py`."""

    @property
    def stop(self) -> int:
        return self.ends[-1]

    def __reduce__(self) -> tuple[type[LeanPasses], tuple[object, ...]]:
        """A copy has nothing cached, since the cache wouldn't know of it."""
        return LeanPasses, (self.start, self.ends, self.token_ids, self.exact, self.columns)


@dataclass(frozen=True)
class Segment:
    start: int
    stop: int
    columns: Mapping[Site, Tensor]
    """On the CPU, in the model's precision. Two sites with equal values may hold one tensor."""
    rewrites: tuple[Rewrite, ...] = ()
    """The edits of scores and patterns at these positions, in order. Those sites have no columns."""
    lean: LeanPasses | None = field(default=None, kw_only=True)
    """Set if the sites inside the blocks were left out, to be computed again."""
    file: MappedFile | None = field(default=None, kw_only=True)
    """Set if the columns lie in a file, and so take no memory."""

    def until(self, stop: int) -> Segment:
        """The positions before `stop`, sharing memory."""
        if stop >= self.stop:
            return self
        views: dict[int, Tensor] = {}
        for site, column in self.columns.items():
            if id(column) not in views:
                views[id(column)] = column.narrow(site.position_axis, 0, stop - self.start)
        return replace(self, stop=stop, columns={site: views[id(column)] for site, column in self.columns.items()})


def prefix(segments: Iterable[Segment], stop: int) -> list[Segment]:
    return [segment.until(stop) for segment in segments if segment.start < stop]


def overlapping(segments: Iterable[Segment], start: int, stop: int) -> list[Segment]:
    return [segment for segment in segments if segment.start < stop and segment.stop > start]


def fit_keys(site: Site, square: Tensor, n_keys: int) -> Tensor:
    """Scores or a pattern with exactly `n_keys` columns. Keys that didn't exist yet count as masked."""
    masked = -torch.inf if site.kind == sites.SCORES else 0.0
    return torch.nn.functional.pad(square, (0, n_keys - square.shape[-1]), value=masked)


def join(site: Site, pieces: Sequence[Tensor]) -> Tensor:
    """One new tensor from a site's consecutive pieces."""
    if site.kind in sites.SQUARE:
        n_keys = max(piece.shape[-1] for piece in pieces)
        pieces = [fit_keys(site, piece, n_keys) for piece in pieces]
    return torch.cat(list(pieces), site.position_axis)


def merged(segments: Sequence[Segment]) -> list[Segment]:
    """Fewer segments with the same contents: neighbours that store the same sites and edits become one."""
    result = []
    for _, group in groupby(segments, key=lambda segment: (segment.columns.keys(), segment.rewrites)):
        run = list(group)
        if len(run) == 1:
            result += run
            continue
        joined: dict[tuple[int, ...], Tensor] = {}
        columns = {}
        for site in run[0].columns:
            pieces = [segment.columns[site] for segment in run]
            identity = tuple(map(id, pieces))
            if identity not in joined:
                joined[identity] = join(site, pieces)
            columns[site] = joined[identity]
        result.append(Segment(run[0].start, run[-1].stop, columns, run[0].rewrites, lean=joined_passes(run, columns)))
    return result


def joined_passes(run: Sequence[Segment], columns: Mapping[Site, Tensor]) -> LeanPasses | None:
    """For the segment that consecutive ones become, none of which was cut."""
    passes = [segment.lean for segment in run if segment.lean is not None]
    if not passes:
        return None
    ends = tuple(end for each in passes for end in each.ends)
    ids = tuple(token for each in passes for token in each.token_ids)
    return LeanPasses(passes[0].start, ends, ids, any(each.exact for each in passes), columns)


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The bytes of each distinct allocation that `tensors` keep alive, by address."""
    held = (tensor.untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage.nbytes() for storage in held}
