"""A result's sparse graph at a chosen size."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, at_least
from rikugan.core.results.description import GraphInput, ResultDescription, SparseGraph
from rikugan.core.results.ranking import largest

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult

_EDGES_FOR_A_NODE = 2.25


def graph_of(result: ProbeResult) -> SparseGraph:
    if result.description.graph is None:
        raise ArgumentError("count= chooses a graph's edges, and this result has no graph.")
    return result.description.graph


def weights_of(result: ProbeResult) -> Tensor:
    """[edge]"""
    return result[result.description.quantity(graph_of(result).weight).tensor]


def inputs_of(graph: SparseGraph) -> list[GraphInput]:
    """What `target` counts. In a graph without inputs, each node is its own."""
    nodes = () if graph.inputs else enumerate(graph.nodes)
    return graph.inputs or [GraphInput(name=node.name, kind="stream", nodes=[index]) for index, node in nodes]


def edges_at(result: ProbeResult, size: int, most: int | None = None) -> Tensor:
    """The indices of the edges of the largest subgraph that has at most `size`: the `most` strongest, in order."""
    graph, weights, size = graph_of(result), weights_of(result), at_least(size, 0, "count")
    if graph.joins is None:
        return _strongest(weights, size if most is None else min(size, most))
    kept = torch.nonzero(result[graph.joins] <= size).flatten()
    return kept[_strongest(weights[kept], len(kept) if most is None else most)]


def _strongest(weights: Tensor, count: int) -> Tensor:
    """An edge with no weight counts as one of 0."""
    return largest(weights.nan_to_num(0) if weights.isnan().any() else weights, min(count, len(weights)))


def drawing_order(source: Tensor, target: Tensor, weights: Tensor) -> tuple[Tensor, int]:
    """Edges' indices, those that keep it connected first, and how many are worth drawing.

    Those are each node's strongest in, its strongest out, and its strongest to any but the last node.
    """
    order = weights.abs().argsort(descending=True, stable=True)
    needed, ranks = torch.zeros_like(order, dtype=torch.bool), torch.arange(len(order))
    inner = ranks[target[order] != max(target.tolist(), default=0)]
    for ends, among in ((source, ranks), (target, ranks), (source, inner)):
        firsts = dict(zip(ends[order[among]].flip(0).tolist(), among.flip(0).tolist(), strict=True))
        needed[list(firsts.values())] = True
    usual = int(_EDGES_FOR_A_NODE * len(torch.cat([source, target]).unique()))
    return torch.cat([order[needed], order[~needed]]), min(len(order), max(usual, int(needed.sum())))


def subgraph(result: ProbeResult, size: int) -> ProbeResult:
    """The tensors that run along the edges, for those of `edges_at`, each labelled with its two ends."""
    graph, edges = graph_of(result), edges_at(result, size)
    axes, inputs = result.axes[graph.source], inputs_of(graph)
    tensors = {name: tensor[edges] for name, tensor in result.tensors.items() if result.axes[name] == axes}
    ends = zip(tensors[graph.source].tolist(), tensors[graph.target].tolist(), strict=True)
    labels = {axes[0]: [f"{graph.nodes[source].name}->{inputs[target].name}" for source, target in ends]}
    weight = result.description.quantity(graph.weight)
    others = [each for each in result.description.quantities if each is not weight]
    described = ResultDescription(quantities=[weight, *others])
    return replace(result, tensors=tensors, axes=dict.fromkeys(tensors, axes), labels=labels, description=described)
