"""The part of a large result that is on show. Its size is bounded, and its ranking and range are of all the cells."""

from __future__ import annotations

import base64
import math
import threading
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache
from torch import Tensor

from rikugan.core.results.description import Quantity, SparseGraph
from rikugan.core.results.graphs import edges_at, inputs_of, weights_of
from rikugan.core.results.ranking import finite_range, largest, largest_in_boxes
from rikugan.core.results.result import ProbeResult
from rikugan.core.results.sheets import Sheet, sheet_of
from rikugan.core.results.slicing import examples_in
from rikugan.core.results.view import ResultView
from rikugan.server.probe.outline import MOST_IN_OUTLINE, packed, short_labels, tensor_data
from rikugan.server.probe.page_messages import (
    CellRequest,
    CellValues,
    CellWords,
    GraphPage,
    PageRequest,
    ResultPage,
    SheetPage,
)

_MOST_BOXES = 16_384
_WHOLE_ROWS = 128
"""So many rows are never pooled: every layer keeps its own."""
_MOST_ACROSS = 512
_WORD_COLUMNS = 48
_MOST_RANKED = 12
_MOST_EDGES = 500
_MOST_SHEETS = 16

_sheets = WeakKeyDictionary[ProbeResult, LRUCache[tuple[str, int | None], Sheet]]()
_lock = threading.Lock()


def page_of(result: ProbeResult, asked: PageRequest) -> ResultPage:
    description, example = result.description, _chosen(result, asked.example)
    quantity, graph, own = description.quantity(asked.quantity), description.graph, example or 0
    page = ResultPage(
        asked=asked,
        sheets={},
        graph=None,
        labels={},
        entries={axis: each.by_example[own] for axis, each in description.coordinates.items() if each.by_example},
        prompt=None,
    )
    if graph is not None and graph.weight == quantity.name:
        page.graph, own = _graph_page(result, graph, graph.opening if asked.size is None else asked.size), 0
    else:
        together = [each for each in _findings(result) if each.group == quantity.group] if quantity.group else []
        for each in together or [quantity]:
            sheet = _sheet(result, each, example)
            page.sheets[each.name], own = _sheet_page(result, sheet, asked.page), sheet.example or 0
            page.labels |= _long_labels(result, sheet)
    page.prompt = description.prompts[own] if own < len(description.prompts) else None
    return page


def cells_of(result: ProbeResult, asked: CellRequest) -> dict[str, CellValues]:
    """By name, for each finding that has the cell."""
    found = {}
    for quantity in _findings(result):
        axes = result.axes.get(quantity.tensor) or result.axes[quantity.mean or quantity.tensor]
        if set(axes) - {"example", *quantity.at} != set(asked.cell):
            continue
        sheet, cells = _sheet(result, quantity, _chosen(result, asked.example)), torch.zeros(1, dtype=torch.long)
        for axis in sheet.axes:
            whole = axis.name == asked.along and len(axis.indices) <= MOST_IN_OUTLINE
            kept = [at for at, number in enumerate(axis.numbers) if whole or number == asked.cell[axis.name]]
            cells = (cells[:, None] * len(axis.indices) + torch.tensor(kept, dtype=torch.long)).flatten()
        found[quantity.name] = _values(result, sheet, cells)
    return found


def _findings(result: ProbeResult) -> list[Quantity]:
    graph = result.description.graph
    return [x for x in result.description.quantities if x.role == "finding" and not (graph and graph.weight == x.name)]


def _chosen(result: ProbeResult, example: int | None) -> int | None:
    """A choice that was saved may be of no example that there is."""
    count = examples_in(result)
    return example if example is not None and count > 1 and example < count else None


def _sheet(result: ProbeResult, quantity: Quantity, example: int | None) -> Sheet:
    """Kept while the result is, since each move of the selection reads it again."""
    with _lock:
        kept = _sheets.setdefault(result, LRUCache(_MOST_SHEETS))
        if (key := (quantity.model_dump_json(), example)) not in kept:
            kept[key] = sheet_of(result, quantity, ResultView(example=example))
        return kept[key]


def _long_labels(result: ProbeResult, sheet: Sheet) -> dict[str, list[str]]:
    """Those that the outline lacks, unless they only count."""
    named = {axis.name: result.labels.get(axis.name, []) for axis in sheet.axes if not axis.entries.tokens}
    long = {axis: names for axis, names in named.items() if len(names) > MOST_IN_OUTLINE}
    return {axis: short_labels(names) for axis, names in long.items() if names != list(map(str, range(len(names))))}


def _sheet_page(result: ProbeResult, sheet: Sheet, page: int) -> SheetPage:
    width = sheet.values.shape[-1] if sheet.axes else 1
    grid = sheet.values.reshape(math.prod(sheet.values.shape[:-1]), width)
    worded = result.description.words is not None and len(sheet.axes) > 1
    stop = max(width - page * _WORD_COLUMNS, min(width, _WORD_COLUMNS)) if worded else width
    first = max(0, stop - _WORD_COLUMNS) if worded else 0
    box, boxes = (1, 1), torch.zeros(0, dtype=torch.long)
    if grid.numel():
        box = _box(len(grid), stop - first, painted=sheet.quantity.over is not None and len(sheet.axes) == 1)
        inside = largest_in_boxes(grid[:, first:stop], box).flatten()
        boxes = inside // (stop - first) * width + first + inside % (stop - first)
    ordinary = sheet.values
    if any(axis.entries.sinks for axis in sheet.axes):
        ordinary = ordinary.masked_fill(sheet.sinks, math.nan)
    top, (least, most) = _top(sheet, ordinary), finite_range(ordinary) or (0, 0)
    return SheetPage(
        known=_values(result, sheet, torch.cat([boxes, top])),
        row_group=box[0],
        column_group=box[1],
        first=first,
        stop=stop,
        top=top.tolist(),
        least=least,
        most=most,
        gaps=bool(grid.isnan().any()),
        rounding="rounded" in sheet.marks and bool(sheet.marks["rounded"].any()),
    )


def _box(rows: int, columns: int, painted: bool) -> tuple[int, int]:
    """Values that are painted on their tokens are never pooled."""
    if painted or rows * columns <= _MOST_BOXES:
        return 1, 1
    row_group = math.ceil(rows / max(_WHOLE_ROWS, _MOST_BOXES // columns))
    return row_group, math.ceil(columns / min(_MOST_ACROSS, _MOST_BOXES // math.ceil(rows / row_group)))


def _top(sheet: Sheet, ordinary: Tensor) -> Tensor:
    """As the page ranks a small result: no zeros or infinities, and a raw score by its distance from the median."""
    if ordinary.isinf().any():
        ordinary = ordinary.nan_to_num(math.nan, math.nan, math.nan)
    if sheet.quantity.scale == "spread" and ordinary.numel():
        ordinary = ordinary + (-ordinary).nanmedian()
    cells = largest(ordinary, _MOST_RANKED)
    return cells[torch.take(ordinary, cells) != 0]


def _values(result: ProbeResult, sheet: Sheet, cells: Tensor) -> CellValues:
    marks = dict(sheet.marks)
    if "low" in marks and marks["low"].isnan().all():
        del marks["low"], marks["high"]
    if examples_in(result) == 1:
        marks.pop("significant", None)
    return CellValues(
        cells=base64.b64encode(cells.numpy().astype("<u4").tobytes()).decode(),
        values=packed(torch.take(sheet.values, cells)),
        marks={name: packed(torch.take(mark, cells)) for name, mark in marks.items()},
        words=_words(result, sheet, cells),
    )


def _words(result: ProbeResult, sheet: Sheet, cells: Tensor) -> CellWords | None:
    if (words := result.description.words) is None:
        return None
    ids, scores = (_sheet(result, Quantity(name=name, title=""), sheet.example) for name in (words.ids, words.scores))
    if [axis.name for axis in ids.axes[:-1]] != [axis.name for axis in sheet.axes]:
        return None
    own, scored = (each.values.reshape(-1, each.values.shape[-1])[cells] for each in (ids, scores))
    used = map(str, own.unique().long().tolist())
    return CellWords(
        ids=tensor_data(own, ("cell", "rank")),
        scores=tensor_data(scored, ("cell", "rank")),
        vocabulary={token: words.vocabulary[token] for token in used if token in words.vocabulary},
    )


def _graph_page(result: ProbeResult, graph: SparseGraph, size: int) -> GraphPage:
    """Only the nodes and inputs that its edges touch are kept, and they are numbered anew."""
    weight, total = result.description.quantity(graph.weight), len(weights_of(result))
    edges = edges_at(result, size, _MOST_EDGES)
    count = min(size, total) if graph.joins is None else int((result[graph.joins] <= size).sum())
    ends, targets = result[graph.target][edges].unique(return_inverse=True)
    every, sources = inputs_of(graph), result[graph.source][edges].tolist()
    inputs = [every[end] for end in ends.tolist()]
    places = {old: new for new, old in enumerate(sorted({*sources, *(x for each in inputs for x in each.nodes)}))}
    names = [weight.tensor, *((weight.interval.low, weight.interval.high) if weight.interval else ())]
    tensors = {name: result[name][edges] for name in names if name in result.tensors}
    tensors |= {graph.source: torch.tensor([places[source] for source in sources]), graph.target: targets}
    kept = {
        "nodes": [graph.nodes[old] for old in places],
        "inputs": [each.model_copy(update={"nodes": [places[x] for x in each.nodes]}) for each in inputs],
        "joins": None,
    }
    return GraphPage(
        graph=graph.model_copy(update=kept),
        tensors={name: tensor_data(tensor, result.axes[graph.source]) for name, tensor in tensors.items()},
        count=count,
        total=total,
    )
