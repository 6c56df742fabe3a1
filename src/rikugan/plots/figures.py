"""Which figure a result gets. A method's first is its default, and any tensor's name gives a plain heatmap."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from rikugan.core.errors import ArgumentError
from rikugan.core.results.result import ProbeResult
from rikugan.plots import attention, circuits, features, lens, pruning, sweeps
from rikugan.plots.heatmap import plot_result

FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    "lens": {"grid": lens.plot_grid, "rank": lens.plot_rank},
    "lens_kl": {"curve": lens.plot_divergence},
    **attention.FIGURES,
    **circuits.FIGURES,
    **features.FIGURES,
    **sweeps.FIGURES,
    **pruning.FIGURES,
}
"""By a result's method, or by the part of it before the dot."""


def figures_of(result: ProbeResult) -> dict[str, Callable[..., Figure]]:
    method = result.metadata.get("method", "")
    return FIGURES.get(method) or FIGURES.get(method.partition(".")[0], {})


def figure_of(result: ProbeResult, name: str | None, **options: Any) -> Figure:
    own = figures_of(result)
    name = name or next(iter(own or result.tensors))
    draw, given = (own[name], options) if name in own else (plot_result, {"name": name, **options})
    if unknown := options.keys() - inspect.signature(draw).parameters.keys():
        raise ArgumentError(f"The figure {name!r} has no option {unknown.pop()}=.")
    return _with_plain_text(draw(result, **given))


def _with_plain_text(figure: Figure) -> Figure:
    """Matplotlib reads what stands between two dollar signs as mathematics, and a token or a name can hold those."""
    texts, legends = list(figure.texts), list(figure.legends)
    for plot in figure.axes:
        texts += [plot.title, plot.xaxis.label, plot.yaxis.label, *plot.texts]
        legends += filter(None, [plot.get_legend()])
    for text in texts + [text for legend in legends for text in legend.get_texts()]:
        text.set_parse_math(False)
    return figure
