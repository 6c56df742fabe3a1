"""The model's own kinds of node: neurons, heads and experts.

A neuron's activation is its value. A head or an expert writes a vector, so its activation is the part of that vector
that lies along the answer's gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor

from rikugan.engine.linear.mode import Linearising
from rikugan.engine.linear.reading import Detours, Stops
from rikugan.engine.passes.copying import to_host
from rikugan.methods.why.graph.kinds import Inflow, NodeKind, NodeTarget
from rikugan.methods.why.graph.trace import GraphTrace, Seed
from rikugan.methods.why.parts import site_of
from rikugan.methods.why.scores import UNIT_KINDS, per_unit
from rikugan.model import sites
from rikugan.model.experts.mixture import expert_output
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.views.why_schema import PartKind, ScoredPart, WhyPart


def own_kinds(shape: ModelShape, without: Collection[Site] = ()) -> list[NodeKind]:
    """The units at the sites `without` are no nodes, and direct paths run through them."""
    kinds = (HeadNodes(shape, without), NeuronNodes(shape, without), ExpertNodes(shape, without))
    return [kind for kind in kinds if kind.sites]


def cell_of(part: WhyPart) -> tuple[int, int]:
    return part.position, part.index or 0


class _UnitNodes:
    site_kind: ClassVar[str]

    def __init__(self, shape: ModelShape, without: Collection[Site] = ()) -> None:
        self.names = (UNIT_KINDS[self.site_kind],)
        self.unit_sites = [site for site in shape.sites if site.kind == self.site_kind and site not in without]
        self.sites = self.unit_sites

    def detours(self, trace: GraphTrace) -> Detours:
        return {}

    def can_hold(self, part: WhyPart) -> bool:
        return part.kind in self.names and site_of(part) in self.unit_sites

    def candidates(self, trace: GraphTrace, count: int) -> list[ScoredPart]:
        first, values, tops = trace.subject.first_blamed, trace.run.values, list[Tensor]()
        for site in self.unit_sites:
            flat = per_unit(site, trace.gradients[site], values[site])[first:].flatten()
            places = flat.abs().topk(min(count, len(flat))).indices
            tops += [flat[places], places]
        tops = to_host(tops)
        owners = [site for site, own in zip(self.unit_sites, tops[::2], strict=True) for _ in range(len(own))]
        scores, places = torch.cat(tops[::2]), torch.cat(tops[1::2])
        found, kind = [], cast(PartKind, self.names[0])
        for at in scores.abs().topk(min(count, int(scores.count_nonzero()))).indices.tolist():
            position, index = divmod(int(places[at]), values[owners[at]].shape[1])
            part = WhyPart(kind=kind, layer=owners[at].layer, position=first + position, index=index)
            found.append(ScoredPart(part=part, score=float(scores[at])))
        return found

    def _edges(self, trace: GraphTrace, parts: Sequence[WhyPart], gradients: Mapping[Site, Tensor]) -> list[Tensor]:
        cells = [(site_of(part), cell_of(part)) for part in parts]
        return [per_unit(site, gradients[site][:, *cell], trace.run.values[site][cell]) for site, cell in cells]

    def _rest(self, site: Site, whole: Tensor, parts: Sequence[WhyPart], edges: Sequence[Tensor]) -> Tensor:
        for part, edge in zip(parts, edges, strict=True):
            if part.layer == site.layer:
                whole[:, part.position].sub_(edge)
        return whole


class NeuronNodes(_UnitNodes):
    site_kind = sites.MLP_POST

    def target(self, trace: GraphTrace, part: WhyPart) -> NodeTarget:
        site, cell = site_of(part), cell_of(part)
        activation = trace.run.values[site][cell].float()
        seed = Seed(site, cell, torch.ones_like(activation))
        return NodeTarget(seed, activation, trace.gradients[site][cell].float())

    def stops(self, trace: GraphTrace, parts: Sequence[WhyPart]) -> Stops:
        return dict.fromkeys(self.sites)

    def read(self, trace: GraphTrace, parts: Sequence[WhyPart], gradients: Mapping[Site, Tensor]) -> Inflow:
        edges = self._edges(trace, parts, gradients)
        sums = {site: _summed(gradients[site], trace.run.values[site]) for site in self.sites}
        return Inflow(edges, [self._rest(site, whole, parts, edges) for site, whole in sums.items()])


class HeadNodes(_UnitNodes):
    """A head that is no node lets everything through, as a part of the edges that cross it."""

    site_kind = sites.Z

    def target(self, trace: GraphTrace, part: WhyPart) -> NodeTarget:
        site, cell = site_of(part), cell_of(part)
        direction, slope = _unit_and_length(trace.gradients[site][cell])
        seed = Seed(site, cell, direction)
        return NodeTarget(seed, trace.value_of(seed), slope)

    def stops(self, trace: GraphTrace, parts: Sequence[WhyPart]) -> Stops:
        masks = {site: trace.run.values[site][..., :1] for site in map(site_of, parts)}
        masks = {site: torch.zeros_like(like, dtype=torch.bool) for site, like in masks.items()}
        for part in parts:
            masks[site_of(part)][cell_of(part)].fill_(True)
        return masks

    def read(self, trace: GraphTrace, parts: Sequence[WhyPart], gradients: Mapping[Site, Tensor]) -> Inflow:
        return Inflow(self._edges(trace, parts, gradients))


class ExpertNodes(_UnitNodes):
    """An expert's output is no site, so its seed is at the MLP's input, and comes from running it on that token."""

    site_kind = sites.ROUTER

    def __init__(self, shape: ModelShape, without: Collection[Site] = ()) -> None:
        super().__init__(shape, [*without, *(site for site in shape.sites if not _has_one_input(shape, site))])
        kinds = (sites.ROUTER, sites.MLP_IN, sites.MLP_OUT)
        self.sites = [site.sibling(kind) for site in self.unit_sites for kind in kinds]

    def target(self, trace: GraphTrace, part: WhyPart) -> NodeTarget:
        site, cell = site_of(part), cell_of(part)
        direction, slope = _unit_and_length(trace.gradients[site.sibling(sites.MLP_OUT)][part.position])
        score = per_unit(site, trace.gradients[site][cell], trace.run.values[site][cell])
        activation = (score / slope).nan_to_num(0, 0, 0)
        return NodeTarget(expert_seed(trace, part, direction, activation), activation, slope)

    def stops(self, trace: GraphTrace, parts: Sequence[WhyPart]) -> Stops:
        return dict.fromkeys(site.sibling(sites.MLP_IN) for site in self.unit_sites)

    def read(self, trace: GraphTrace, parts: Sequence[WhyPart], gradients: Mapping[Site, Tensor]) -> Inflow:
        edges, rest, constants = self._edges(trace, parts, gradients), [], []
        for site in self.unit_sites:
            ends = (site.sibling(kind) for kind in (sites.MLP_IN, sites.MLP_OUT))
            before, after = (_summed(gradients[end], trace.run.values[end]) for end in ends)
            constants.append((before - after).sum(1))  # an expert's biases are in its output, and the pass counts them
            rest.append(self._rest(site, after, parts, edges))
        return Inflow(edges, rest, constants)


def _has_one_input(shape: ModelShape, site: Site) -> bool:
    return site.sibling(sites.MLP_IN) in shape.sites


def expert_seed(trace: GraphTrace, part: WhyPart, direction: Tensor, activation: Tensor) -> Seed:
    """The linearised gradient, at the MLP's input, of what one expert writes along `direction`."""
    site, (position, index) = site_of(part), cell_of(part)
    block = trace.subject.binding.parts.blocks[part.layer or 0]
    stream = trace.run.values[site.sibling(sites.MLP_IN)][position : position + 1].clone().requires_grad_()
    weight = trace.run.values[site][position : position + 1, index]
    with Linearising():
        output = expert_output(block, index, stream, weight)
    written = (output.float() * direction).sum()
    (gradient,) = torch.autograd.grad(written, stream)
    multiplier = (activation / written.detach()).nan_to_num(0, 0, 0)  # between the experts and the stream
    return Seed(site.sibling(sites.MLP_IN), (position,), gradient[0].float() * multiplier)


def _unit_and_length(vector: Tensor) -> tuple[Tensor, Tensor]:
    length = vector.float().norm()
    return (vector.float() / length).nan_to_num(0), length


def _summed(gradient: Tensor, value: Tensor) -> Tensor:
    """[seed, pos, unit] by [pos, unit] -> [seed, pos]"""
    return (gradient.float() * value.float()).sum(-1)
