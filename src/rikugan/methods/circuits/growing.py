"""Growing a circuit by what it still lacks, in stages that each start from a run of the circuit so far.

EAP's scores are slopes at the whole model, so they miss edges that matter only once others are gone. Each stage here
runs the circuit with the other edges turned down rather than off, and takes each pair's slope J along every edge.
With r = S_clean − S_run, an edge's strength is cov(r, J) + |mean r| |mean J| over the pairs.
Strong edges are added from both signs in turn, so that their predicted effects make up the mean shortfall. A stage
costs about three steps of EAP-IG.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.engine.runs import Cancel
from rikugan.methods.circuits.batches import CaseRow, PairBatch, PassCounter, over_batches, tokens_at_once
from rikugan.methods.circuits.graph import Graph
from rikugan.methods.circuits.passes import Links, Restricted, Trace
from rikugan.methods.circuits.selection import Ranking, ranked
from rikugan.methods.circuits.wiring import ResidualReader, Wiring
from rikugan.model.sites import Site

_SEED, _LAST = 0.003, 0.03
STAGES = 5
_FLOOR = 0.3
"""The share that an edge outside the circuit carries. At zero, a head that isn't in it yet would have no gradient."""
_REACH = 2.0
"""Slopes overstate what many edges do together, so a stage aims this many shortfalls ahead."""


class _Weighted(Restricted):
    """A restricted pass with a weight on every edge, and the metric's slope along each weight.

    Every input's stream is a leaf, so the chain rule is applied here, one sublayer at a time from the last.
    """

    def __init__(self, wiring: Wiring, cancel: Cancel, corrupt: Trace, weights: Tensor) -> None:
        graph = wiring.graph
        matrix = torch.zeros(len(graph.inputs), wiring.logits.n_sources).index_put((graph.input, graph.source), weights)
        super().__init__(wiring, cancel, corrupt, Links(torch.arange(matrix.shape[1]), matrix))
        self._leaves: list[tuple[ResidualReader, Tensor]] = []
        self._sublayers: list[tuple[slice | None, Tensor, list[tuple[ResidualReader, Tensor]]]] = []

    def slopes(self, score: Tensor) -> Tensor:
        """[row, edge]"""
        changes, onward = self._changes.flatten(2), torch.zeros_like(self._changes)
        found = changes.new_zeros(changes.shape[1], self.wiring.graph.n_edges)
        for place, output, leaves in [(None, score, self._leaves), *reversed(self._sublayers)]:
            above = None if place is None else onward[place].to(output).view(output.shape)
            gradients = torch.autograd.grad(output, [leaf for _, leaf in leaves], above, materialize_grads=True)
            for (reader, _), gradient in zip(leaves, gradients, strict=True):
                gradient, n = gradient.to(changes).flatten(2), reader.n_sources
                weights = self._links.matrix[reader.inputs.start : reader.inputs.stop, :n].to(changes)
                onward[:n].flatten(1).addmm_(weights.T, gradient.flatten(1))
                dots = gradient.transpose(0, 1) @ changes[:n].permute(1, 2, 0)
                found[:, self.wiring.graph.edges_of(reader.inputs)] = dots.flatten(1)
        return found.float().cpu()

    def _kept(self, value: Tensor) -> Tensor:
        return value.clone() if self.wiring.binding.overwrites else value

    def _read(self, reader: ResidualReader, site: Site) -> tuple[Tensor, Tensor]:
        chosen, streams = super()._read(reader, site)
        self._leaves.append((reader, streams.requires_grad_()))
        return chosen, streams

    def _note(self, place: slice, change: Tensor) -> None:
        super()._note(place, change.detach())
        if self._leaves:
            self._sublayers.append((place, change, self._leaves))
            self._leaves = []


def _sizes(graph: Graph) -> list[int]:
    """The circuit that each stage starts from. The first is taken from the scores."""
    first, last = max(8, _SEED * graph.n_edges), max(64, _LAST * graph.n_edges)
    return [math.floor(first * (last / first) ** (stage / STAGES) + 1e-6) for stage in range(STAGES)]


def grown(wiring: Wiring, rows: Sequence[CaseRow], score: Tensor, tally: PassCounter, cancel: Cancel) -> Ranking:
    """Past the last stage, the order goes on as that stage would have."""
    graph, ranking = wiring.graph, ranked(wiring.graph, score, "connected")
    for size in _sizes(graph):
        kept = ranking.first(size)
        weights = torch.full((graph.n_edges,), _FLOOR).index_fill(0, kept, 1)
        order = _after(kept, *_measured(wiring, rows, weights, tally, cancel))
        earlier, ranking = ranking, ranked(graph, len(order) - order.argsort(), "connected")
        ranking.order[: len(kept)], ranking.joins[kept] = kept, earlier.joins[kept]
    return ranking


def _measured(
    wiring: Wiring, rows: Sequence[CaseRow], weights: Tensor, tally: PassCounter, cancel: Cancel
) -> tuple[Tensor, Tensor]:
    """Each pair's slopes [example, edge], and how far its score falls short of the clean one."""
    binding, n = wiring.binding, 1 + max(row.example for row in rows)
    slopes, shortfall = torch.zeros(n, len(weights)), torch.zeros(n)

    def work(batch: PairBatch) -> tuple[Tensor, Tensor]:
        with binding.using():
            run = _Weighted(wiring, cancel, batch.corrupt, weights)
            with binding.using(grad=True):
                score = batch.score(run.final(batch.feed(), grad=True))[0]
                total = score.sum()
            found = run.slopes(total)
        batch.require_finite(found, "gradient")
        return found, batch.clean_score - score.detach()

    tokens = tokens_at_once(wiring, rows, grad=True, split=True)
    for numbers, (found, short) in over_batches(wiring, rows, tokens, work, tally, cancel):
        slopes.index_add_(0, numbers, found)
        shortfall.index_add_(0, numbers, short)
        tally(len(numbers), "growing the circuit")
    return slopes, shortfall


def _after(kept: Tensor, slopes: Tensor, shortfall: Tensor) -> Tensor:
    """All edges in order, `kept` first. Each of the rest is the strongest of the sign that the running total needs."""
    mean, lack = slopes.mean(0).double().index_fill(0, kept, 0), shortfall.mean()
    strength = ((shortfall - lack) @ slopes / len(slopes) + lack.abs() * mean.abs()).index_fill(0, kept, -torch.inf)
    rest = strength.argsort(descending=True, stable=True)[: len(mean) - len(kept)]
    up, down = mean[rest].clamp(min=0), -mean[rest].clamp(max=0)
    due = torch.where(up > 0, up.cumsum(0) - up / 2 - _REACH * lack, down.cumsum(0) - down / 2)
    return torch.cat([kept, rest[due.masked_fill(up == down, torch.inf).argsort(stable=True)]])
