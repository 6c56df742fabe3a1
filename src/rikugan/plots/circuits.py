"""Figures of circuits: the strongest edges as a diagram, and faithfulness by size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import StrMethodFormatter

from rikugan.core.results.result import ProbeResult
from rikugan.methods.circuits.graph import Node
from rikugan.methods.circuits.selection import Selection, select

_DEFAULT_EDGES = 60
_MOST_EDGES = 2000
_WIDEST = 6.0
_FOR, _AGAINST = "#b2182b", "#2166ac"
_PORTS = {"q": -0.17, "k": 0.0, "v": 0.17}
_HALF_WIDTH, _HALF_HEIGHT = 0.29, 0.2
Point = tuple[float, float]


class _Line(NamedTuple):
    source: int
    target: int
    kind: str
    score: float


def plot_diagram(result: ProbeResult, count: int | None = None, selection: Selection | None = None) -> Figure:
    """The circuit of at most `count` edges, flowing upwards. An edge into a shared K or V goes to each head shown."""
    count = min(_DEFAULT_EDGES, len(result["score"])) if count is None else count
    circuit = select(result, count, None, selection)
    graph, sizes = circuit.graph, result["score"].abs().tolist()
    edges = sorted(circuit.indices, key=lambda edge: -sizes[edge])[:_MOST_EDGES]
    drawn = f", of which the strongest {len(edges):,} are drawn" if len(edges) < len(circuit) else ""
    sources, inputs = graph.source[edges].tolist(), [graph.inputs[at] for at in graph.input[edges].tolist()]
    lines = [
        _Line(source, target, into.kind, score)
        for source, into, score in zip(sources, inputs, result["score"][edges].tolist(), strict=True)
        for target in [node for node in into.nodes if node in sources] or into.nodes
    ]
    places = _places(graph.nodes, lines)
    xs, top = [x for x, _ in places.values()], max(y for _, y in places.values())
    width = max(max(xs) - min(xs) + 1.5, 6)
    figure = Figure(figsize=(0.95 * width + 1.8, max(3.5, 0.55 * top + 1.5)), layout="constrained")
    plot = figure.subplots()
    reach = max((abs(line.score) for line in lines), default=0.0) or 1.0
    for line in sorted(lines, key=lambda line: abs(line.score)):
        _draw_line(plot, places[line.source], places[line.target], line, reach)
    for index, place in places.items():
        _draw_node(plot, graph.nodes[index], place, {line.kind for line in lines if line.target == index})
    middle = (max(xs) + min(xs)) / 2
    plot.set(xlim=(middle - width / 2, middle + width / 2), ylim=(-0.6, top + 0.6))
    plot.set_axis_off()
    plot.set_title(f"{len(circuit):,} of {graph.n_edges:,} edges{drawn}\n{_metric(result)}", size=10, parse_math=False)
    scores = (reach, reach / 4, -reach / 4, -reach)
    keys = [Line2D([], [], color=_colour(x), lw=_width(x, reach), label=f"{x:+.2g}") for x in scores]
    figure.legend(handles=keys, loc="outside right upper", title="metric lost if\nthe edge is corrupted", frameon=False)
    return figure


def _places(nodes: Sequence[Node], lines: Sequence[_Line]) -> dict[int, Point]:
    """One row for a layer's heads and one for its MLP. Rows are staggered, so that few edges pass behind a node."""
    shown = sorted({0, len(nodes) - 1, *(line.source for line in lines), *(line.target for line in lines)})
    places = dict[int, Point]()
    for y, (_, group) in enumerate(groupby(shown, lambda index: (nodes[index].layer, nodes[index].kind))):
        row = list(group)
        shift = {"mlp": -2.6 - 0.5 * (y % 3), "head": 1.3 * (y % 3 - 0.6)}.get(nodes[row[0]].kind, 0.0)
        places |= {index: (1.15 * (x - (len(row) - 1) / 2) + shift, float(y)) for x, index in enumerate(row)}
    return places


def _draw_line(plot: Axes, source: Point, target: Point, line: _Line, reach: float) -> None:
    start, end = (source[0], source[1] + _HALF_HEIGHT), (target[0] + _PORTS.get(line.kind, 0), target[1] - _HALF_HEIGHT)
    bend = min(1.0, (end[1] - start[1]) / 2)
    path = Path([start, (start[0], start[1] + bend), (end[0], end[1] - bend), end], [Path.MOVETO, *[Path.CURVE4] * 3])
    plot.add_patch(PathPatch(path, fill=False, color=_colour(line.score), lw=_width(line.score, reach), alpha=0.65))


def _draw_node(plot: Axes, node: Node, place: Point, entered: set[str]) -> None:
    (x, y), fill = place, "white" if node.kind == "head" else "#e6e6e6"
    plot.bar(x, 2 * _HALF_HEIGHT, 2 * _HALF_WIDTH, y - _HALF_HEIGHT, color=fill, edgecolor="#444", lw=0.8, zorder=3)
    ports = entered & _PORTS.keys()
    plot.text(x, y + 0.06 * bool(ports), node.name, ha="center", va="center", size=8, zorder=4)
    for kind in ports:
        plot.text(x + _PORTS[kind], y - _HALF_HEIGHT, kind.upper(), ha="center", va="bottom", size=5, zorder=4)


def _colour(score: float) -> str:
    return _FOR if score >= 0 else _AGAINST


def _width(score: float, reach: float) -> float:
    return max(0.4, _WIDEST * abs(score) / reach)


def _metric(result: ProbeResult) -> str:
    metric = result.metadata["metric"]
    return metric if isinstance(metric, str) else ", ".join(dict.fromkeys(each.partition("(")[0] for each in metric))


def plot_curve(result: ProbeResult) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot, facts, sizes = figure.subplots(), result.metadata, result["size"].numpy()
    for level, name, style in ((1, "all edges: the clean run", "--"), (0, "no edges: the corrupt run", ":")):
        plot.axhline(level, color="grey", lw=0.8, ls=style, label=name)
    (line,) = plot.plot(sizes, result["faithfulness"].numpy(), marker="o", ms=4, label="the circuit")
    if result["faithfulness_low"].isfinite().any():
        low, high = (result[f"faithfulness_{end}"].numpy() for end in ("low", "high"))
        plot.vlines(sizes, low, high, color=line.get_color(), alpha=0.35, lw=4, label="95% interval")
    plot.set_xscale("symlog", linthresh=10, linscale=0.4)
    plot.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    plot.set(xlim=(-2, 1.3 * facts["n_edges"]), xlabel=f"edges kept, of {facts['n_edges']:,}", ylabel="faithfulness")
    pairs = "pair" if facts["n_tested_on"] == 1 else "pairs"
    which = {True: f"held-out {pairs}", False: f"{pairs}, not held out", None: pairs}[facts["held_out"]]
    plot.set_title(f"{_metric(result)} on {facts['n_tested_on']:,} {which}", size=10, parse_math=False)
    plot.legend()
    return figure


FIGURES: dict[str, dict[str, Callable[..., Figure]]] = {
    "circuit.scores": {"diagram": plot_diagram},
    "circuit.faithfulness": {"curve": plot_curve},
    "circuit.discover": {"diagram": plot_diagram, "curve": plot_curve},
}
