"""A view of a recording as one labelled array, alone or as its difference from another recording."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.model.stamp import ModelStamp
from rikugan.recording.recording import Recording
from rikugan.recording.summary import TOP
from rikugan.views import contributions, quantities
from rikugan.views.alignment import align
from rikugan.views.contributions import ReportedWhy
from rikugan.views.info import candidates, recording_info
from rikugan.views.schema import BatchHeader, ViewName, ViewQuery

_MOST_PREDICTED = 256
"""Level 1 comes with the predictions of its last positions. The page asks for others as it shows them."""


@dataclass(frozen=True)
class Batch:
    header: BatchHeader
    data: Tensor


@dataclass(frozen=True)
class _View:
    level: int
    kind: str
    axes: tuple[str, ...]
    compute: Callable[[Recording, int, Sequence[int], int | None], Tensor]
    """(recording, layer, positions, head)"""
    parts: list[str] | None = None

    @property
    def position_axis(self) -> int | None:
        return next((index for index, axis in enumerate(self.axes) if axis in ("pos", "query")), None)


def _probs(rec: Recording, layer: int, at: Sequence[int], head: int | None) -> Tensor:
    return torch.tensor([found.prob for found in rec.predictions(at[0], TOP)] if at[0] >= rec.source_length else [])


def _sources(rec: Recording, layer: int, at: Sequence[int], head: int | None) -> Tensor:
    if head is None:
        raise ArgumentError("The view 'sources' shows one head. Give head.")
    return quantities.sources(rec, layer, head, at[0])


_VIEWS: dict[ViewName, _View] = {
    "heat": _View(
        1,
        sites.RESID_POST,
        ("layer", "part", "pos"),
        lambda r, _, at, __: quantities.heat(r, at),
        quantities.HEAT_PARTS,
    ),
    "predictions": _View(1, sites.RESID_POST, ("rank",), _probs),
    "attention": _View(2, sites.PATTERN, ("head", "query", "key"), quantities.pattern),
    "heads": _View(2, sites.Z, ("pos", "head"), lambda r, layer, at, _: r.head_norms(layer)[list(at)]),
    "mlp": _View(
        2,
        sites.MLP_POST,
        ("pos", "neuron"),
        lambda r, layer, at, _: quantities.read(r, layer, r.shape.layers[layer].mlp_units, at),
    ),
    "stream": _View(
        2, sites.RESID_POST, ("pos", "d_model"), lambda r, layer, at, _: quantities.read(r, layer, sites.RESID_POST, at)
    ),
    "neurons": _View(
        3,
        sites.MLP_POST,
        ("part", "neuron"),
        lambda r, layer, at, _: quantities.neurons(r, layer, at[0]),
        quantities.NEURON_PARTS,
    ),
    "sources": _View(3, sites.PATTERN, ("part", "key"), _sources, quantities.SOURCE_PARTS),
}


def render(
    key: str, rec: Recording, query: ViewQuery, against: Recording | None = None, why: ReportedWhy | None = None
) -> Batch:
    """With `against`, every value is this recording's minus the other's at the matching position.

    With `why`, it is that why's score.
    """
    view = _VIEWS[query.view]
    layer, positions = _layer(rec, query, view), _positions(rec, query, view)
    site = rec.shape.site(
        Site(layer, rec.shape.layers[layer].mlp_units if view.kind == sites.MLP_POST else view.kind).name
    )
    header = BatchHeader(
        model=rec.shape.name,
        hook=rec.shape.name_of(site) if view.level > 1 else f"blocks.*.{view.kind}",
        hook_hf=rec.shape.sites[site] if view.level > 1 else rec.shape.sites[site].rpartition(".")[0] + ".*",
        shape=[],
        axes=list(view.axes),
        timestep=max(0, positions[-1] - rec.prompt_length + 1),
        seq_position=positions[-1],
        zoom_level=view.level,
        normalization=query.normalization or ("zscore_intra_layer" if query.view == "mlp" else "none"),
        view=query.view,
        recording=key,
        start=positions[0],
        parts=view.parts,
    )
    if why is not None:
        if against is not None or query.normalization not in (None, "none"):
            raise ArgumentError("A why's scores are shown as they are, so they can't be compared or z-scored.")
        data = contributions.scores(why, rec, query.view, layer, positions, query.head)
        header.why, header.units = why.id, why.result.metadata["question"]["units"]
        header.shape, header.normalization = list(data.shape), "none"
        return Batch(header, data.float().contiguous())
    if against is not None:
        header.aligned = _aligned(rec, against, query)

    def values(at: Sequence[int]) -> Tensor:
        found = view.compute(rec, layer, at, query.head)
        return found if against is None else _subtract(found, header, rec, against, query, at)

    if query.keys == "window":
        header.key_edges = edges = _window_edges(rec, query, layer, positions)
        width = rec.shape.layers[layer].n_heads * rec.n_positions
        by_query = quantities.in_pieces(
            positions, width, lambda at: quantities.summed_keys(values(at), edges).transpose(0, 1)
        )
        data = by_query.transpose(0, 1)
    else:
        data = values(positions)
    if query.view == "heat":
        header.info = recording_info(key, rec, with_image=positions[0] == 0)
        written = range(max(positions[0], rec.prompt_length - 1), positions[-1] + 1)
        header.predictions = candidates(rec, written[-_MOST_PREDICTED:])
    elif query.view == "predictions":
        header.predictions = candidates(rec, positions if query.stop is None else _span(rec, query), TOP)
    data = _normalize(
        data, header, rec, site, with_moments=query.view == "mlp" or (query.view == "attention" and query.head is None)
    )
    header.shape = list(data.shape)
    return Batch(header, data.float().contiguous())


def _layer(rec: Recording, query: ViewQuery, view: _View) -> int:
    if view.level == 1:
        return 0
    if query.layer is None:
        raise ArgumentError(f"The view {query.view!r} shows one layer. Give layer.")
    return index_in(query.layer, rec.shape.n_layers, "layer")


def _positions(rec: Recording, query: ViewQuery, view: _View) -> range:
    length = rec.n_positions
    if view.position_axis is None:
        position = length - 1 if query.position is None else index_in(query.position, length, "position")
        return range(position, position + 1)
    return _span(rec, query)


def _span(rec: Recording, query: ViewQuery) -> range:
    length = rec.n_positions
    stop = length if query.stop is None else query.stop

    if not query.start < stop <= length:
        raise ArgumentError(f"Positions {query.start} to {stop} are not a range within this recording's {length}.")
    return range(query.start, stop)


def _window_edges(rec: Recording, query: ViewQuery, layer: int, positions: range) -> list[int]:
    if query.view != "attention" or query.normalization not in (None, "none"):
        raise ArgumentError("Only the view 'attention' can sum its keys, and only when it is not z-scored.")
    return quantities.window_edges(rec, layer, positions)


def _normalize(data: Tensor, header: BatchHeader, rec: Recording, site: Site, *, with_moments: bool) -> Tensor:
    scored = header.normalization != "none"
    if scored and header.view not in ("mlp", "attention"):
        raise ArgumentError(f"Only the views 'mlp' and 'attention' can be z-scored, not {header.view!r}.")
    if site.layer is None or not (scored or with_moments):
        return data
    moments = quantities.moments(rec, site.layer, site.kind)
    if header.aligned is not None:
        moments = moments._replace(mean=0.0)  # a difference keeps its zero
    header.mean, header.std = moments
    return moments.z(data) if scored else data


def _aligned(rec: Recording, other: Recording, query: ViewQuery) -> list[int | None]:
    if not ModelStamp.of(rec.shape).matches(other.shape):
        raise ArgumentError(
            f"These recordings come from {other.shape.name} and {rec.shape.name}. Compare runs of one model."
        )
    if query.view == "predictions":
        raise ArgumentError("Predictions are ranked lists, which can't be subtracted. Ask for each recording's.")
    return align(rec.token_ids[: rec.n_positions], other.token_ids[: other.n_positions])


def _subtract(
    data: Tensor, header: BatchHeader, rec: Recording, other: Recording, query: ViewQuery, positions: Sequence[int]
) -> Tensor:
    view, aligned = _VIEWS[query.view], header.aligned or []
    matched = [position for position in positions if aligned[position] is not None]
    theirs_at = [found for position in positions if (found := aligned[position]) is not None]
    difference = torch.full_like(data, -torch.inf)
    if matched:
        theirs = view.compute(other, query.layer or 0, theirs_at, query.head)
        if view.axes[-1] == "key":
            padded = torch.nn.functional.pad(theirs, (0, 1), value=-torch.inf)
            theirs = padded[..., [-1 if found is None else found for found in aligned]]
        rows = (slice(None),) * (view.position_axis or 0) + ([p - positions[0] for p in matched],)
        where = ... if view.position_axis is None else rows
        difference[where] = (data[where] - theirs).masked_fill(data[where].isneginf() | theirs.isneginf(), -torch.inf)
    if query.view == "neurons":  # each recording has its own moments, so their z-scores can't be subtracted
        layer = query.layer or 0
        spread = quantities.moments(rec, layer, rec.shape.layers[layer].mlp_units)._replace(mean=0.0)
        difference[1] = spread.z(difference[0])
    if query.view != "heat":
        return difference
    header.parts = [*quantities.HEAT_PARTS, "moved"]
    moved = torch.full_like(difference[:, :1], -torch.inf)
    for layer in range(rec.shape.n_layers) if matched else ():
        lengths = quantities.distance(rec, other, layer, matched, theirs_at)
        moved[layer, 0, [p - positions[0] for p in matched]] = lengths
    return torch.cat([difference, moved], 1)
