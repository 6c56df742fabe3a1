"""What a head read, and what made it look there.

With s its scores, what is attributed is the margin s[k] − Σ w[j] s[j], where w is the pattern over the other keys. That
has the gradient of the log-odds of key k among them. Position 0 is no rival, since a head rests there when it has
nothing to read. The margin is linear in the query and linear in the keys, so it is pulled back once through each, as
far as the heads, neurons and tokens that wrote to the stream there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.engine.linear.passes import Pulled
from rikugan.engine.passes.copying import to_host
from rikugan.methods.why.graph.trace import GraphTrace, Seed
from rikugan.methods.why.graph.units import cell_of
from rikugan.methods.why.parts import site_of
from rikugan.methods.why.scores import UNIT_KINDS, per_unit
from rikugan.model import attention, sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.views.why_schema import AttendedToken, HeadStory, ScoredPart, WhyPart

_TOKENS_READ = 6
_CAUSES = 6


def story_sites(shape: ModelShape) -> list[Site]:
    routed = [site.sibling(sites.MLP_IN) for site in shape.sites if site.kind == sites.ROUTER]
    routed = [site for site in routed if site in shape.sites]
    return [*(site for site in shape.sites if site.kind in (*UNIT_KINDS, sites.ROT_Q, sites.ROT_K, sites.V)), *routed]


def _key_head(shape: ModelShape, head: WhyPart) -> int:
    layer = shape.layers[head.layer or 0]
    return (head.index or 0) // (layer.n_heads // layer.n_kv_heads)


def scores_by_key(trace: GraphTrace, heads: Sequence[WhyPart]) -> dict[WhyPart, Tensor]:
    """[pos] for each head whose attention can be read: the part of its score that came from each token's value.

    Every pull stops at V, so heads that have different values share a row.
    """
    shape, values = trace.subject.binding.shape, trace.run.values
    heads = [head for head in heads if Site(head.layer, sites.V) in shape.sites]
    if not heads:
        return {}
    sharing: dict[tuple[Site, int], list[WhyPart]] = {}
    for head in heads:
        sharing.setdefault((Site(head.layer, sites.V), _key_head(shape, head)), []).append(head)
    rows: list[list[Seed]] = [[] for _ in range(max(map(len, sharing.values())))]
    for group in sharing.values():
        for row, head in zip(rows, group, strict=False):
            row.append(Seed(site_of(head), cell_of(head), trace.gradients[site_of(head)][cell_of(head)]))

    def read(pulled: Pulled) -> list[Tensor]:
        return [per_unit(site, pulled.gradients[site][:, :, at], values[site][:, at]) for site, at in sharing]

    wanted = list(dict.fromkeys(site for site, _ in sharing))
    found = zip(sharing.values(), trace.pull(rows, wanted, dict.fromkeys(wanted), read), strict=True)
    return {head: own for group, by_row in found for head, own in zip(group, by_row, strict=False)}


def stories_of(trace: GraphTrace, by_key: Mapping[WhyPart, Tensor]) -> dict[WhyPart, HeadStory]:
    """Of each head that read anything but position 0."""
    first = trace.subject.first_blamed
    read = {head: keys for head, scores in by_key.items() if (keys := _keys_read(scores, first))}
    if not read:
        return {}
    margins = [margin_seeds(trace, head, keys[0]) for head, keys in read.items()]
    patterns = to_host([pattern for pattern, *_ in margins])
    causes = _causes(trace, [seed for _, *seeds in margins for seed in seeds])
    return {
        head: HeadStory(
            read=[AttendedToken(position=at, weight=float(pattern[at]), score=float(by_key[head][at])) for at in keys],
            query_causes=query,
            key_causes=key,
        )
        for (head, keys), pattern, query, key in zip(read.items(), patterns, causes[::2], causes[1::2], strict=True)
    }


def _keys_read(scores: Tensor, first: int) -> list[int]:
    order = scores[first:].abs().argsort(descending=True, stable=True)[:_TOKENS_READ] + first
    return [at for at in order.tolist() if scores[at]]


def margin_seeds(trace: GraphTrace, head: WhyPart, key: int) -> tuple[Tensor, Seed, Seed]:
    """The head's row of its pattern [pos], and the margin of `key` as a seed at the query and as one at the keys."""
    shape, (position, index) = trace.subject.binding.shape, cell_of(head)
    square, rewrites = trace.run.square(head.layer or 0, range(index, index + 1), range(position, position + 1))
    stages, layer = square.stages(rewrites), square.layer
    query, keys = attention.widened(square.query[0, 0]), attention.widened(square.key[0])
    pattern = stages.pattern[0, 0]
    others = pattern.clone()
    others[key].zero_()
    first = trace.subject.first_blamed
    others[:first].mul_(~others[first:].any())
    weights = -(others / others.sum()).nan_to_num(0)
    weights[key].fill_(1)
    if layer.softcap is not None:
        weights *= (stages.raw[0, 0] / (keys @ query * layer.scale)).nan_to_num(1, 0, 0)
    weights *= layer.scale
    at_query = Seed(Site(head.layer, sites.ROT_Q), (position, index), weights @ keys)
    at_keys = Seed(Site(head.layer, sites.ROT_K), (slice(None), _key_head(shape, head)), weights[:, None] * query)
    return pattern, at_query, at_keys


def _causes(trace: GraphTrace, seeds: Sequence[Seed]) -> list[list[ScoredPart]]:
    """For each seed, the strongest of what the tokens and parts wrote to it straight through the stream.

    A unit is summed over the keys, so what it writes to all of them alike cancels. It is named at the token where it
    does the most.
    """
    shape, values, first = trace.subject.binding.shape, trace.run.values, trace.subject.first_blamed
    units = [site for site in shape.sites if site.kind in UNIT_KINDS]

    def strongest(site: Site, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cells = per_unit(site, gradient, values[site])[:, first:]
        indices = cells.sum(1).abs().topk(min(_CAUSES, cells.shape[2])).indices
        cells = cells.take_along_dim(indices[:, None], 2)
        return cells.sum(1), (cells * cells.sum(1, keepdim=True)).argmax(1) + first, indices

    def read(pulled: Pulled) -> list[Tensor]:
        return [pulled.tokens, *(x for site in units for x in strongest(site, pulled.gradients[site]))]

    stops = dict.fromkeys(site for site in story_sites(shape) if site.kind in (sites.Z, sites.MLP_POST, sites.MLP_IN))
    tokens, *tops = trace.pull([[seed] for seed in seeds], units, stops, read)
    tokens[:, : trace.subject.first_shown] = 0
    places = torch.arange(tokens.shape[1]).expand_as(tokens)
    scores, positions, indices = (torch.cat([x, *tops[n::3]], 1) for n, x in enumerate((tokens, places, places)))
    columns: list[dict[str, Any]] = [{"kind": "token"}] * tokens.shape[1]
    for site, own in zip(units, tops[::3], strict=True):
        columns += [{"kind": UNIT_KINDS[site.kind], "layer": site.layer}] * own.shape[1]

    def cause(row: int, column: int) -> ScoredPart:
        index = int(indices[row, column]) if "layer" in columns[column] else None
        part = WhyPart(**columns[column], index=index, position=int(positions[row, column]))
        return ScoredPart(part=part, score=float(scores[row, column]))

    best = scores.abs().topk(min(_CAUSES, scores.shape[1])).indices.tolist()
    return [[cause(row, column) for column in own if scores[row, column]] for row, own in enumerate(best)]
