"""Figures of attention: grids of heads, and maps over tokens or pixels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from rikugan.core.errors import ArgumentError, at_least
from rikugan.core.results.result import ProbeResult
from rikugan.core.text import printable
from rikugan.plots.heatmap import name_ticks
from rikugan.plots.overlay import colour_scale, paint_regions
from rikugan.plots.picking import facts_of, map_of, of_example, title_of

_UNITS = {"entropy": "nats", "concentration": "largest weight", "distance": "tokens", "pixel_distance": "pixels"}
_MOST_LAYER_TICKS = 16
_POSITIVE, _NEGATIVE, _MUTED = "#b2182b", "#2166ac", "#c8c8c8"


def plot_profile(result: ProbeResult, example: int | None = None) -> Figure:
    """Like the other grids of heads, it shows the mean of a list unless one `example` is chosen."""
    panels = {name: (_mean(result, name, example), unit) for name, unit in _UNITS.items() if name in result.tensors}
    return _head_grids(result, panels, example)


def plot_mass(result: ProbeResult, example: int | None = None) -> Figure:
    groups = zip(result.labels["group"], _mean(result, "mass", example).unbind(-1), strict=True)
    return _head_grids(result, {name: (grid, "attention weight") for name, grid in groups}, example, top=1)


def plot_head_scores(result: ProbeResult, example: int | None = None) -> Figure:
    unit = result.metadata["quantity"]
    return _head_grids(result, {name: (_mean(result, name, example), unit) for name in result.tensors}, example, top=1)


def plot_heads(result: ProbeResult, example: int | None = None) -> Figure:
    return _head_grids(result, {"": (_mean(result, "head", example), result.metadata["quantity"])}, example)


def plot_sublayers(result: ProbeResult, example: int | None = None) -> Figure:
    """Direct contributions by depth, with their running sum, which ends on the logit."""
    names = [name for name in ("attention", "mlp", "deepstack") if name in result.tensors]
    parts = torch.stack([_mean(result, name, example) for name in names])
    start = float(_mean(result, "embedding", example) + _mean(result, "bias", example))
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    plot, layers, width = figure.subplots(), np.arange(parts.shape[1]), 0.8 / len(names)
    for index, (name, values) in enumerate(zip(names, parts, strict=True)):
        plot.bar(layers + (index + 0.5) * width - 0.4, values.numpy(), width, label=name)
    plot.bar([-1], [start], width, color="grey", label="embedding and final bias")
    plot.plot([-1, *layers], np.cumsum([start, *parts.sum(0).tolist()]), "k.-", label="running sum")
    plot.axhline(0, color="black", linewidth=0.5)
    plot.set(xlabel="layer", ylabel=result.metadata["quantity"], xticks=layers[:: _stride(len(layers))])
    plot.legend()
    plot.set_title(_title(result, example), parse_math=False)
    return figure


def plot_neurons(result: ProbeResult, example: int | None = None, count: int = 20) -> Figure:
    if "neuron" not in result.tensors:
        raise ArgumentError("This result has no neurons. Run p.attention.direct_logits(neurons=True).")
    grid = _mean(result, "neuron", example)
    best = grid.nan_to_num().abs().flatten().topk(min(at_least(count, 1, "count"), int(grid.isfinite().sum()))).indices
    values, width = grid.flatten()[best].tolist(), grid.shape[1]
    figure = Figure(figsize=(6.5, 1.5 + 0.22 * len(values)), layout="constrained")
    plot = figure.subplots()
    names = [f"{result.labels['layer'][index // width]}.{index % width}" for index in best.tolist()]
    plot.barh(names, values, color=[_POSITIVE if value > 0 else _NEGATIVE for value in values])
    plot.invert_yaxis()
    plot.set(xlabel=result.metadata["quantity"], ylabel="layer.neuron")
    plot.set_title(_title(result, example), parse_math=False)
    return figure


def plot_map(result: ProbeResult, example: int = 0, layer: int | None = None) -> Figure:
    """On the image if there is one."""
    if not (image := facts_of(result, example).get("image")):
        return plot_tokens(result, example, layer)
    values, title = map_of(result, example, layer)[image["positions"]], title_of(result, example, layer)
    return paint_regions(image, image["boxes"], values, result.metadata["quantity"], title=title, groups=image["tiles"])


def plot_tokens(result: ProbeResult, example: int = 0, layer: int | None = None) -> Figure:
    """A bar a token. A sink's may run off the scale, so it carries its value."""
    facts = facts_of(result, example)
    tokens, sinks = facts["tokens"], facts["sinks"]
    values = map_of(result, example, layer)[: len(tokens)].numpy()
    figure = Figure(figsize=(min(12, max(6, 2 + 0.3 * len(tokens))), 4), layout="constrained")
    plot, is_sink = figure.subplots(), np.isin(np.arange(len(tokens)), sinks)
    plot.bar(range(len(tokens)), values, color=np.where(is_sink, _MUTED, np.where(values < 0, _NEGATIVE, _POSITIVE)))
    low, high = (1.15 * end for end in colour_scale(values, is_sink)[0].get_clim())
    for sink in sinks:
        if not low <= values[sink] <= high:
            plot.text(sink, (high if values[sink] > 0 else low) / 2, f"{values[sink]:.3g}", rotation=90, ha="center")
    if sinks:
        figure.legend([Patch(color=_MUTED)], ["attention sink"], loc="outside lower right", frameon=False)
    plot.set(xlabel="token", ylabel=result.metadata["quantity"], ylim=(low, high))
    name_ticks(plot.xaxis, tokens, rotation=90)
    plot.set_title(title_of(result, example, layer), parse_math=False)
    return figure


def plot_layers(result: ProbeResult, example: int = 0) -> Figure:
    facts = facts_of(result, example)
    tokens, sinks = facts["tokens"], facts["sinks"]
    grid = of_example(result, "by_layer", example)[:, : len(tokens)]
    figure = Figure(figsize=(min(12, max(6, 2.5 + 0.3 * len(tokens))), 4.6), layout="constrained")
    plot = figure.subplots()
    _heatmap(plot, grid, result.labels["layer"], result.metadata["quantity"], outliers=sinks)
    if sinks:
        marks = plot.plot(sinks, [-0.5] * len(sinks), "X", color="cyan", markeredgecolor="black", clip_on=False)
        figure.legend(marks, ["attention sink"], loc="outside lower right", frameon=False)
    plot.set_xlabel("token")
    name_ticks(plot.xaxis, tokens, rotation=90)
    plot.set_title(title_of(result, example), parse_math=False)
    return figure


def _head_grids(
    result: ProbeResult, panels: Mapping[str, tuple[Tensor, str]], example: int | None, top: float | None = None
) -> Figure:
    columns = len(panels) if len(panels) <= 4 else 3
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(6.5, 4.2 * columns), 0.8 + 3.6 * rows), layout="constrained")
    for index, (name, (grid, unit)) in enumerate(panels.items(), 1):
        plot = figure.add_subplot(rows, columns, index)
        _heatmap(plot, grid, result.labels["layer"], unit, top=top)
        plot.set_xlabel("head")
        plot.set_title(printable(name), parse_math=False, size=10)
    figure.suptitle(_title(result, example), parse_math=False)
    return figure


def _heatmap(
    plot: Axes, grid: Tensor, layers: Sequence[str], unit: str, top: float | None = None, outliers: Sequence[int] = ()
) -> None:
    """Layers run up. NaN is left hatched."""
    values = grid.numpy()
    colours, extend = colour_scale(values, np.broadcast_to(np.isin(np.arange(values.shape[1]), outliers), values.shape))
    scale = Normalize(*colours.get_clim()) if top is None else Normalize(0, top)
    palette = colours.cmap if top is None and (values < 0).any() else "viridis"
    plot.patch.set(hatch="///", edgecolor=_MUTED)
    image = plot.imshow(values, palette, scale, aspect="auto", origin="lower", interpolation="nearest")
    plot.figure.colorbar(image, ax=plot, label=unit, extend=extend)
    stride = _stride(len(layers))
    plot.set_yticks(range(0, len(layers), stride), layers[::stride])
    plot.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    plot.set_ylabel("layer")


def _stride(n_layers: int) -> int:
    return -(-n_layers // _MOST_LAYER_TICKS)


def _mean(result: ProbeResult, name: str, example: int | None) -> Tensor:
    if example is None and result.axes[name][:1] == ("example",):
        return result[name].nanmean(0)
    return of_example(result, name, example or 0)


def _title(result: ProbeResult, example: int | None) -> str:
    capped = ", before the soft cap" if result.metadata.get("soft_cap") else ""
    if example is None and "examples" in result.metadata:
        return f"{result.metadata['title']}, mean of {len(result.metadata['examples'])} inputs{capped}"
    return title_of(result, example or 0) + capped


_MAPS: dict[str, Callable[..., Figure]] = {"map": plot_map, "tokens": plot_tokens, "layers": plot_layers}
FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    "attention.profile": {"heads": plot_profile, "mass": plot_mass, **_MAPS},
    "attention.head_scores": {"heads": plot_head_scores},
    "attention.direct_logits": {"heads": plot_heads, "layers": plot_sublayers, "neurons": plot_neurons},
    **{f"attention.{kind}": _MAPS for kind in ("rollout", "relevance", "dtd", "grad_cam")},
    "attention.attribution": {**_MAPS, "heads": plot_heads},
}
