"""A result's cells as rows of a table, and as CSV in which text stays text in a spreadsheet."""

from __future__ import annotations

import codecs
import csv
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.files import FileKind, PathLike, replacing
from rikugan.core.memory import rows_at_once, slices
from rikugan.core.results.defaults import KINDS, NUMBERED
from rikugan.core.results.graphs import subgraph
from rikugan.core.results.slicing import example_shown, sliced
from rikugan.core.results.view import ResultView
from rikugan.core.text import printable

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

_FORMULA_MARKS = tuple("=+-@")
_CELLS_OF_AN_OBJECT = 16
"""A number in a Python list takes about as much memory as so many cells of a tensor."""
_OTHER_AXES = ("rank", "site", "variant")


def table_of(result: ProbeResult, view: ResultView) -> tuple[ProbeResult, str]:
    """The result as the view cuts it, and the tensor whose cells are the rows."""
    description, example = result.description, view.example
    if view.name is not None and view.quantity is not None:
        raise ArgumentError("Give a tensor's name or quantity=, not both.")
    if view.size is not None:
        edges = subgraph(result, view.size)
        return edges, view.name or edges.description.quantity(view.quantity).tensor
    if view.name is not None:
        return sliced(result, example), view.name
    quantity = description.quantity(view.quantity or description.headline)
    if view.quantity is not None:
        example = example_shown(result, quantity, example)
        example = "mean" if example is None and quantity.mean is None else example
    chosen = sliced(result, example)
    own = quantity.name if quantity.divisor else quantity.tensor
    names = (name for name in (quantity.mean, own, quantity.tensor) if name in chosen.tensors)
    return chosen, next(names, None) or chosen.description.quantity().tensor


def rows(result: ProbeResult, name: str, cells: Tensor | None = None) -> Iterator[list[str | float]]:
    """A header, then a row for each cell of the tensor `name`, with every tensor that has the same axes.

    `cells` are flat indices, by default all. A tensor named after one of its axes, such as "head", gets the column
    "head_value", unless it repeats that axis.
    """
    shape, axes = result[name].shape, result.axes[name]
    columns = {
        f"{other}_value" if other in axes else other: tensor
        for other, tensor in result.tensors.items()
        if result.axes[other] == axes and tensor.shape == shape and not _repeats_axis(result, other)
    }
    yield [*axes, *columns]
    step = rows_at_once(_CELLS_OF_AN_OBJECT * (len(axes) + len(columns)))
    every = (torch.arange(rows.start, rows.stop) for rows in slices(range(result[name].numel()), step))
    for piece in every if cells is None else [cells]:
        indices = [piece // math.prod(shape[place + 1 :]) % max(size, 1) for place, size in enumerate(shape)]
        along = zip(axes, shape, indices, strict=True)
        entries = [entries_along(result, axis, size, at.tolist()) for axis, size, at in along]
        values = [torch.take(tensor, piece.to(tensor.device)).tolist() for tensor in columns.values()]
        yield from map(list, zip(*entries, *values, strict=True))


def _repeats_axis(result: ProbeResult, name: str) -> bool:
    tensor = result[name]
    if result.axes[name] != (name,) or tensor.is_floating_point():
        return False
    return tensor.tolist() == entries_along(result, name, len(tensor))


def entries_along(result: ProbeResult, axis: str, size: int, indices: Sequence[int] | None = None) -> list[str | float]:
    """By default all of them."""
    labels, indices = result.labels.get(axis), range(size) if indices is None else indices
    if not labels or len(labels) != size:
        return list(indices)
    coordinate, chosen = result.description.coordinates.get(axis), [labels[at] for at in indices]
    if coordinate is None or coordinate.kind not in NUMBERED:
        return list(chosen)
    if coordinate.kind == "number":
        return [int(label) if str(label).isdecimal() else float(label) for label in chosen]
    return [int(label) if str(label).isdecimal() else label for label in chosen]


def _is_table(file: Path, result: ProbeResult) -> bool:
    """Ours begin with a byte order mark, their first column is an axis, and their last holds numbers."""
    with file.open("rb") as opened:
        start = opened.read(65_536)
    if not start.startswith(codecs.BOM_UTF8):
        return False
    own = {*KINDS, *_OTHER_AXES, *result.tensors, *(axis for axes in result.axes.values() for axis in axes)}
    try:
        lines = csv.reader(start.decode("utf-8-sig", "replace").splitlines(keepends=True))
        header, last = next(lines), next(lines, [""])[-1]
        if last not in ("", "True", "False"):
            float(last)
        return header[0] in own
    except (csv.Error, ValueError, IndexError, StopIteration):
        return False


def write_csv(result: ProbeResult, name: str, path: PathLike) -> None:
    def cell(value: str | float) -> str:
        if isinstance(value, str):
            return "'" * value.lstrip().startswith(_FORMULA_MARKS) + printable(value)
        return str(value) if isinstance(value, int) else "" if math.isnan(value) else f"{value:.7g}"

    kind = FileKind("table", lambda file: _is_table(file, result))
    with replacing(path, kind) as temporary, temporary.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows(result, name))
