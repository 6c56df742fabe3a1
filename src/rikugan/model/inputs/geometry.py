"""Which pixels lie behind each image token, found by measurement.

The processor is given a ruler: an image of the same size whose red is x and whose green is y. Each crop that comes out
then says where it was taken from, whatever resizing, cropping, padding and tiling were done. Within a crop, tokens are
a grid in reading order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.inputs.images import preview
from rikugan.model.inputs.media import Box, TokenLayout

Crop = tuple[Box, float]
"""Its place in the image, as shares of the sides; and its own height over its width."""

_WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
_SNAP = 0.006  # the ruler has 256 steps


def merged_crops(inputs: Mapping[str, Any], image: int) -> list[Crop]:
    """For processors that stretch the whole image over a grid of patches, and say which."""
    _, rows, columns = inputs["image_grid_thw"][image].tolist()
    return [(_WHOLE, rows / columns)]


def positioned_crops(places: Any) -> list[Crop]:
    """The same, where each patch comes with its column and row, [patch, 2]."""
    columns, rows = (places.amax(0) + 1).tolist()
    return [(_WHOLE, rows / columns)]


def measured_crops(size: tuple[int, int], process: Callable[[Image.Image], Any]) -> list[Crop]:
    """`process` returns pixel values [..., 3, height, width], neither rescaled nor normalised."""
    ruler = np.full((size[1], size[0], 3), 255, np.uint8)  # full blue tells the image from any padding
    ruler[..., 0] = ((np.arange(size[0]) + 0.5) / size[0] * 255).round()[None, :]
    ruler[..., 1] = ((np.arange(size[1]) + 0.5) / size[1] * 255).round()[:, None]
    pixels = np.asarray(process(Image.fromarray(ruler)), dtype=np.float32)
    crops: list[Crop] = []
    for red, green, blue in pixels.reshape(-1, *pixels.shape[-3:]):
        inside = np.abs(blue - 255) < 1.5
        (left, right), (top, bottom) = _ends(red, inside), _ends(green.T, inside.T)
        crops.append(((left, top, right, bottom), red.shape[0] / red.shape[1]))
    return crops


def mark(image: int | None, tile: int | None) -> str:
    """How a token's label starts, before its row and column. None where there is only one image, or one crop."""
    return f"▦{'' if image is None else f'{image}/'}{'' if tile is None else f'{tile}:'}"


def lay_out(
    image: Image.Image, visual: tuple[int, ...], crops: list[Crop], number: int | None = None, first_tile: int = 0
) -> TokenLayout:
    """`number` is the image's among several, whose crops are counted on from `first_tile`."""
    per_crop, aspect = len(visual) // len(crops), crops[0][1]
    rows = max(1, round(math.sqrt(per_crop * aspect)))
    columns = per_crop // rows
    leading = per_crop - rows * columns  # some towers pass their class token on
    if per_crop * len(crops) != len(visual) or leading > 1:
        raise UnsupportedModelError(f"{len(visual)} image tokens don't form a grid over {len(crops)} crops.")
    boxes, labels, tiles = [], [], []
    for tile, ((left, top, right, bottom), _) in enumerate(crops):
        xs, ys = np.linspace(left, right, columns + 1) * image.width, np.linspace(top, bottom, rows + 1) * image.height
        name = mark(number, tile if len(crops) > 1 else None)
        cells = [(row, column) for row in range(rows) for column in range(columns)]
        corners = [(xs[0], ys[0], xs[-1], ys[-1])] * leading + [(xs[c], ys[r], xs[c + 1], ys[r + 1]) for r, c in cells]
        boxes += [(float(a), float(b), float(c), float(d)) for a, b, c, d in corners]
        labels += [f"{name}all"] * leading + [f"{name}{row},{column}" for row, column in cells]
        tiles += [first_tile + tile] * per_crop
    return TokenLayout(visual, tuple(labels), tuple(boxes), tuple(tiles), image.size, preview(image))


def _ends(channel: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """Where the first and last columns' outer edges fall, by a line through the ruler's readings."""
    columns = np.flatnonzero(inside.any(0))
    readings = (channel * inside).sum(0)[columns] / inside.sum(0)[columns] / 255
    if len(columns) < 2 or np.ptp(readings) == 0:  # an image one pixel across
        return 0.0, 1.0
    slope, start = np.polyfit((columns + 0.5) / channel.shape[1], readings, 1)
    first, last = (round(end) if abs(end - round(end)) < _SNAP else end for end in (start, start + slope))
    return float(first), float(last)
