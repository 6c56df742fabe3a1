"""A prompt's features by token, and a dictionary's densities."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

import torch
from matplotlib.figure import Figure

from rikugan.core.errors import at_least
from rikugan.core.results.result import ProbeResult
from rikugan.plots.heatmap import name_ticks

_OUTLIER = 4
"""Colours reach at most this many times the 90th percentile of the active cells."""


def _captioned(result: ProbeResult, caption: str, height: float) -> Figure:
    figure, warning = Figure(figsize=(9, height), layout="constrained"), result.metadata["quality"]["warning"]
    figure.supxlabel(textwrap.fill(f"{result.metadata['site']}. {caption}", 135), size="small", parse_math=False)
    if warning:
        figure.suptitle(textwrap.fill(warning, 135), size="small", color="firebrick", parse_math=False)
    return figure


def plot_tokens(result: ProbeResult, count: int = 24) -> Figure:
    """The features that are strongest anywhere. Position 0 and special tokens set neither those nor the colours."""
    codes, ordinary = result["codes"], result["ordinary"]
    judged = codes[ordinary] if ordinary.any() else codes
    peaks, where = judged.abs().nan_to_num(0, 0, 0).max(0)
    count = max(1, min(at_least(count, 1, "count"), int(peaks.count_nonzero())))
    chosen = peaks.argsort(descending=True, stable=True)[:count]
    chosen = chosen[where[chosen].argsort(stable=True)]
    sizes = judged[:, chosen].abs().nan_to_num(0, 0, 0)
    active = sizes[sizes > 0]
    reach = float(min(active.max(), _OUTLIER * active.quantile(0.9, interpolation="lower"))) if len(active) else 1.0
    grid, signed = codes[:, chosen].T, result.metadata["kind"] == "abstopk"

    caption = "Position 0 and special tokens are left out of the colour range. A cross marks a value beyond it."
    figure = _captioned(result, caption, 3 + 0.16 * len(chosen))
    plot = figure.subplots()
    colours = {"cmap": "RdBu_r", "vmin": -reach} if signed else {"cmap": "viridis", "vmin": 0}
    image = plot.imshow(grid.numpy(), aspect="auto", interpolation="nearest", vmax=reach, **colours)  # type: ignore[arg-type]
    rows, columns = (grid.abs() > reach).nonzero().T
    plot.scatter(columns, rows, marker="x", s=14, color="black", linewidths=0.8)
    figure.colorbar(image, label="activation")
    plot.set(ylabel="feature", xlabel="position")
    name_ticks(plot.yaxis, list(map(str, chosen.tolist())), rotation=0)
    name_ticks(plot.xaxis, result.labels["pos"], rotation=90)
    return figure


def plot_density(result: ProbeResult) -> Figure:
    facts, density = result.metadata, result["density"]
    silent = f"{facts['n_silent']:,} of {len(density):,} features were never active, and are not shown."
    figure = _captioned(result, f"{facts['n_tokens']:,} tokens of {facts['corpus']}. {silent}", 4.5)
    plot = figure.subplots()
    edges = torch.logspace(float(-torch.tensor(2.0 * facts["n_tokens"]).log10()), 0, 41, dtype=torch.float64)
    plot.hist(density[density > 0].numpy(), edges.tolist())
    plot.set(xscale="log", xlabel="share of tokens on which a feature is active", ylabel="features")
    return figure


FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    "sae.run": {"tokens": plot_tokens},
    "sae.profile": {"densities": plot_density},
}
