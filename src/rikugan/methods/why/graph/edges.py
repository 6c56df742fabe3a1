"""Direct edges: a source's activation × the target's linearised gradient, with every stop in place.

A direct path runs through the stream and through frozen attention. It crosses no neuron, and no head that is a node.
So for each target: activation = edges from parts + input tokens + parts outside the graph + position 0 + biases.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.engine.linear.passes import Pulled
from rikugan.engine.passes.copying import to_host
from rikugan.methods.why.asked_part import with_own_bias
from rikugan.methods.why.graph.kinds import NodeKind, NodeTarget, kind_of
from rikugan.methods.why.graph.trace import GraphTrace
from rikugan.views.why_schema import WhyPart


@dataclass(frozen=True)
class DirectEdges:
    """On the CPU, in each target's own units. The targets are the parts, in their order, and then the answer."""

    activation: Tensor
    """[target]"""
    slope: Tensor
    """[target]: from its units to the answer's."""
    from_parts: Tensor
    """[target, part]"""
    from_tokens: Tensor
    """[target, pos], with zeros at position 0 if that is never shown."""
    outside: Tensor
    """[target]: from the parts that are no nodes."""
    outside_size: Tensor
    """[target]: the same in magnitude, where the rest of one MLP at one token counts as one source."""
    sink: Tensor
    """[target]: from position 0."""
    bias: Tensor
    """[target]"""


def direct_edges(trace: GraphTrace, kinds: Sequence[NodeKind], parts: Sequence[WhyPart]) -> DirectEdges:
    """`parts` are no tokens, and cost the least in forward order."""
    answer = with_own_bias(trace.subject, trace.run, trace.value_of(trace.answer))
    targets = [kind_of(part, kinds).target(trace, part) for part in parts]
    targets.append(NodeTarget(trace.answer, answer, torch.ones_like(answer)))
    seeded = [each.activation if each.seed is None else trace.value_of(each.seed) for each in targets]
    numbers = to_host([x for each, own in zip(targets, seeded, strict=True) for x in (*each[1:], own)])
    activation, slope, reached = torch.stack(numbers).view(-1, 3).unbind(1)

    own = [[part for part in parts if part.kind in kind.names] for kind in kinds]
    stops = {site: x for kind, its in zip(kinds, own, strict=True) for site, x in kind.stops(trace, its).items()}
    wanted = list(dict.fromkeys(site for kind in kinds for site in kind.sites))
    rows = [row for row, each in enumerate(targets) if each.seed is not None]
    seeds = [[each.seed] for each in targets if each.seed is not None]
    detours = {site: way for kind in kinds for site, way in kind.detours(trace).items()}
    pulled = trace.pull(seeds, wanted, stops, lambda pulled: _read(trace, kinds, own, parts, pulled), detours)
    if not all(x.isfinite().all() for x in (activation, slope, *pulled)):
        raise NumericalError("The model's gradients aren't finite on this input, so its graph can't be made.")
    edges, tokens, outside, size, sink, bias = (
        x.new_zeros(len(targets), *x.shape[1:]).index_copy_(0, torch.tensor(rows), x) for x in pulled
    )
    return DirectEdges(activation, slope, edges, tokens, outside, size, sink, bias + activation - reached)


def _read(
    trace: GraphTrace,
    kinds: Sequence[NodeKind],
    own: Sequence[Sequence[WhyPart]],
    parts: Sequence[WhyPart],
    pulled: Pulled,
) -> list[Tensor]:
    tokens, first = pulled.tokens.clone(), trace.subject.first_blamed
    edges, rest, bias = dict[WhyPart, Tensor](), [torch.zeros_like(tokens)], pulled.bias
    for kind, its in zip(kinds, own, strict=True):
        inflow = kind.read(trace, its, pulled.gradients)
        edges |= zip(its, inflow.edges, strict=True)
        rest += [x.to(tokens.device) for x in inflow.rest]
        bias = sum((x.to(tokens.device) for x in inflow.constants), bias)
    left = torch.stack(rest, 1)
    n_unshown = trace.subject.first_shown
    sink = tokens[:, :n_unshown].sum(1) + left[..., :first].sum((1, 2))
    tokens[:, :n_unshown].zero_()
    matrix = torch.cat([tokens[:, :0], *(edges[part].to(tokens.device)[:, None] for part in parts)], 1)
    return [matrix, tokens, left[..., first:].sum((1, 2)), left[..., first:].abs().sum((1, 2)), sink, bias]
