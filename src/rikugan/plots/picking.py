"""One example's or one layer's part of a result, and what to call it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.results.result import ProbeResult


def facts_of(result: ProbeResult, example: int) -> Mapping[str, Any]:
    """The metadata, with that of one example of a list on top."""
    each = result.metadata.get("examples")
    own = each[index_in(example, len(each), "example", negative=True)] if isinstance(each, list) else {}
    return {**result.metadata, **own}


def of_example(result: ProbeResult, name: str, example: int) -> Tensor:
    tensor = result[name] if result.axes[name][:1] == ("example",) else result[name][None]
    return tensor[index_in(example, len(tensor), "example", negative=True)]


def map_of(result: ProbeResult, example: int, layer: int | None) -> Tensor:
    """[key]: one example's whole map, or one layer's."""
    if layer is None:
        return of_example(result, "map", example)
    if str(layer) not in (layers := result.labels["layer"]):
        raise ArgumentError(f"This map has no layer {layer}. It has {', '.join(layers)}.")
    return of_example(result, "by_layer", example)[layers.index(str(layer))]


def title_of(result: ProbeResult, example: int, layer: int | None = None) -> str:
    facts = facts_of(result, example)
    target = f" for {facts['target']}" if facts.get("target") else ""
    return f"{facts.get('title', facts.get('method', ''))}{target}{'' if layer is None else f', layer {layer}'}"
