"""A tower's positions, in the order that its blocks hold them, and the pixels behind each.

They run through every crop of every image. A crop's place in its image is that of the prompt's own tokens for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.inputs.geometry import mark
from rikugan.model.inputs.media import Box, Media, TokenLayout

Arrangement = Literal["crops", "sized", "merged", "listed"]
_CLASS, _PADDING = "[CLS]", "[PAD]"


@dataclass(frozen=True)
class PatchGrid:
    """How a tower cuts up what the processor gives."""

    arrangement: Arrangement
    """"crops" are of one size. "sized" ones each have their `image_sizes`. "merged" ones have an `image_grid_thw`, and
    keep the patches of one token together. "listed" ones give each patch's place in `image_position_ids`."""
    height: int
    width: int
    """Of a patch, in the processor's pixels."""
    leading: int = 0
    trailing: int = 0
    """Class tokens, before and after each crop's patches."""
    merge: int = 1
    window: int = 0
    """If the tower sorts its tokens into windows, how many lie along a side of one."""


class Patches(NamedTuple):
    labels: tuple[str, ...]
    """For every position, class tokens and padding too."""
    layout: TokenLayout


class _Grid(NamedTuple):
    rows: int
    columns: int
    cells: list[tuple[int, int] | str]
    """For each position its row and column, or what stands there in place of a patch."""


@lru_cache(maxsize=2)
def patches_of(patching: PatchGrid, media: Media) -> Patches:
    grids, whole = iter(_grids(patching, media.inputs)), media.layout
    if not whole.boxes:  # a processor's output, which doesn't say where its crops came from
        labels = [cell if isinstance(cell, str) else "" for grid in grids for cell in grid.cells]
        visual = tuple(position for position, label in enumerate(labels) if not label)
        named = tuple(label or f"▦{position}" for position, label in enumerate(labels))
        return Patches(named, TokenLayout(visual, tuple(named[position] for position in visual)))
    labels, images = [], []
    for number, image in enumerate(whole.images):
        crops, found = _crops(image), list[tuple[int, str, Box, int]]()
        for index, (tile, crop) in enumerate(crops.items()):
            if (grid := next(grids, None)) is None:
                raise UnsupportedModelError("The vision tower is given fewer crops than the prompt has tokens for.")
            name = mark(number if whole.several else None, index if len(crops) > 1 else None)
            for cell in grid.cells:
                labels.append(cell if isinstance(cell, str) else f"{name}{cell[0]},{cell[1]}")
                if not isinstance(cell, str):
                    found.append((len(labels) - 1, labels[-1], _box(crop, grid, *cell), tile))
        visual, own, boxes, tiles = zip(*found, strict=True)
        images.append(replace(image, visual=visual, labels=own, boxes=boxes, tiles=tiles))
    return Patches(tuple(labels), TokenLayout.joined(images))


def _crops(image: TokenLayout) -> dict[int, Box]:
    found: dict[int, Box] = {}
    for tile, box in zip(image.tiles, image.boxes, strict=True):
        left, top, right, bottom = found.get(tile, box)
        found[tile] = (min(left, box[0]), min(top, box[1]), max(right, box[2]), max(bottom, box[3]))
    return found


def _box(crop: Box, grid: _Grid, row: int, column: int) -> Box:
    left, top, right, bottom = crop
    width, height = (right - left) / grid.columns, (bottom - top) / grid.rows
    return left + column * width, top + row * height, left + (column + 1) * width, top + (row + 1) * height


def _grids(patching: PatchGrid, inputs: Mapping[str, Tensor]) -> Iterator[_Grid]:
    if patching.arrangement == "merged":
        for _, rows, columns in inputs["image_grid_thw"].tolist():
            yield _Grid(rows, columns, list(_in_tokens(patching, rows, columns)))
    elif patching.arrangement == "listed":
        for places in inputs["image_position_ids"].tolist():
            columns, rows = (max(side) + 1 for side in zip(*places, strict=True))
            yield _Grid(rows, columns, [_PADDING if x < 0 else (y, x) for x, y in places])
    else:
        pixels = inputs["pixel_values"]
        same = [pixels.shape[-2:]] * pixels.shape[:-3].numel()
        sized = patching.arrangement == "sized" and "image_sizes" in inputs
        for height, width in inputs["image_sizes"].tolist() if sized else same:
            rows, columns = height // patching.height, width // patching.width
            cells = product(range(rows), range(columns))
            yield _Grid(rows, columns, [*[_CLASS] * patching.leading, *cells, *[_CLASS] * patching.trailing])


def _in_tokens(patching: PatchGrid, rows: int, columns: int) -> Iterator[tuple[int, int]]:
    merge, side = patching.merge, patching.window or max(rows, columns)
    tokens = product(range(rows // merge), range(columns // merge))
    for row, column in sorted(tokens, key=lambda token: (token[0] // side, token[1] // side)):
        yield from product(range(row * merge, (row + 1) * merge), range(column * merge, (column + 1) * merge))
