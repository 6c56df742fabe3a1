"""A result's cells as rows of a table, and as CSV in which text stays text in a spreadsheet."""

from __future__ import annotations

import codecs
import csv
import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from rikugan.core.files import FileKind, PathLike, replacing
from rikugan.core.text import printable

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

_FORMULA_MARKS = tuple("=+-@")
_NUMBERED_AXES = ("layer", "head", "neuron", "expert", "feature", "size", "strength")
"""The labels of other axes are text, even a token such as "9"."""
_OTHER_AXES = ("pos", "key", "query", "token", "example", "edge", "rank", "site", "span", "variant")


def rows(result: ProbeResult, name: str) -> Iterator[list[str | float]]:
    """A header, then a row for each cell of the tensor `name`, with every tensor that has the same axes.

    A tensor named after one of its axes, such as "head", gets the column "head_value", unless it repeats that axis.
    """
    shape, axes = result[name].shape, result.axes[name]
    entries = [_entries(result, axis, size) for axis, size in zip(axes, shape, strict=True)]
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


def _entries(result: ProbeResult, axis: str, size: int) -> list[str | float]:
    labels = result.labels.get(axis)
    if not labels:
        return list(range(size))
    if axis not in _NUMBERED_AXES:
        return list(labels)
    if axis == "strength":
        return [float(label) for label in labels]
    return [int(label) if label.isdecimal() else label for label in labels]


def _is_table(file: Path, result: ProbeResult) -> bool:
    """Ours begin with a byte order mark, their first column is an axis, and their last holds numbers."""
    with file.open("rb") as opened:
        start = opened.read(65_536)
    if not start.startswith(codecs.BOM_UTF8):
        return False
    own = {*_NUMBERED_AXES, *_OTHER_AXES, *result.tensors, *(axis for axes in result.axes.values() for axis in axes)}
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
