"""Reading rows of scores or of a pattern: they are rebuilt from Q and K, and edited as they were in the pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rikugan.core.errors import Advice
from rikugan.core.memory import require_memory
from rikugan.model import attention, sites
from rikugan.model.indexing import IndexList, compact, overlap, picked, put, take
from rikugan.model.precision import without_autocast
from rikugan.model.sites import Site
from rikugan.model.squares import Rewrite, Square, key_heads
from rikugan.recording.segment import Segment, fit_keys, overlapping

if TYPE_CHECKING:
    from rikugan.recording.reader import Reader

_LARGEST_PIECE = 256_000_000
"""About what one piece takes while it is worked on, in bytes."""


@without_autocast()
def read_rows(reader: Reader, site: Site, queries: Sequence[int], heads: Sequence[int] | None) -> Tensor:
    """[head, query, key] in float32 or wider, with a key for every position. Nothing else is computed."""
    if heads is not None and len(distinct := list(dict.fromkeys(heads))) < len(heads):  # an edit finds a head once
        return read_rows(reader, site, queries, distinct)[[distinct.index(head) for head in heads]]
    n_keys, rows = reader.segments[-1].stop, compact(queries)
    chosen = compact(range(reader.shape.layers[site.layer or 0].n_heads) if heads is None else heads)
    cells = len(chosen) * len(rows) * n_keys
    require_memory(
        4 * cells + min(4 * cells, _LARGEST_PIECE),
        f"Rebuilding {site.name}",
        Advice("Read part of it: rec.read(site, positions, heads=[0]).", page="Use a shorter prompt."),
    )
    whole = torch.empty(len(chosen), len(rows), n_keys, dtype=_dtype_of(reader))
    reached = overlapping(reader.segments, min(rows), max(rows) + 1)
    for (stored, rewrites), group in groupby(reached, lambda segment: _sources(segment, site)):
        run = list(group)
        _, places = overlap(rows, range(run[0].start, run[-1].stop))
        if not places:
            continue
        own, out = picked(rows, places), take(whole, 1, places)
        if stored is None:
            _square(reader, site, chosen, own).cells(site.kind, rewrites, range(n_keys), out)
        else:
            out.copy_(_from_stored(reader, site, run[0], chosen, own))
        if not isinstance(places, range):
            put(whole, 1, places, out)
    return whole


def _dtype_of(reader: Reader) -> torch.dtype:
    return torch.float64 if reader.shape.dtype == "float64" else torch.float32


def _sources(segment: Segment, site: Site) -> tuple[int | None, list[Rewrite]]:
    """Neighbours for which this is equal are read together. Files of format 1 hold an edited square as a column."""
    stored = site in segment.columns or site.sibling(sites.SCORES) in segment.columns
    return segment.start if stored else None, [each for each in segment.rewrites if each.site.layer == site.layer]


def _square(reader: Reader, site: Site, heads: IndexList, queries: IndexList) -> Square:
    layer, start, stop = reader.shape.layers[site.layer or 0], min(queries), max(queries) + 1
    rows = compact(query - start for query in queries)
    key_range = take(reader.read(site.sibling(sites.KEY_RANGE), start, stop), 0, rows)
    keys = range(int(key_range[:, 0].min()), min(int(key_range[:, 1].max()), reader.segments[-1].stop)) or range(1)
    query = take(reader.read(site.sibling(sites.ROT_Q), start, stop, heads), 0, rows)
    key = reader.read(site.sibling(sites.ROT_K), keys.start, keys.stop, key_heads(layer, heads))
    return Square(layer, heads, queries, keys, query.transpose(0, 1), key.transpose(0, 1), key_range)


def _from_stored(reader: Reader, site: Site, segment: Segment, heads: IndexList, queries: IndexList) -> Tensor:
    held = site if site in segment.columns else site.sibling(sites.SCORES)
    rows = take(segment.columns[held], 1, compact(query - segment.start for query in queries))
    found = fit_keys(held, attention.widened(take(rows, 0, heads)), reader.segments[-1].stop)
    sinks = reader.shape.layers[site.layer or 0].sinks
    return found if held == site else attention.pattern(found, sinks and [sinks[head] for head in heads])
