"""Values painted on the pixels that they belong to.

Boxes are in pixels of the original image. Boxes that cover the same pixels, such as a tiled model's tiles and its view
of the whole image, go in separate panels on one colour scale, so that no colour is a blend of two values.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.result import ProbeResult

_OPACITY = 0.68
_PANEL_INCHES = 4.6


def plot_overlay(result: ProbeResult, name: str = "map", example: int = 0, layer: int | None = None) -> Figure:
    """A tensor over positions, or over the regions whose boxes are in `metadata["image"]["regions"]`."""
    facts = facts_of(result, example)
    image = facts.get("image")
    if not image:
        raise ArgumentError(
            "This result has no image to paint on. Run the method on an image, or an rk.Prompt with one."
        )
    values, axes = values_of(result, name, example, layer)
    label, title = result.metadata.get("quantity", name), title_of(result, example, layer)
    if axes == ("region",) and "regions" in image:
        return paint_regions(image, image["regions"], values, label, title=title)
    if axes not in (("key",), ("pos",)):
        raise ArgumentError(f"An overlay takes one value for each token, but {name!r} has the axes {list(axes)}.")
    positions = image["positions"]
    return paint_regions(image, image["boxes"], values[positions], label, title=title, groups=image["tiles"])


def paint_regions(
    image: Mapping[str, Any],
    boxes: Sequence[Sequence[float]],
    values: Tensor | Sequence[float],
    label: str,
    *,
    title: str = "",
    groups: Sequence[int] | None = None,
) -> Figure:
    """`image` is a result's `metadata["image"]`, whose sinks are marked. Boxes of one group stay in one panel."""
    corners, numbers = np.asarray(boxes, float).reshape(-1, 4), np.asarray(values, float)
    if numbers.shape != (len(corners),):
        raise ArgumentError(f"There are {len(corners)} boxes and values of shape {list(numbers.shape)}. Give one each.")
    sinks = np.array([image["boxes"][image["positions"].index(at)] for at in image.get("sinks", ())]).reshape(-1, 4)
    is_sink = (corners[:, None] == sinks[None]).all(-1)
    colours, extend = colour_scale(numbers, is_sink.any(1))
    panels = _panels(corners, np.arange(len(corners)) if groups is None else np.asarray(groups))

    width, height = image["size"]
    stacked, shape = width > 1.7 * height, min(max(height / width, 0.25), 2)
    rows, columns = (1 + len(panels), 1) if stacked else (1, 1 + len(panels))
    across = _PANEL_INCHES * (1.5 if stacked else min(1, 1 / shape))
    figure = Figure(figsize=(columns * across + 1.4, rows * (across * shape + 0.3) + 0.7), layout="constrained")
    plots = list(figure.subplots(rows, columns))
    picture = Image.open(io.BytesIO(base64.b64decode(image["preview"])))
    _show(plots[0], picture, width, height)
    for plot, members in zip(plots[1:], panels, strict=True):
        _show(plot, picture.convert("L").convert("RGB"), width, height)
        _fill(plot, corners[members], numbers[members], colours)
        _mark(plot, sinks[is_sink[members].any(0) | ~is_sink.any(0)])
        if len(panels) > 1:
            plot.set_title(f"{len(members)} regions", size=9)
    if marks := next((plot.lines for plot in plots if plot.lines), None):
        figure.legend(marks[:1], ["attention sink"], loc="outside lower center", frameon=False)
    bar = figure.colorbar(colours, ax=plots, extend=extend, shrink=0.85, alpha=_OPACITY)
    bar.set_label(label, parse_math=False)
    figure.suptitle(title, parse_math=False)
    return figure


def colour_scale(values: np.ndarray, outliers: np.ndarray | None = None) -> tuple[ScalarMappable, Any]:
    """Diverging about zero if any value is negative. `outliers` don't set the range; which ends they pass is told."""
    finite = np.isfinite(values)
    ordinary = finite if outliers is None or not (finite & ~outliers).any() else finite & ~outliers
    reach = float(np.abs(values[ordinary]).max(initial=0)) or 1.0
    signed = bool((values[finite] < 0).any())
    below, above = bool((values[finite] < -reach).any()), bool((values[finite] > reach).any())
    extend = "both" if below and above else "min" if below else "max" if above else "neither"
    return ScalarMappable(Normalize(-reach if signed else 0, reach), "RdBu_r" if signed else "inferno"), extend


def facts_of(result: ProbeResult, example: int) -> Mapping[str, Any]:
    """The metadata, with that of one example of a list on top."""
    each = result.metadata.get("examples")
    own = each[index_in(example, len(each), "example", negative=True)] if isinstance(each, list) else {}
    return {**result.metadata, **own}


def of_example(result: ProbeResult, name: str, example: int) -> tuple[Tensor, tuple[str, ...]]:
    tensor, axes = result[name], result.axes[name]
    if axes[:1] != ("example",):
        tensor, axes = tensor[None], ("example", *axes)
    return tensor[index_in(example, len(tensor), "example", negative=True)], axes[1:]


def values_of(result: ProbeResult, name: str, example: int, layer: int | None) -> tuple[Tensor, tuple[str, ...]]:
    """One example's tensor, or one layer of it. The layers of "map" are in "by_layer"."""
    values, axes = of_example(result, "by_layer" if name == "map" and layer is not None else name, example)
    if layer is None:
        return values, axes
    layers = result.labels.get("layer", []) if axes[:1] == ("layer",) else []
    if str(layer) not in layers:
        raise ArgumentError(f"{name!r} has no layer {layer}. It has {', '.join(layers) or 'no layer axis'}.")
    return values[layers.index(str(layer))], axes[1:]


def title_of(result: ProbeResult, example: int, layer: int | None = None) -> str:
    facts = facts_of(result, example)
    target = f" for {facts['target']}" if facts.get("target") else ""
    return f"{facts.get('title', facts.get('method', ''))}{target}{'' if layer is None else f', layer {layer}'}"


def _panels(boxes: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Each group goes in the first panel where it covers no box's centre, and has none of its own covered."""

    def covers(outer: np.ndarray, inner: np.ndarray) -> bool:
        centres = (inner[:, :2] + inner[:, 2:]) / 2
        return bool(((outer[:, None, :2] < centres) & (centres < outer[:, None, 2:])).all(-1).any())

    panels: list[np.ndarray] = []
    for group in dict.fromkeys(groups.tolist()):
        new = np.flatnonzero(groups == group)
        for index, old in enumerate(panels):
            if not covers(boxes[old], boxes[new]) and not covers(boxes[new], boxes[old]):
                panels[index] = np.concatenate([old, new])
                break
        else:
            panels.append(new)
    return panels


def _show(plot: Axes, picture: Image.Image, width: int, height: int) -> None:
    plot.imshow(picture, extent=(0, width, height, 0))
    plot.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])


def _fill(plot: Axes, boxes: np.ndarray, values: np.ndarray, colours: ScalarMappable) -> None:
    outlines, known = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], np.isfinite(values)
    faces = colours.to_rgba(values[known], alpha=_OPACITY)
    plot.add_collection(PolyCollection(list(outlines[known]), facecolors=faces, linewidths=0, antialiased=False))
    plot.add_collection(PolyCollection(list(outlines[~known]), facecolors="none", edgecolors="grey", hatch="///"))


def _mark(plot: Axes, boxes: np.ndarray) -> None:
    if len(boxes):
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
        plot.plot(x, y, "X", markersize=8, markerfacecolor="cyan", markeredgecolor="black")
