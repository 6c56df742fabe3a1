"""A sweep's result: means over examples as a heatmap, or with one axis as a curve, with their intervals."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.results.result import ProbeResult
from rikugan.core.results.slicing import sliced
from rikugan.core.text import visible
from rikugan.methods.causal.sweep.grid import NO_CONTRAST
from rikugan.plots.heatmap import name_ticks
from rikugan.plots.overlay import paint_regions

_MOST_MARKED = 2000
_FADED = 0.3
_LEGENDS = {
    "normalized": "effect ÷ (clean − corrupt)",
    "effect": "effect on the metric",
    "score": "value of the metric",
    "exact_normalized": "effect ÷ (clean − corrupt)",
    "exact_effect": "effect on the metric",
}


def _shown(result: ProbeResult, quantity: str | None, example: int | None) -> tuple[Tensor, Tensor, Tensor, str]:
    """Values, the ends of their intervals, and their legend."""
    usable = "normalized" in result.tensors and not result["normalized"].isnan().all()
    contrast = usable and NO_CONTRAST not in result.metadata["notices"]
    quantity = quantity or ("normalized" if contrast and example is None else "effect")
    if quantity not in (known := [name for name in _LEGENDS if name in result.tensors]):
        raise ArgumentError(f"quantity is {quantity!r}, but this result has {', '.join(known)}.")
    averaged = example is None and "normalized" not in quantity
    legend = f"mean {_LEGENDS[quantity]}" if averaged else _LEGENDS[quantity]
    if result.metadata.get("estimated"):
        legend += ", patched exactly" if quantity.startswith("exact_") else ", estimated"
    if example is None and quantity != "score":
        values = result[quantity.replace("effect", "mean_effect")]
        return values, result[f"{quantity}_low"], result[f"{quantity}_high"], legend
    values = sliced(result, "mean" if example is None else example)[quantity]
    return values, values * torch.nan, values * torch.nan, legend


def _within_rounding(result: ProbeResult, quantity: str | None, example: int | None) -> Tensor:
    name = "exact_within_rounding" if quantity and quantity.startswith("exact_") else "within_rounding"
    if name not in result.tensors or quantity == "score":
        return torch.zeros_like(result["mean_effect"], dtype=torch.bool)
    return sliced(result, example)[name]


def _reach_note(result: ProbeResult) -> list[str]:
    if "reach" not in result.tensors or not (reach := result["reach"][result["reach"].isfinite()]).numel():
        return []
    ends = dict.fromkeys(f"{float(end):.2f}" for end in (reach.min(), reach.max()))
    return [f"uneven prompts: patching every match reaches {' to '.join(ends)} of the gap"]


def _plain(label: str) -> str:
    """Spaces between words stay spaces. A token's own, as in "3  John", shows."""
    return visible(label).replace("␣", " ").replace("  ", " ␣")


def _title(result: ProbeResult, example: int | None) -> str:
    facts, n = result.metadata, len(result["baseline"])
    what = facts["method"].replace("_", " ") + f" ({facts.get('mode') or facts['direction']})" * bool(
        facts.get("mode") or facts["direction"]
    )
    where = f" of {facts['site']}" if "site" in facts else ""
    to = f" to {', '.join(facts['receivers'])}" if "receivers" in facts else ""
    if example is not None:
        which = f"example {example % n} alone"
    elif (finished := facts.get("n_finished", n)) < n:
        which = f"stopped with {finished} of {n} examples done"
    else:
        which = f"mean of {n} examples" if n > 1 else "1 example"
    return f"{textwrap.shorten(what + where + to, 70, placeholder='…')}, {which}"


def plot_sweep(result: ProbeResult, quantity: str | None = None, example: int | None = None) -> Figure:
    """A dot marks a cell that differs from zero, a ring one that was patched exactly, and ~ one within rounding."""
    values, low, high, legend = _shown(result, quantity, example)
    rounded = _within_rounding(result, quantity, example)
    notes = _reach_note(result) if example is None else []
    axes, result = result.axes["mean_effect"], replace(result, labels=sliced(result, example).labels)
    figure = Figure(figsize=(8, 5), layout="constrained")
    plot = figure.subplots()
    plot.set_title(_title(result, example), parse_math=False)
    if len(axes) < 2 or axes[-1] == "strength":
        _curves(plot, result, *(x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (values, low, high, rounded)))
        if low.isfinite().any():
            notes.append("bars: 95% intervals")
        if rounded.any():
            notes.append(f"hollow: within the rounding of {result.metadata['precision']}")
        plot.set(ylabel=legend, xlabel="\n".join([*axes[-1:], *notes]))
        return figure
    grid, faint = values.flatten(1).numpy(), rounded.flatten(1).numpy()
    reach = float(np.abs(np.nan_to_num(grid)).max()) or 1.0
    palette, scale = ("viridis", Normalize()) if quantity == "score" else ("RdBu_r", Normalize(-reach, reach))
    colours = colormaps[palette].with_extremes(bad="0.6")
    image = plot.imshow(grid, colours, scale, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label=legend)
    if np.isnan(grid).any():
        notes.append("grey: no such cell")
    if faint.any():
        image.set_alpha(np.where(faint, _FADED, 1.0))
        if grid.size <= _MOST_MARKED:
            rows, columns = faint.nonzero()
            plot.scatter(columns, rows, s=20, marker=r"$\sim$", color="0.5", linewidths=0)
        notes.append(f"faded: within the rounding of {result.metadata['precision']}")
    clear = result.tensors.get("significant") if quantity in (None, "normalized", "effect") else None
    if example is None and clear is not None and clear.any() and grid.size <= _MOST_MARKED:
        rows, columns = clear.flatten(1).numpy().nonzero()
        plot.scatter(columns, rows, s=5, color="black", edgecolors="white", linewidths=0.4)
        notes.append("dot: differs from 0 at the 5% level, allowing for the number of cells")
    if "exact_effect" in result.tensors:
        rows, columns = (~result["exact_mean_effect"].isnan()).flatten(1).numpy().nonzero()
        plot.scatter(columns, rows, s=90, facecolors="none", edgecolors="black")
        notes.append("ring: patched exactly")
    plot.set(ylabel=axes[0], xlabel="\n".join([" × ".join(axes[1:]), *notes]))
    name_ticks(plot.yaxis, result.labels[axes[0]], rotation=0, show=_plain)
    across = result.labels[axes[1]] if len(axes) == 2 else None
    name_ticks(plot.xaxis, across, rotation=90 if across and max(map(len, across)) > 3 else 0, show=_plain)
    return figure


def _curves(plot: Axes, result: ProbeResult, values: Tensor, low: Tensor, high: Tensor, rounded: Tensor) -> None:
    axes = result.axes["mean_effect"]
    names = result.labels[axes[-1]] if axes else ["all at once"]
    steps = np.array(names, float) if axes[-1:] == ("strength",) else np.arange(len(names))
    order, shades = steps.argsort(), colormaps["viridis"](np.linspace(0, 0.9, len(values)))
    for row, shade in enumerate(shades):
        line = "-" if axes[-1:] in (("strength",), ("layer",)) else ""
        label = f"layer {result.labels['layer'][row]}" if len(axes) == 2 else None
        plot.plot(steps[order], values[row].numpy()[order], marker="o", linestyle=line, color=shade, label=label)
        plot.vlines(steps, low[row], high[row], color=shade)
        hollow = rounded[row].numpy()
        plot.scatter(steps[hollow], values[row].numpy()[hollow], s=16, color="white", zorder=3)
    plot.axhline(0, color="0.6", linewidth=0.8)
    if len(axes) == 2:
        plot.legend(fontsize="small", ncols=1 + len(values) // 12)
    if axes[-1:] != ("strength",):
        name_ticks(plot.xaxis, [name[:40] for name in names], rotation=90 * (max(map(len, names)) > 3), show=_plain)


def plot_regions(result: ProbeResult) -> Figure:
    image, legend = result.metadata["image"], "change in the metric without the region"
    if (rounded := _within_rounding(result, None, None)).any():
        legend += f"\n(shown as 0 in {int(rounded.sum())} regions that are within rounding)"
    values = result["mean_effect"].masked_fill(rounded, 0)
    return paint_regions(image, result.metadata["boxes"], values, legend, title=result.metadata["target"])


def plot_attention_to_image(result: ProbeResult) -> Figure:
    image, legend = result.metadata["image"], "attention, averaged over layers and heads"
    title = result.metadata["target"]
    return paint_regions(image, image["boxes"], result["attention"], legend, title=title, groups=image["tiles"])


def plot_answers(result: ProbeResult) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    plot, names = figure.subplots(), result.labels["token"]
    plot.plot(result["logprob"], "o-", label="with the image")
    plot.plot(result["logprob_without_image"], "o-", label="without it")
    plot.set_xticks(range(len(names)), list(map(visible, names)), rotation=90, parse_math=False)
    plot.set(ylabel="log-probability")
    plot.legend()
    return figure


_SWEEPS = ("sweep", "patch", "attribution_patch", "ablate", "path", "steer", "visual_steering")
FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    **{method: {"sweep": plot_sweep} for method in (*_SWEEPS, "knockout", "reweight", "temperature")},
    "regions": {"regions": plot_regions, "attention": plot_attention_to_image},
    "answers": {"answers": plot_answers},
}
