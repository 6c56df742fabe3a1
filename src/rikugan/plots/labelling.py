"""What every figure of a sheet shares: its legend, its ticks, its range and the notes under it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from rikugan.core.results.ranking import finite_range
from rikugan.core.results.sheets import Sheet, SheetAxis
from rikugan.core.text import printable

POSITIVE, NEGATIVE, MUTED = "#b2182b", "#2166ac", "#c8c8c8"
_MOST_TICKS = 40
_LONGEST_LABEL = 40
_LETTERS_ACROSS = 48


def legend_of(sheet: Sheet) -> str:
    return printable("\n".join(filter(None, [sheet.title, sheet.quantity.units])))


def axis_title(axes: Sequence[SheetAxis]) -> str:
    return " × ".join(", ".join(filter(None, [axis.coordinate.title, axis.coordinate.note])) for axis in axes)


def name_ticks(ticks: Any, axes: Sequence[SheetAxis], *, turn: bool = False, every: bool = False) -> None:
    """Every entry's label; or of many, unless `every`, some at round steps. Long labels are turned upright if `turn`.

    Several axes lie side by side, the last changing fastest.
    """
    each = [axis.labels for axis in axes]
    sizes = list(map(len, each))
    places = list(range(count := math.prod(sizes)))
    if (count > _MOST_TICKS and not every) or (turn and count > 16 and all(map(str.isdecimal, each[-1]))):
        rounded = MaxNLocator(10, integer=True).tick_values(0, count - 1)
        places = [int(place) for place in rounded if 0 <= place < count]
    cells = (zip(each, np.unravel_index(place, sizes), strict=True) for place in places)
    labels = [" × ".join(own[at] for own, at in cell)[:_LONGEST_LABEL] for cell in cells]
    upright = turn and len(labels) > 1 and len(labels) * max(map(len, labels)) > _LETTERS_ACROSS
    ticks.set_ticks(places, labels, parse_math=False, rotation=90 * upright)


def extremes(sheet: Sheet) -> tuple[float, float]:
    """Of the finite values, without attention sinks unless there is nothing else."""
    ordinary = finite_range(sheet.values.masked_fill(sheet.sinks, math.nan))
    return ordinary or finite_range(sheet.values) or (0.0, 0.0)


def notes_on(sheet: Sheet, rounding_mark: str) -> list[str]:
    notes = []
    if "reach" in sheet.marks and (reach := sheet.marks["reach"][sheet.marks["reach"].isfinite()]).numel():
        ends = dict.fromkeys(f"{float(end):.2f}" for end in (reach.min(), reach.max()))
        notes.append(f"uneven prompts: patching every match reaches {' to '.join(ends)} of the gap")
    if sheet.quantity.rounding and "rounded" in sheet.marks and sheet.marks["rounded"].any():
        notes.append(f"{rounding_mark}: within the rounding of {sheet.quantity.rounding.precision}")
    return notes
