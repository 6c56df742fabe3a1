"""A result without its example axis: one example's own values and labels, or the means of all."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import torch

from rikugan.core.errors import index_in

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

ExampleChoice = int | Literal["mean"] | None
_NORMALIZED = {"effect": "normalized", "exact_effect": "exact_normalized"}


def sliced(result: ProbeResult, example: ExampleChoice) -> ProbeResult:
    """None leaves the result as it is."""
    if example is None:
        return result
    each = {name: axes[1:] for name, axes in result.axes.items() if axes[:1] == ("example",)}
    if not each:
        if example != "mean":
            index_in(example, 1, "example", negative=True)
        return result
    return _means(result, each) if example == "mean" else _one(result, each, example)


def _means(result: ProbeResult, each: dict[str, tuple[str, ...]]) -> ProbeResult:
    """Over the examples that have a value. Ids and ranks have no mean, and are left out."""
    means = {name: result[name].nanmean(0) for name in each if result[name].is_floating_point()}
    tensors = means | {name: tensor for name, tensor in result.tensors.items() if name not in each}
    return replace(result, tensors=tensors, axes={name: each.get(name, result.axes[name]) for name in tensors})


def _one(result: ProbeResult, each: dict[str, tuple[str, ...]], example: int) -> ProbeResult:
    """A tensor that has an example's axes, but not the example axis, sums up all the examples, and is left out."""
    number = index_in(example, len(result[next(iter(each))]), "example", negative=True)
    axes = each | {name: own for name, own in result.axes.items() if name not in each and own not in each.values()}
    tensors = {name: result[name][number] if name in each else result[name] for name in axes}
    if "source_score" in tensors:
        gap = tensors["source_score"] - tensors["baseline"]
        gap = gap.where(gap != 0, torch.nan) * (1 if result.metadata["direction"] == "denoise" else -1)
        for effect, normalized in _NORMALIZED.items():
            if effect in tensors:
                tensors[normalized], axes[normalized] = tensors[effect] / gap, axes[effect]
    for prefix in [prefix for prefix in ("", "exact_") if f"{prefix}rounding" in tensors]:
        marks = f"{prefix}within_rounding"
        tensors[marks], axes[marks] = tensors[f"{prefix}effect"].abs() <= tensors[f"{prefix}rounding"], axes["effect"]
    own = {axis: labels[number] for axis, labels in result.metadata.get("example_labels", {}).items()}
    return replace(result, tensors=tensors, axes=axes, labels=result.labels | own)
