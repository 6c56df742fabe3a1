"""What can be said of a result from its tensors, axes and labels alone. It fills in what a method left undescribed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rikugan.core.results import notices
from rikugan.core.results.description import Coordinate, CoordinateKind, Entries, Interval, Quantity, ResultDescription

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

KINDS: dict[str, CoordinateKind] = {
    "example": "example",
    "layer": "layer",
    "head": "head",
    "neuron": "neuron",
    "expert": "expert",
    "feature": "feature",
    "pos": "position",
    "position": "position",
    "query": "position",
    "key": "position",
    "span": "span",
    "region": "region",
    "token": "token",
    "node": "node",
    "edge": "edge",
    "strength": "number",
    "size": "number",
}
NUMBERED: tuple[CoordinateKind, ...] = ("layer", "head", "neuron", "expert", "feature", "number")
"""The labels of other axes are text, even a token such as "9"."""


def coordinate_of(axis: str, labels: Sequence[str] | None = None, **more: Any) -> Coordinate:
    """By the axis's usual name. The labels of layers, units and numbers are read as numbers, if they all are."""
    kind, entries = KINDS.get(axis, "category"), Entries()
    if labels and kind == "position":
        entries = Entries(tokens=list(map(str, labels)))
    elif labels and kind in NUMBERED:
        numbers = _numbers(labels)
        kind = "category" if numbers is None else kind
        entries = Entries(numbers=None if numbers == list(range(len(labels))) else numbers)
    title = "token" if axis in ("pos", "position") else axis
    return Coordinate(**{"kind": kind, "title": title, "entries": entries, **more})


def _numbers(labels: Sequence[str]) -> list[float] | None:
    try:
        numbers = [float(label) for label in labels]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def completed(result: ProbeResult) -> ResultDescription:
    """The result's own description, with a coordinate for every axis and a part for every tensor."""
    given, held = result.description, result.tensors.keys()
    axes = dict.fromkeys(axis for own in result.axes.values() for axis in own)
    coordinates = {axis: given.coordinates.get(axis) or coordinate_of(axis, result.labels.get(axis)) for axis in axes}
    coordinates |= _with_layer_names(result, coordinates)
    quantities = [each for each in given.quantities if each.tensor in held or each.mean in held]
    named = given.model_copy(update={"quantities": quantities}).tensor_names()
    rest = _plain_quantities(result, [name for name in result.tensors if name not in named], alone=not quantities)
    texts = result.metadata.get("notices")
    return given.model_copy(
        update={
            "title": given.title or str(result.metadata.get("method", "")),
            "coordinates": coordinates,
            "quantities": [*quantities, *rest],
            "notices": notices.merged(given.notices, texts if isinstance(texts, list) else ()),
        }
    )


def _with_layer_names(result: ProbeResult, coordinates: dict[str, Coordinate]) -> dict[str, Coordinate]:
    """Where layers are more than their numbers, as in "9 · dec 0 cross"."""
    names, own = result.metadata.get("layer_names"), coordinates.get("layer")
    if not isinstance(names, list) or own is None or own.kind != "layer" or own.entries.labels:
        return {}
    size = next(result[name].shape[axes.index("layer")] for name, axes in result.axes.items() if "layer" in axes)
    named = {str(int(n)): f"{int(n)} · {names[int(n)]}" for n in own.entries.numbers or range(size)}
    entries = own.entries.model_copy(update={"labels": list(named.values())})
    missing = own.missing | {named[layer]: why for layer, why in own.missing.items() if layer in named}
    return {"layer": own.model_copy(update={"entries": entries, "missing": missing})}


def _plain_quantities(result: ProbeResult, names: Sequence[str], alone: bool) -> list[Quantity]:
    """With nothing else described, tensors of real numbers are findings. `x_low` and `x_high` are x's interval."""

    def cells(name: str) -> bool:
        return any(axis != "example" for axis in result.axes.get(name, ()))

    def interval(name: str) -> Interval | None:
        ends = Interval(low=f"{name}_low", high=f"{name}_high")
        whole = all(end in names and result.axes.get(end) == result.axes.get(name) for end in (ends.low, ends.high))
        return ends if whole and "example" not in result.axes.get(name, ()) else None

    intervals = {name: ends for name in names if (ends := interval(name))}
    own = [name for name in names if not any(name in (ends.low, ends.high) for ends in intervals.values())]
    grids = [name for name in own if cells(name)]
    findings = [name for name in grids if result[name].is_floating_point()] or grids or own
    return [
        Quantity(
            name=name,
            title=name,
            role="finding" if alone and name in findings else "detail" if cells(name) else "total",
            interval=intervals.get(name),
        )
        for name in sorted(own, key=lambda name: name not in findings)
    ]
