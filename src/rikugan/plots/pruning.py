"""A pruning score by layer, and a plan's evaluation."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

from matplotlib.figure import Figure

from rikugan.core.results.result import ProbeResult
from rikugan.plots.heatmap import name_ticks

_QUANTITIES = {
    "prune.block_influence": "1 − cos(input, output)",
    "prune.angular_distance": "angle ÷ π",
    "prune.damage": "KL from the whole model without the layer, nats",
}


def _captioned(result: ProbeResult) -> Figure:
    figure, facts = Figure(figsize=(8, 4.5), layout="constrained"), result.metadata
    caption = f"{facts['n_tokens']:,} tokens of {facts['corpus']}. {facts['caveat']}"
    figure.supxlabel(textwrap.fill(caption, 120), size="small", parse_math=False)
    return figure


def plot_scores(result: ProbeResult) -> Figure:
    figure, labels = _captioned(result), result.labels["layer"]
    plot = figure.subplots()
    plot.plot(result["score"], "o")
    plot.set(yscale="log", xlabel="layer", ylabel=_QUANTITIES[result.metadata["method"]])
    plot.grid(alpha=0.3)
    name_ticks(plot.xaxis, labels, rotation=90 * (len(labels[-1]) > 2))
    return figure


def plot_evaluation(result: ProbeResult) -> Figure:
    figure, facts = _captioned(result), result.metadata
    for plot, name in zip(figure.subplots(1, 2), ("perplexity", "n_parameters"), strict=True):
        plot.bar_label(plot.bar(["original", "pruned"], [facts[f"original_{name}"], facts[name]]), fmt="%.4g")
        plot.set(title=name.removeprefix("n_"))
    return figure


FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    **{method: {"scores": plot_scores} for method in _QUANTITIES},
    "prune.evaluate": {"evaluation": plot_evaluation},
}
