"""The numbers behind each zoom level, for any list of positions. −∞ marks a masked cell.

Level 1: norms of what each block adds. Level 2: a layer's patterns and neuron activations.
Level 3: contributions, ‖activation × W_out[neuron]‖ for neurons and ‖weight × v W_O‖ for a head's sources.

Only the layers and positions that are asked for are read, a piece at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once, slices
from rikugan.model import attention, sites
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

HEAT_PARTS = ["block", "attention", "mlp", "stream"]
NEURON_PARTS = ["activation", "z_score", "contribution"]
SOURCE_PARTS = ["weight", "contribution"]
MOST_EXACT = 512
"""The moments of a longer recording are estimated from `_STRATA` + 1 stretches of `_STRETCH` positions."""
_STRATA = 8
_STRETCH = 16
_IN_CACHE = 16
"""A piece that is only reduced is this much smaller than usual, so that it stays in the processor's cache."""


class Moments(NamedTuple):
    mean: float
    std: float

    def z(self, values: Tensor) -> Tensor:
        return (values - self.mean) / (self.std or 1.0)


def read(rec: Recording, layer: int, kind: str, positions: Sequence[int], head: int | None = None) -> Tensor:
    site = Site(layer, kind)
    pieces = [rec.read(site.name, slice(run.start, run.stop), heads=head) for run in _runs(positions)]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, site.position_axis)


def _runs(positions: Sequence[int]) -> Iterator[range]:
    """The same positions as consecutive runs, so that the gaps between them are not read."""
    if isinstance(positions, range):
        yield positions
        return
    for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        yield range(run[0], run[-1] + 1)


def in_pieces(positions: Sequence[int], width: int, reduce: Callable[[Sequence[int]], Tensor]) -> Tensor:
    """[pos, ...], from a function that reads `width` values at each of the positions that it is given."""
    return torch.cat([reduce(some) for some in slices(positions, rows_at_once(width))])


def heat(rec: Recording, positions: Sequence[int]) -> Tensor:
    """[layer, part, pos]"""
    return torch.stack([layer_heat(rec, layer, positions) for layer in range(rec.shape.n_layers)])


def layer_heat(rec: Recording, layer: int, positions: Sequence[int]) -> Tensor:
    """[part, pos]. What begins at the first position is kept, since the page asks for it whenever it shows a run."""

    def lengths(run: range) -> Tensor:
        return rec.reader.heat(layer, run.start, run.stop).T

    runs = _runs(positions)
    return torch.cat([lengths(run) if run.start else rec.remembered(("heat", layer), run, lengths) for run in runs]).T


def distance(rec: Recording, other: Recording, layer: int, ours: Sequence[int], theirs: Sequence[int]) -> Tensor:
    """[pos]: how far the stream after a layer is from another recording's, at positions that match."""
    shared = _shared_length(rec, other, Site(layer, sites.RESID_POST))

    def lengths(pairs: Sequence[int]) -> Tensor:
        some = slice(pairs[0], pairs[-1] + 1)
        if pairs[-1] < shared and ours[pairs[-1]] == theirs[pairs[-1]] == pairs[-1]:
            return torch.zeros(len(pairs))
        gap = read(rec, layer, sites.RESID_POST, ours[some]) - read(other, layer, sites.RESID_POST, theirs[some])
        return gap.norm(dim=-1)

    return in_pieces(range(len(ours)), _IN_CACHE * rec.shape.d_stream, lengths)


def _shared_length(rec: Recording, other: Recording, site: Site) -> int:
    """At how many of the first positions both hold a site in the same memory, as a branch and its parent do."""
    length = 0
    for ours, theirs in zip(rec.segments, other.segments, strict=False):
        held = ours.columns.get(site), theirs.columns.get(site)
        if ours.start != theirs.start or held[0] is None or held[1] is None or held[0].data_ptr() != held[1].data_ptr():
            break
        length = min(ours.stop, theirs.stop)
    return length


def pattern(rec: Recording, layer: int, queries: Sequence[int], head: int | None) -> Tensor:
    """[head, query, key] over every key. With a head, no other is computed."""
    weights = read(rec, layer, sites.PATTERN, queries, head)
    return weights.masked_fill_(~attention.visible_keys(_key_range(rec, layer, queries), rec.n_positions), -torch.inf)


def _key_range(rec: Recording, layer: int, queries: Sequence[int]) -> Tensor:
    return torch.cat([rec.reader.read(Site(layer, sites.KEY_RANGE), run.start, run.stop) for run in _runs(queries)])


def window_edges(rec: Recording, layer: int, queries: range) -> list[int]:
    """Where each of level 2's columns begins, and the last ends: token 0, those before the queries, each of the
    queries, and any later tokens that they see.
    """
    looks_ahead = int(_key_range(rec, layer, queries)[:, 1].max()) > queries.stop
    edges = {0, 1, *range(queries.start, queries.stop + 1), rec.n_positions if looks_ahead else 0}
    return sorted(edges)


def summed_keys(weights: Tensor, edges: Sequence[int]) -> Tensor:
    """[..., key] -> [..., column]. A column has no value only if none of its keys has."""

    def total(keys: Tensor) -> Tensor:
        masked = keys.isneginf()
        return keys.masked_fill(masked, 0).sum(-1).masked_fill(masked.all(-1), -torch.inf)

    return torch.stack([weights[..., a] if b == a + 1 else total(weights[..., a:b]) for a, b in pairwise(edges)], -1)


def series(rec: Recording, layer: int, kind: str, index: int) -> Tensor:
    """[pos]: one neuron or expert at every position."""
    site = rec.shape.site(Site(layer, kind).name)
    width = rec.shape.dims(site)[1] or 0

    def column(some: Sequence[int]) -> Tensor:
        return attention.widened(rec.reader.read(site, some[0], some[-1] + 1)[:, index].clone())

    return rec.remembered(("series", site, index), range(rec.n_positions), lambda new: in_pieces(new, width, column))


def neurons(rec: Recording, layer: int, position: int) -> Tensor:
    """[part, neuron]. An expert's routing weight stands for both its activation and its contribution."""
    kind = rec.shape.layers[layer].mlp_units
    active = read(rec, layer, kind, [position])[0]
    return torch.stack([active, moments(rec, layer, kind).z(active), _contributions(rec, layer, active)])


def contributions(rec: Recording, layer: int, position: int) -> Tensor:
    """[neuron]"""
    return _contributions(rec, layer, read(rec, layer, rec.shape.layers[layer].mlp_units, [position])[0])


def _contributions(rec: Recording, layer: int, active: Tensor) -> Tensor:
    return active.abs() * (1 if rec.shape.layers[layer].n_experts else rec.neuron_norms(layer))


def sources(rec: Recording, layer: int, head: int, position: int) -> Tensor:
    """[part, key]"""
    weights = pattern(rec, layer, [position], head)[0, 0]
    return torch.stack(
        [weights, torch.where(weights.isinf(), weights, weights.abs() * rec.value_norms(layer)[:, head])]
    )


def moments(rec: Recording, layer: int, kind: str) -> Moments:
    """Of a layer's values over the recording, whatever is on show, so that z-scores hold still during playback."""
    site, length = rec.shape.site(Site(layer, kind).name), rec.n_positions
    if kind == sites.PATTERN:
        n_heads, key_range = rec.shape.layers[layer].n_heads, _key_range(rec, layer, range(length))
        width, count = n_heads * length, n_heads * int((key_range[:, 1] - key_range[:, 0]).sum())
    else:
        width = rec.shape.dims(site)[1] or 0
        count = width * len(rec.shape.working(site, rec.recipe.token_ids[:length]))  # idle cells are zero

    def sums(some: Sequence[int]) -> Tensor:
        """[pos, 3]: how many values are not finite, and the sum and the sum of squares of the others."""
        if kind == sites.PATTERN:
            key_range = _key_range(rec, layer, some)
            seen = attention.visible_keys(key_range, max(1, int(key_range[:, 1].max())))
            values = read(rec, layer, kind, some)[..., : seen.shape[1]].masked_fill(~seen, 0).transpose(0, 1).flatten(1)
        else:
            values = read(rec, layer, kind, some)
        finite = values.nan_to_num(0, 0, 0)
        squares = torch.linalg.vector_norm(finite, dim=1, dtype=torch.float64).square()
        return torch.stack([(finite != values).sum(1), finite.sum(1), squares], 1)

    totals = torch.zeros(3, dtype=torch.float64)
    for stretch, weight in _sample(length):
        found = rec.remembered(("sums", site, stretch.start), stretch, lambda new: in_pieces(new, width, sums))
        totals += weight * found.sum(0)
    broken, total, squares = totals.tolist()
    mean = total / (finite := max(count - broken, 1))
    return Moments(mean, max(squares / finite - mean**2, 0) ** 0.5)


def _sample(length: int) -> Iterator[tuple[range, float]]:
    """Stretches of positions, each with how many positions one of its own stands for.

    The first tokens are unlike the rest, so they stand only for themselves, and the strata after them begin small.
    The stretches move only when a generation has grown by a sixteenth or more.
    """
    if length <= MOST_EXACT:
        yield range(length), 1.0
        return
    yield range(_STRETCH), 1.0
    dropped = length.bit_length() - 4
    rest = (length >> dropped << dropped) - _STRETCH
    edges = [_STRETCH + rest * stratum**2 // _STRATA**2 for stratum in range(_STRATA + 1)]
    for first, last in pairwise(edges):
        size = min(_STRETCH, last - first)
        start = (first + last - size) // 2
        yield range(start, start + size), ((length if last == edges[-1] else last) - first) / size


def moments_past_first(rec: Recording, layer: int, values: Tensor) -> Moments:
    """For a layer's norms [pos, ...]. Its first position is left out: models park a huge activation there."""
    own = rec.shape.working(Site(layer, sites.RESID_POST), rec.recipe.token_ids)
    values = values[own.start : own.stop]
    rest = values[1:] if len(values) > 1 else values
    return Moments(float(rest.mean()), float(rest.std(correction=0)))
