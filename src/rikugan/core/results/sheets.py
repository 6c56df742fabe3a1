"""One quantity of a result, for one example or their mean, as cells along labelled axes. Figures are drawn from these.

The page has the same in `web/src/probe/results/sheet.ts`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in, whole_number
from rikugan.core.results.description import Coordinate, CoordinateKind, Entries, Quantity
from rikugan.core.results.slicing import EXAMPLE, divisor_of, example_shown, of_example, within_rounding
from rikugan.core.results.view import ResultView
from rikugan.core.text import printable, visible

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult


@dataclass(frozen=True)
class SheetAxis:
    name: str
    coordinate: Coordinate
    entries: Entries
    indices: list[int]
    """The entries that are kept."""
    names: Sequence[str] | None

    @property
    def numbers(self) -> list[float]:
        return [self.entries.numbers[at] if self.entries.numbers else at for at in self.indices]

    @property
    def labels(self) -> list[str]:
        if tokens := self.entries.tokens:
            return [f"{n:g} {visible(tokens[at])}" for n, at in zip(self.numbers, self.indices, strict=True)]
        if self.names is None:
            return [f"{number:g}" for number in self.numbers]
        show = visible if self.coordinate.kind == "token" else _one_line
        return [show(str(self.names[at])) for at in self.indices]


@dataclass(frozen=True, eq=False)
class Sheet:
    quantity: Quantity
    example: int | None
    """None for the mean, and where there are no examples."""
    averaged: bool
    axes: tuple[SheetAxis, ...]
    values: Tensor
    marks: dict[str, Tensor]
    """Of the same shape, where there are such: "low", "high", "significant", "rounded", "reach" and "confirmed"."""
    where: tuple[str, ...] = ()
    """The entries that were picked from axes which are gone, in words."""

    @property
    def title(self) -> str:
        titles = self.quantity.example_titles
        return titles[self.example or 0] if titles else self.quantity.title

    @property
    def sinks(self) -> Tensor:
        found = torch.zeros(self.values.shape, dtype=torch.bool)
        for place, axis in enumerate(self.axes):
            sinks = set(axis.entries.sinks)
            own = [index for index, at in enumerate(axis.indices) if at in sinks]
            found.index_fill_(place, torch.tensor(own, dtype=torch.long), True)
        return found

    def place_of(self, kind: CoordinateKind) -> int | None:
        """Of the first axis of this kind."""
        return next((place for place, axis in enumerate(self.axes) if axis.coordinate.kind == kind), None)

    def narrowed(self, place: int, kept: Sequence[int]) -> Sheet:
        index, axis = torch.tensor(list(kept), dtype=torch.long), self.axes[place]
        axes = (*self.axes[:place], replace(axis, indices=[axis.indices[at] for at in kept]), *self.axes[place + 1 :])
        marks = {name: mark.index_select(place, index) for name, mark in self.marks.items()}
        return replace(self, axes=axes, values=self.values.index_select(place, index), marks=marks)

    def picked(self, place: int, index: int) -> Sheet:
        axis, marks = self.axes[place], {name: mark.select(place, index) for name, mark in self.marks.items()}
        axes, where = self.axes[:place] + self.axes[place + 1 :], f"{axis.coordinate.title} {axis.labels[index]}"
        return replace(
            self, axes=axes, values=self.values.select(place, index), marks=marks, where=(*self.where, where)
        )


def sheet_of(result: ProbeResult, quantity: Quantity, view: ResultView) -> Sheet:
    if view.layer is not None and quantity.by_layer:
        quantity = quantity.model_copy(update={"tensor": quantity.by_layer, "mean": None, "interval": None})
    sheet = _whole(result, quantity, example_shown(result, quantity, view.example))
    for name, index in quantity.at.items():
        sheet = replace(sheet.picked([axis.name for axis in sheet.axes].index(name), index), where=())
    if view.layer is not None:
        sheet = _at_number(sheet, "layer", whole_number(view.layer, "layer"))
    if view.position is not None:
        sheet = _at_number(sheet, "position", whole_number(view.position, "position"))
    if quantity.over and sheet.axes and (image := sheet.axes[-1].entries.image) and not sheet.axes[-1].entries.boxes:
        on_image, wanted = set(image.positions), quantity.over == "image"
        kept = [index for index, number in enumerate(sheet.axes[-1].numbers) if (number in on_image) == wanted]
        sheet = sheet.narrowed(len(sheet.axes) - 1, kept)
    return sheet


def tensor_sheet(result: ProbeResult, name: str) -> Sheet:
    """A tensor as it stands, with every axis, under the title and scale of the quantity that it holds."""
    held = (each for each in result.description.quantities if name == (each.mean if each.divisor else each.tensor))
    owner = next((each for each in held if not each.at), Quantity(name=name, title=name))
    quantity = Quantity(name=name, title=owner.title, units=owner.units, scale=owner.scale)
    values = result[name].detach().cpu().float()
    return Sheet(quantity, None, False, _axes(result, result.axes[name], values, None), values, {})


def _whole(result: ProbeResult, quantity: Quantity, example: int | None) -> Sheet:
    held = quantity.mean if example is None and quantity.mean else quantity.tensor
    values = of_example(result, held, example).detach().cpu().float()
    if held != quantity.mean:
        values = values / divisor_of(result, quantity, example)
    if quantity.scale == "rank":
        values = values.where(values >= 1, torch.nan)
    axes = _axes(result, [axis for axis in result.axes[held] if axis != EXAMPLE], values, example)
    averaged = example is None and (quantity.mean is not None or EXAMPLE in result.axes[held])
    sheet = Sheet(quantity, example, averaged, axes, values, _marks(result, quantity, example))
    for place, axis in enumerate(axes):
        if axis.entries.size is not None:
            sheet = sheet.narrowed(place, range(axis.entries.size))
    return sheet


def _marks(result: ProbeResult, quantity: Quantity, example: int | None) -> dict[str, Tensor]:
    interval, rounding = quantity.interval, quantity.rounding
    names = {"confirmed": quantity.confirmed}
    if example is None:
        names |= {"significant": quantity.significant, "reach": quantity.reach}
        names |= {"low": interval.low, "high": interval.high} if interval else {}
        names |= {"rounded": rounding.within} if rounding else {}
    marks = {mark: result[name].cpu() for mark, name in names.items() if name in result.tensors and name}
    if example is not None and (rounded := within_rounding(result, quantity, example)) is not None:
        marks["rounded"] = rounded
    return marks


def _axes(result: ProbeResult, names: Sequence[str], values: Tensor, example: int | None) -> tuple[SheetAxis, ...]:
    axes = []
    for name, size in zip(names, values.shape, strict=True):
        coordinate = result.description.coordinates[name]
        entries = coordinate.entries_of(example)
        labels = None if entries.boxes else entries.labels or result.labels.get(name)
        if labels is not None and len(labels) != size:  # two tensors have axes of one name and different lengths
            labels, entries = None, Entries()
        axes.append(SheetAxis(name, coordinate, entries, list(range(size)), labels))
    return tuple(axes)


def _at_number(sheet: Sheet, kind: CoordinateKind, number: int) -> Sheet:
    """A negative position counts from the last that was read."""
    if (place := sheet.place_of(kind)) is None:
        raise ArgumentError(f"The figure of {sheet.quantity.name!r} has no option {kind}=.")
    numbers = sheet.axes[place].numbers
    if number < 0 and kind == "position":
        return sheet.picked(place, index_in(number, len(numbers), kind, negative=True))
    if number not in numbers:
        listed = ", ".join(f"{each:g}" for each in numbers)
        known = listed if len(numbers) <= 32 else f"{numbers[0]:g} to {numbers[-1]:g}"
        raise ArgumentError(f"This result has no {kind} {number}. It has {known}.")
    return sheet.picked(place, numbers.index(number))


def _one_line(label: str) -> str:
    return printable(label).replace("\n", "↵").replace("\t", "⇥")
