"""A result's cells as rows of a table, and as CSV in which text stays text in a spreadsheet."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from rikugan.core.files import PathLike, replacing
from rikugan.core.text import printable

if TYPE_CHECKING:
    from rikugan.core.result import ProbeResult

_FORMULA_MARKS = tuple("=+-@")


def rows(result: ProbeResult, name: str) -> Iterator[list[str | float]]:
    """A header, then a row for each cell of the tensor `name`, with every tensor that has the same axes."""
    shape, axes = result[name].shape, result.axes[name]
    alike = {
        other: tensor.flatten().tolist()
        for other, tensor in result.tensors.items()
        if result.axes[other] == axes and other not in axes
    }
    labels = [result.labels.get(axis) or range(size) for axis, size in zip(axes, shape, strict=True)]
    yield [*axes, *alike]
    for cell, *values in zip(product(*labels), *alike.values(), strict=True):
        yield [*cell, *values]


def write_csv(result: ProbeResult, name: str, path: PathLike) -> None:
    def cell(value: str | float) -> str:
        if isinstance(value, str):
            return "'" * value.lstrip().startswith(_FORMULA_MARKS) + printable(value)
        return str(value) if isinstance(value, int) else "" if math.isnan(value) else f"{value:.7g}"

    with replacing(path) as temporary, temporary.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in rows(result, name))
