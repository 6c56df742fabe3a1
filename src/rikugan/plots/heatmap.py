"""A result's tensor as a heatmap with labelled axes. Signed data is centred on zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from rikugan.core.errors import ArgumentError
from rikugan.core.results.result import ProbeResult
from rikugan.core.results.slicing import sliced
from rikugan.core.text import visible

_MOST_TICKS = 40


def plot_result(result: ProbeResult, name: str, example: int | None = None) -> Figure:
    """The first axis runs down, and the others are laid side by side across."""
    result = sliced(result, example)
    tensor, axes = result[name], result.axes[name]
    if tensor.ndim == 0:
        raise ArgumentError(f"{name!r} is the single number {tensor.item():g}, so there is nothing to draw.")
    grid = tensor.float().reshape(len(tensor), -1)
    finite = grid[grid.isfinite()]
    reach = float(finite.abs().max()) if finite.numel() else 1.0
    signed = bool((finite < 0).any())
    figure = Figure(figsize=(9, 5), layout="constrained")
    plot = figure.subplots()
    image = plot.imshow(
        grid.numpy(),
        aspect="auto",
        interpolation="nearest",
        cmap="RdBu_r" if signed else "viridis",
        vmin=-reach if signed else 0,
        vmax=reach,
    )
    figure.colorbar(image, label=name)
    plot.set(ylabel=axes[0], xlabel=" × ".join(axes[1:]))
    name_ticks(plot.yaxis, result.labels.get(axes[0]), rotation=0)
    name_ticks(plot.xaxis, result.labels.get(axes[1]) if len(axes) == 2 else None, rotation=90)
    return figure


def name_ticks(axis: Any, labels: list[str] | None, rotation: int, show: Callable[[str], str] = visible) -> None:
    if labels and len(labels) <= _MOST_TICKS:
        axis.set_ticks(range(len(labels)), list(map(show, labels)), parse_math=False, rotation=rotation)
