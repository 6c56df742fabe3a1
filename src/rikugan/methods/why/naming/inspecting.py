"""The words that units of a recording write, for the inspector and for replays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rikugan.core.errors import index_in
from rikugan.methods.why.naming.wording import words_of
from rikugan.methods.why.naming.writes import written_by
from rikugan.methods.why.parts import site_of
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording
from rikugan.views.connections import is_overridden
from rikugan.views.overrides import overridden
from rikugan.views.schema import Unit
from rikugan.views.why_schema import PartReading, WhyPart


def unit_readings(rec: Recording, units: Sequence[Unit], position: int | None = None) -> list[PartReading]:
    """Of heads, neurons or experts. A reading has no source if its unit writes nothing, or an edit overrides that."""
    shape, binding = rec.shape, rec.binding("the words that a part writes")
    at = rec.answer_position if position is None else index_in(position, rec.n_positions, "position")
    parts = []
    for unit in units:
        kind: Any = unit.kind
        part = WhyPart(kind=kind, layer=index_in(unit.layer, shape.n_layers, "layer"), index=unit.index, position=at)
        index_in(unit.index, shape.dims(shape.site(site_of(part).name))[1] or 0, kind)
        parts.append(part)

    def read(site: Site, position: int) -> Tensor:
        return rec.read(site.name, [position])[0]

    found, outputs = words_of(binding, written_by(binding, parts, read, {}), lambda _: None, None), overridden(rec)
    return [PartReading() if is_overridden(unit, outputs) else x for unit, x in zip(units, found, strict=True)]
