"""Everything that the inspector shows for one layer, head, neuron or edge at one position."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from torch import Tensor

from rikugan.core.errors import ArgumentError, DetachedError, SiteError, UnsupportedModelError, for_page, index_in
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording
from rikugan.views import quantities
from rikugan.views.connections import connections, is_overridden
from rikugan.views.overrides import overridden
from rikugan.views.quantities import Moments
from rikugan.views.schema import Histogram, Inspection, Unit

_BINS = 24


def inspect(rec: Recording, unit: Unit, position: int | None = None) -> Inspection:
    position = rec.answer_position if position is None else index_in(position, rec.n_positions, "position")
    quantity, series, moments = _series(rec, unit, position)
    value = series[unit.key if unit.kind == "edge" else position]
    if value.isneginf():
        raise ArgumentError(f"Position {position} can't attend to position {unit.key}: the mask hides it.")
    own = rec.shape.working(Site(unit.layer, sites.RESID_POST), rec.recipe.token_ids)
    try:
        if position not in own:
            whose = "the decoder's" if own.start else "the source's"
            raise UnsupportedModelError(f"This layer works only at {whose} tokens, so it does nothing at this one.")
        found, note = connections(rec, unit, position), _caveat(rec, unit)
    except DetachedError:
        found, note = None, f"Connections need the weights of {rec.shape.name}, which isn't loaded."
    except UnsupportedModelError as error:
        found, note = None, for_page(error)
    counted = series if unit.kind == "edge" else series[own.start : own.stop]
    counts, edges = np.histogram(counted[counted.isfinite()].double().numpy(), _BINS)
    return Inspection(
        unit=unit,
        position=position,
        quantity=quantity,
        value=float(value),
        z_score=float(moments.z(value)),
        series=series.masked_fill(series.isneginf(), 0).tolist(),
        histogram=Histogram(edges=edges.tolist(), counts=counts.tolist()),
        connections=found,
        note=note,
        neurons=_inside(rec, unit, position) if unit.kind == "expert" and value != 0 else None,
    )


def _inside(rec: Recording, unit: Unit, position: int) -> list[float] | None:
    """None if the expert's neurons have no site, or can't be computed again without the model."""
    with suppress(SiteError, DetachedError):
        return rec.read(Site(unit.layer, sites.expert_kind(unit.index)).name, [position])[0].float().tolist()
    return None


def _caveat(rec: Recording, unit: Unit) -> str | None:
    outputs = overridden(rec)
    if is_overridden(unit, outputs):
        return "An edit changes this part's output later on. These values are from before it, so no effects are shown."
    if "stream" in outputs:
        return "An edit replaces or scales the stream, and connections don't follow a path through it."
    return None


def _series(rec: Recording, unit: Unit, position: int) -> tuple[str, Tensor, Moments]:
    layer = index_in(unit.layer, rec.shape.n_layers, "layer")
    if unit.kind == "layer":
        heat = quantities.layer_heat(rec, layer, range(rec.n_positions))[0]
        return "‖resid_post − resid_pre‖", heat, quantities.moments_past_first(rec, layer, heat)
    if unit.kind in ("neuron", "expert"):
        kind, quantity = (sites.MLP_POST, "activation") if unit.kind == "neuron" else (sites.ROUTER, "routing weight")
        index = index_in(unit.index, rec.shape.dims(rec.shape.site(Site(layer, kind).name))[1] or 0, unit.kind)
        return quantity, quantities.series(rec, layer, kind, index), quantities.moments(rec, layer, kind)
    rec.shape.site(Site(layer, sites.Z if unit.kind == "head" else sites.PATTERN).name)
    head = index_in(unit.index, rec.shape.layers[layer].n_heads, "head")
    if unit.kind == "head":
        norms = rec.head_norms(layer)
        return "‖z W_O‖", norms[:, head], quantities.moments_past_first(rec, layer, norms)
    index_in(unit.key, rec.n_positions, "position")
    return (
        "attention weight",
        quantities.pattern(rec, layer, [position], head)[0, 0],
        quantities.moments(rec, layer, sites.PATTERN),
    )
