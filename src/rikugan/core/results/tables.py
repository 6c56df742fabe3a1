"""A result's cells as rows of a table, and as CSV in which text stays text in a spreadsheet."""

from __future__ import annotations

import codecs
import csv
import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from rikugan.core.errors import ArgumentError
from rikugan.core.files import FileKind, PathLike, replacing
from rikugan.core.results.defaults import KINDS, NUMBERED
from rikugan.core.results.graphs import subgraph
from rikugan.core.results.slicing import example_shown, sliced
from rikugan.core.results.view import ResultView
from rikugan.core.text import printable

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

_FORMULA_MARKS = tuple("=+-@")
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


def rows(result: ProbeResult, name: str) -> Iterator[list[str | float]]:
    """A header, then a row for each cell of the tensor `name`, with every tensor that has the same axes.

    A tensor named after one of its axes, such as "head", gets the column "head_value", unless it repeats that axis.
    """
    shape, axes = result[name].shape, result.axes[name]
    entries = [entries_along(result, axis, size) for axis, size in zip(axes, shape, strict=True)]
    columns = {}
    for other in (other for other in result.tensors if result.axes[other] == axes):
        values = result[other].flatten().tolist()
        if other not in axes:
            columns[other] = values
        elif result[other].is_floating_point() or [values] != entries:
            columns[f"{other}_value"] = values
    yield [*axes, *columns]
    for cell, *values in zip(product(*entries), *columns.values(), strict=True):
        yield [*cell, *values]


def entries_along(result: ProbeResult, axis: str, size: int) -> list[str | float]:
    labels = result.labels.get(axis)
    if not labels or len(labels) != size:
        return list(range(size))
    coordinate = result.description.coordinates.get(axis)
    if coordinate is None or coordinate.kind not in NUMBERED:
        return list(labels)
    if coordinate.kind == "number":
        return [int(label) if str(label).isdecimal() else float(label) for label in labels]
    return [int(label) if str(label).isdecimal() else label for label in labels]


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
