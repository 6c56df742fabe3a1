"""A result without its example axis: one example's own values and labels, or the means of all."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.results.description import Quantity

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

ExampleChoice = int | Literal["mean"] | None
EXAMPLE = "example"


def examples_in(result: ProbeResult) -> int:
    return next((result[name].shape[axes.index(EXAMPLE)] for name, axes in result.axes.items() if EXAMPLE in axes), 1)


def example_shown(result: ProbeResult, quantity: Quantity, asked: ExampleChoice) -> int | None:
    """None is the mean, or all that there is. Where examples have no mean, the first is shown by default."""
    number = None if asked is None or asked == "mean" else index_in(asked, examples_in(result), EXAMPLE, negative=True)
    axes = result.axes.get(quantity.tensor, ())
    if EXAMPLE not in axes:
        return None
    if number is not None or quantity.mean or all(result.description.coordinates[axis].comparable for axis in axes):
        return number
    if asked == "mean":
        raise ArgumentError("Each prompt has its own tokens, so this has no mean. Choose an example.")
    return 0


def of_example(result: ProbeResult, name: str, example: int | None) -> Tensor:
    """One example's part of a tensor, or the mean over those that have a value."""
    tensor, axes = result[name], result.axes[name]
    if EXAMPLE not in axes:
        return tensor
    if example is not None:
        return tensor.select(axes.index(EXAMPLE), example)
    return (tensor if tensor.is_floating_point() else tensor.float()).nanmean(axes.index(EXAMPLE))


def divisor_of(result: ProbeResult, quantity: Quantity, example: int | None) -> Tensor | int:
    if quantity.divisor is None:
        return 1
    gap = of_example(result, quantity.divisor.plus, example) - of_example(result, quantity.divisor.minus, example)
    return gap.where(gap != 0, torch.nan)


def within_rounding(result: ProbeResult, quantity: Quantity, example: int) -> Tensor | None:
    if quantity.rounding is None:
        return None
    return of_example(result, quantity.tensor, example).abs() <= of_example(result, quantity.rounding.limit, example)


def sliced(result: ProbeResult, example: ExampleChoice) -> ProbeResult:
    """None leaves the result as it is."""
    if example is None:
        return result
    number = None if example == "mean" else index_in(example, examples_in(result), EXAMPLE, negative=True)
    each = {name: tuple(x for x in axes if x != EXAMPLE) for name, axes in result.axes.items() if EXAMPLE in axes}
    if not each:
        return result
    return _means(result, each) if number is None else _one(result, each, number)


def _means(result: ProbeResult, each: dict[str, tuple[str, ...]]) -> ProbeResult:
    """Ids and ranks have no mean, and are left out."""
    counted = {one.tensor for one in result.description.quantities if one.role == "finding" and one.scale != "rank"}
    averaged = [name for name in each if result[name].is_floating_point() or name in counted]
    tensors = {name: of_example(result, name, None) for name in averaged}
    tensors |= {name: tensor for name, tensor in result.tensors.items() if name not in each}
    return replace(result, tensors=tensors, axes={name: each.get(name, result.axes[name]) for name in tensors})


def _one(result: ProbeResult, each: dict[str, tuple[str, ...]], number: int) -> ProbeResult:
    """A tensor that has an example's axes, but not the example axis, sums up all the examples, and is left out."""
    description = result.description
    axes = each | {name: own for name, own in result.axes.items() if name not in each and own not in each.values()}
    tensors = {name: of_example(result, name, number) for name in axes}
    for quantity in (one for one in description.quantities if one.tensor in each):
        own = each[quantity.tensor]
        if quantity.divisor is not None:
            tensors[quantity.name] = tensors[quantity.tensor] / divisor_of(result, quantity, number)
            axes[quantity.name] = own
        if quantity.rounding and (marks := within_rounding(result, quantity, number)) is not None:
            tensors[quantity.rounding.within], axes[quantity.rounding.within] = marks, own

    labels, coordinates = dict(result.labels), dict(description.coordinates)
    sizes = {axis: n for name in axes for axis, n in zip(axes[name], tensors[name].shape, strict=True)}
    for axis, coordinate in description.coordinates.items():
        if coordinate.by_example and axis in sizes:
            entries = coordinate.entries_of(number)
            coordinates[axis] = coordinate.model_copy(update={"entries": entries, "by_example": []})
            if names := entries.labels or entries.tokens:
                labels[axis] = [*names, *[""] * (sizes[axis] - len(names))]
    described = description.model_copy(update={"coordinates": coordinates})
    return replace(result, tensors=tensors, axes=axes, labels=labels, description=described)
