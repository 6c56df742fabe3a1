"""A graph whose nodes stand at tokens: tokens across, layers up, and the answer on top. Lengths are in inches."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, PathPatch
from matplotlib.path import Path
from matplotlib.transforms import ScaledTranslation

from rikugan.core.errors import at_least
from rikugan.core.results.description import GraphNode, SparseGraph
from rikugan.core.results.graphs import drawing_order, graph_of, weights_of
from rikugan.core.results.result import ProbeResult
from rikugan.core.text import printable, visible
from rikugan.plots.labelling import NEGATIVE, POSITIVE

_BOX_WIDTH, _BOX_HEIGHT, _LANE, _ROW = 0.98, 0.29, 1.08, 0.45
_LETTER = 0.062
_LONGEST_LINE = 19
_MOST_LANES, _NODES_IN_A_LANE = 5, 4
_SHOWN_BETWEEN = 4
"""A longer run of tokens without nodes is drawn as an ellipsis."""
_WIDEST = 5.0
_INK, _FAINT = "#222222", "#8a8a8a"
Point = tuple[float, float]


class _Box(NamedTuple):
    node: GraphNode
    """Of a group, its strongest."""
    title: str
    note: str
    score: float
    marked: bool

    @property
    def level(self) -> float:
        if self.node.layer is None:
            return math.inf if self.node.kind == "logits" else -math.inf
        return self.node.layer + (0.0 if self.node.kind == "head" else 0.5)


class _Column(NamedTuple):
    position: int | None
    label: str
    left: float
    width: float


def draw_token_graph(result: ProbeResult, size: int | None) -> Figure:
    """A group's scores and edges are sums, and edges inside it aren't drawn."""
    graph = graph_of(result)
    boxes, box_of = _boxes(result, graph)
    lines, n_lines = _lines(result, graph, box_of, size)
    levels = sorted({-math.inf, *(box.level for box in boxes)})
    columns = _columns(graph.tokens, boxes)
    places = _places(boxes, columns, levels)
    right, top = columns[-1].left + columns[-1].width, _ROW * (len(levels) - 1)
    margin = max(0.1, (5.5 - right) / 2)
    figure = Figure(figsize=(right + 2 * margin + 0.7, top + 2.1), layout="constrained")
    plot = figure.subplots()
    reach = max((abs(weight) for *_, weight in lines), default=0.0) or 1.0
    for source, target, weight in sorted(lines, key=lambda line: abs(line[2])):
        _draw_line(plot, places[source], places[target], weight / reach)
    strongest = max((abs(box.score) for box in boxes if box.node.kind != "logits"), default=0.0) or 1.0
    for box, place in zip(boxes, places, strict=True):
        _draw_box(plot, box, place, strongest)
    _draw_frame(plot, columns, levels, boxes)
    plot.set(xlim=(-margin, right + margin), ylim=(-0.3, top + 0.3))
    plot.set_title(printable(textwrap.shorten(result.description.title, 80, placeholder="…")), size=12, weight="bold")
    _draw_legend(plot, result, reach, f"{len(lines)} of {n_lines:,} edges", any(box.marked for box in boxes))
    return figure


def _boxes(result: ProbeResult, graph: SparseGraph) -> tuple[list[_Box], list[int]]:
    """And which of them each node is in."""
    scores = [0.0] * len(graph.nodes) if graph.node_weight is None else result[graph.node_weight].tolist()
    members: dict[str | int, list[int]] = {}
    for index, node in enumerate(graph.nodes):
        members.setdefault(index if node.group is None else node.group, []).append(index)
    boxes, box_of = list[_Box](), [0] * len(graph.nodes)
    for own in members.values():
        node = graph.nodes[max(own, key=lambda index: abs(scores[index]))]
        title, note = _texts(node, graph.tokens) if node.group is None else (node.group, f"sum of {len(own)}")
        for index in own:
            box_of[index] = len(boxes)
        boxes.append(_Box(node, title, note, sum(scores[x] for x in own), any(graph.nodes[x].marked for x in own)))
    return boxes, box_of


def _texts(node: GraphNode, tokens: Sequence[str]) -> tuple[str, str]:
    if node.kind == "token":
        return visible(tokens[node.position or 0]), ""
    if node.kind == "logits":
        return visible(next(iter(node.words), node.name)), ""
    address = ".".join(str(number) for number in (node.layer, node.index) if number is not None)
    words = node.words[:1]
    while len(words) < len(node.words) and len(", ".join(node.words[: len(words) + 1])) <= _LONGEST_LINE:
        words = node.words[: len(words) + 1]
    name = f"{node.kind} {address}"
    return (", ".join(words), name) if words else (name, "")


def _lines(
    result: ProbeResult, graph: SparseGraph, box_of: Sequence[int], size: int | None
) -> tuple[list[tuple[int, int, float]], int]:
    """Those to draw, and how many there are."""
    ends = torch.tensor(box_of)
    sums = torch.zeros(max(box_of) + 1, max(box_of) + 1)
    sums.index_put_((ends[result[graph.source]], ends[result[graph.target]]), weights_of(result).float(), True)
    sources, targets = sums.fill_diagonal_(0).nonzero(as_tuple=True)
    weights = sums[sources, targets]
    order, usual = drawing_order(sources, targets, weights)
    kept = order[:usual] if size is None else weights.abs().argsort(descending=True)[: at_least(size, 0, "count")]
    return list(zip(*(x[kept].tolist() for x in (sources, targets, weights)), strict=True)), len(weights)


def _columns(tokens: Sequence[str], boxes: Sequence[_Box]) -> list[_Column]:
    crowds = Counter((box.node.position, box.level) for box in boxes)
    wanted: list[tuple[int | None, str, float]] = []
    for used, run in groupby(range(len(tokens)), {position for position, _ in crowds}.__contains__):
        positions: list[int | None] = list(run)
        if not used and len(positions) > _SHOWN_BETWEEN:
            positions = [positions[0], None, positions[-1]]
        for position in positions:
            label = "…" if position is None else _fitted(visible(tokens[position]))
            own = [count for (at, level), count in crowds.items() if at == position and math.isfinite(level)]
            lanes = max([1, *own, min(_MOST_LANES, math.ceil(sum(own) / _NODES_IN_A_LANE))])
            wide = own or any(at == position and level > 0 for at, level in crowds)
            wanted.append((position, label, _LANE * lanes if wide else _text_width(label) + 0.06))
    lefts = torch.tensor([0, *(width for *_, width in wanted)]).cumsum(0).tolist()
    return [_Column(at, label, left, width) for (at, label, width), left in zip(wanted, lefts, strict=False)]


def _places(boxes: Sequence[_Box], columns: Sequence[_Column], levels: Sequence[float]) -> list[Point]:
    """A column's nodes take its lanes in turn, so that few edges pass behind one."""
    by_position = {column.position: column for column in columns}
    places, taken = dict[int, Point](), Counter[int | None]()
    for index, box in sorted(enumerate(boxes), key=lambda pair: pair[1].level):
        column = by_position[box.node.position]
        x = column.left + column.width / 2
        if math.isfinite(box.level):
            x = column.left + _LANE * (taken[column.position] % round(column.width / _LANE) + 0.5)
            taken[column.position] += 1
        places[index] = (x, _ROW * levels.index(box.level))
    return [places[index] for index in range(len(boxes))]


def _draw_line(plot: Axes, source: Point, target: Point, share: float) -> None:
    start, end = (source[0], source[1] + _BOX_HEIGHT / 2), (target[0], target[1] - _BOX_HEIGHT / 2)
    bend = max(0.12, (end[1] - start[1]) / 2)
    path = Path([start, (start[0], start[1] + bend), (end[0], end[1] - bend), end], [Path.MOVETO, *[Path.CURVE4] * 3])
    look = {"color": _colour(share), "lw": _width(share), "alpha": 0.35 + 0.4 * abs(share) ** 0.5}
    plot.add_patch(PathPatch(path, fill=False, zorder=2, **look))


def _draw_box(plot: Axes, box: _Box, place: Point, strongest: float) -> None:
    (x, y), kind, title = place, box.node.kind, _fitted(" ".join(printable(box.title).split()))
    answer, word = kind == "logits", kind == "token"
    width = _text_width(title) if word else max(_BOX_WIDTH, 1.3 * _text_width(title)) if answer else _BOX_WIDTH
    tint = 0.08 + 0.4 * min(1.0, abs(box.score) / strongest)
    fill = _INK if answer else tuple(1 - tint * (1 - part) for part in to_rgb(_colour(box.score)))
    style = f"round,pad=0,rounding_size={_BOX_HEIGHT / 2 if kind == 'head' else 0.03}"
    outline = {"edgecolor": _INK if box.marked else _FAINT, "lw": 1.6 if box.marked else 0.5}
    corner = (x - width / 2, y - _BOX_HEIGHT / 2)
    plot.add_patch(FancyBboxPatch(corner, width, _BOX_HEIGHT, style, facecolor=fill, zorder=3, **outline))
    centred = {"ha": "center", "va": "center_baseline", "zorder": 4}
    look = (
        {"size": 9.5, "weight": "bold", "color": "white"} if answer else {"size": 7.5 if word else 6.8, "color": _INK}
    )
    plot.text(x, y + (0.055 if box.note else 0), title, **look, **centred)
    if box.note:
        plot.text(x, y - 0.072, box.note, size=5.5, color="#555555", **centred)


def _draw_frame(plot: Axes, columns: Sequence[_Column], levels: Sequence[float], boxes: Sequence[_Box]) -> None:
    boxed = {box.node.position for box in boxes if box.node.kind == "token" and box.node.group is None}
    used = {box.node.position for box in boxes if math.isfinite(box.level)}
    for column in columns:
        if column.position in used:
            plot.axvspan(column.left + 0.02, column.left + column.width - 0.02, color="#f5f5f5", lw=0, zorder=0)
        if column.position not in boxed:
            middle = column.left + column.width / 2
            plot.text(middle, 0, column.label, ha="center", va="center_baseline", size=7.5, color=_FAINT, zorder=1)
    numbered = [column for column in columns if column.position is not None]
    plot.set_xticks([x.left + x.width / 2 for x in numbered], [str(x.position) for x in numbered], size=6.5)
    rows = {_ROW * row: str(int(level)) for row, level in enumerate(levels) if math.isfinite(level)}
    plot.set_yticks(list(rows), list(rows.values()), size=7.5)
    plot.set_ylabel("layer", size=8, color=_FAINT)
    plot.tick_params(length=0, labelcolor=_FAINT)
    plot.spines[:].set_visible(False)


def _draw_legend(plot: Axes, result: ProbeResult, reach: float, counted: str, marked: bool) -> None:
    graph = graph_of(result)
    weight = result.description.quantity(graph.weight)
    keys: list[Line2D | Patch] = [
        Line2D([], [], color=_colour(share), lw=_width(share), alpha=0.7, label=f"{share * reach:+.2g}")
        for share in (1, 0.25, -0.25, -1)
    ]
    if marked:
        keys.append(Patch(facecolor="white", edgecolor=_INK, lw=1.6, label=graph.marks))
    title = f"{weight.title}, in {weight.units} ({counted})" if weight.units else f"{weight.title} ({counted})"
    below = plot.transAxes + ScaledTranslation(0, -0.2, plot.figure.dpi_scale_trans)
    look = {"ncols": len(keys), "frameon": False, "fontsize": 7.5, "title_fontsize": 7.5}
    plot.legend(handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, title=title, **look)


def _fitted(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"


def _text_width(text: str) -> float:
    return _LETTER * len(text) + 0.12


def _colour(score: float) -> str:
    return POSITIVE if score >= 0 else NEGATIVE


def _width(share: float) -> float:
    return max(0.35, _WIDEST * abs(share))
