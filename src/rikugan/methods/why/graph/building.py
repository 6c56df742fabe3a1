"""Making a why's graph: one linearised pass, the choice of nodes, their edges, and the heads' stories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rikugan.core.errors import at_least
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.core.results.description import Notice
from rikugan.core.results.graphs import drawing_order
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.why.features.coders import covered_sites
from rikugan.methods.why.features.nodes import FeatureNodes
from rikugan.methods.why.graph.choosing import chosen_parts, chosen_tokens
from rikugan.methods.why.graph.edges import DirectEdges, direct_edges
from rikugan.methods.why.graph.kinds import NodeKind
from rikugan.methods.why.graph.stories import scores_by_key, stories_of, story_sites
from rikugan.methods.why.graph.trace import traced
from rikugan.methods.why.graph.units import own_kinds
from rikugan.methods.why.subject import Subject
from rikugan.model import sites
from rikugan.views.why_schema import HeadStory, WhyDiagram, WhyEdge, WhyNode, WhyPart

MOST_NODES = 500
_CANDIDATES_FOR_A_NODE = 20
_FED_BY_A_TOKEN = 0.25
"""The share of a node's activation that brings a token into the graph."""


@dataclass(frozen=True)
class BuiltGraph:
    diagram: WhyDiagram
    """With every edge."""
    accounts: dict[str, Tensor]
    """[node] each: "outside", "sink" and "bias", which with its edges sum to a node's activation. NaN for a token."""
    notices: Sequence[Notice] = ()


def node_kinds(subject: Subject, *, heads: bool = True) -> list[NodeKind]:
    shape, coders = subject.binding.shape, subject.coders
    without = covered_sites(shape, coders) | {site for site in shape.sites if site.kind == sites.Z and not heads}
    return [*own_kinds(shape, without), *([FeatureNodes(coders)] if coders else [])]


def build_graph(
    subject: Subject,
    culprits: Sequence[WhyPart],
    count: int,
    kinds: Sequence[NodeKind] | None = None,
    *,
    progress: Reporting = False,
    cancel: Cancel = None,
) -> BuiltGraph:
    count, shape = at_least(count, 1, "nodes", MOST_NODES), subject.binding.shape
    kinds = node_kinds(subject) if kinds is None else kinds
    culprits = [part for part in culprits if any(kind.can_hold(part) for kind in kinds)]
    scored = dict.fromkeys(site for kind in kinds for site in kind.sites)
    answered_at = subject.answered_at if subject.part is None else [subject.part.position]
    with reporting(progress, "Graph") as report, traced(subject, scored, cancel, others=story_sites(shape)) as trace:
        report(Progress(1, 4, "choosing nodes"))
        token_scores = to_host([trace.token_scores])[0].clone()
        token_scores[: subject.first_shown] = 0
        candidates = [each for kind in kinds for each in kind.candidates(trace, _CANDIDATES_FOR_A_NODE * count)]
        heads = sorted((each for each in candidates if each.part.kind == "head"), key=lambda each: -abs(each.score))
        read = [*(part for part in culprits if part.kind == "head"), *(each.part for each in heads[: 2 * count])]
        by_key = scores_by_key(trace, list(dict.fromkeys(read)))
        candidates = [*heads[: 2 * count], *(each for each in candidates if each.part.kind != "head")]
        parts = chosen_parts(culprits, candidates, by_key, token_scores, count, answered_at, subject.first_shown)
        report(Progress(2, 4, "finding edges"))
        found = direct_edges(trace, kinds, parts)
        report(Progress(3, 4, "following the heads"))
        stories = stories_of(trace, {part: by_key[part] for part in parts if part in by_key})
    answer = WhyPart(kind="answer", position=answered_at[-1])
    text = f"It has {len(parts)} parts and not {count}, to hold {len(culprits)} culprits and still show the heads."
    notices = [Notice(code="more_nodes", text=text)] if len(parts) > count else []
    return replace(_assembled([*parts, answer], found, token_scores, culprits, stories), notices=notices)


def _assembled(
    targets: Sequence[WhyPart],
    found: DirectEdges,
    token_scores: Tensor,
    culprits: Sequence[WhyPart],
    stories: Mapping[WhyPart, HeadStory],
) -> BuiltGraph:
    from_parts = torch.nn.functional.pad(found.from_parts, (0, 1))
    from_one_token = found.from_tokens.abs().amax(1)
    unfed = ~from_parts.any(1) | (from_one_token > _FED_BY_A_TOKEN * found.activation.abs())
    positions = chosen_tokens(token_scores, found.from_tokens * found.slope[:, None], unfed, len(targets) - 1)
    weights = torch.cat([found.from_tokens[:, positions], from_parts], 1)
    other_tokens = found.from_tokens.index_fill(1, torch.tensor(positions, dtype=torch.long), 0)
    missing = found.outside_size + other_tokens.abs().sum(1)
    whole = missing + weights.abs().sum(1)

    tokens = [WhyPart(kind="token", position=at) for at in positions]
    nodes = [WhyNode(id=part.name, part=part, score=float(token_scores[part.position])) for part in tokens]
    nodes += [
        WhyNode(
            id=part.name,
            part=part,
            score=float(found.activation[row] * found.slope[row]),
            activation=float(found.activation[row]),
            culprit=part in culprits,
            unexplained=float(missing[row] / whole[row]) if whole[row] else None,
            story=stories.get(part),
        )
        for row, part in enumerate(targets)
    ]
    edges, drawn = _edges(nodes, weights, found.slope)
    total = float(whole @ found.slope.abs())
    unexplained = float(missing @ found.slope.abs()) / total if total else 1.0
    accounts = {"outside": found.outside + other_tokens.sum(1), "sink": found.sink, "bias": found.bias}
    accounts = {name: torch.nn.functional.pad(x, (len(tokens), 0), value=torch.nan) for name, x in accounts.items()}
    return BuiltGraph(WhyDiagram(nodes=nodes, edges=edges, drawn=drawn, unexplained=unexplained), accounts)


def _edges(nodes: Sequence[WhyNode], weights: Tensor, slope: Tensor) -> tuple[list[WhyEdge], int]:
    """From weights [target, node], where the targets are the last nodes."""
    rows, sources = weights.nonzero(as_tuple=True)
    own, targets = weights[rows, sources], rows + len(nodes) - len(weights)
    effects = own * slope[rows]
    order, drawn = drawing_order(sources, targets, effects)
    columns = (x[order].tolist() for x in (sources, targets, own, effects))
    edges = [
        WhyEdge(source=nodes[source].id, target=nodes[target].id, weight=weight, effect=effect)
        for source, target, weight, effect in zip(*columns, strict=True)
    ]
    return edges, drawn
