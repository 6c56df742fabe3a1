"""Making a why's graph: one linearised pass, the choice of nodes, their edges, and the heads' stories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.errors import at_least
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.core.results.graphs import drawing_order
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.why.graph.choosing import chosen_parts, chosen_tokens
from rikugan.methods.why.graph.edges import DirectEdges, direct_edges
from rikugan.methods.why.graph.kinds import NodeKind
from rikugan.methods.why.graph.stories import scores_by_key, stories_of, story_sites
from rikugan.methods.why.graph.trace import traced
from rikugan.methods.why.graph.units import own_kinds
from rikugan.methods.why.subject import Subject
from rikugan.views.why_schema import HeadStory, WhyDiagram, WhyEdge, WhyNode, WhyPart

MOST_NODES = 500


@dataclass(frozen=True)
class BuiltGraph:
    diagram: WhyDiagram
    """With every edge."""
    accounts: dict[str, Tensor]
    """[node] each: "outside", "sink" and "bias", which with its edges sum to a node's activation. NaN for a token."""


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
    kinds = own_kinds(shape) if kinds is None else kinds
    culprits = [part for part in culprits if any(part.kind in kind.names for kind in kinds)]
    watched = dict.fromkeys([*(site for kind in kinds for site in kind.sites), *story_sites(shape)])
    with reporting(progress, "Graph") as report, traced(subject, watched, cancel) as trace:
        report(Progress(1, 4, "choosing nodes"))
        candidates = [each for kind in kinds for each in kind.candidates(trace, 2 * count)]
        heads = [part for part in (*culprits, *(each.part for each in candidates if each.score > 0)) if _is_head(part)]
        against = sorted((each for each in candidates if each.score < 0), key=lambda each: each.score)[:count]
        by_key = scores_by_key(trace, list(dict.fromkeys([*heads, *filter(_is_head, (x.part for x in against))])))
        parts = chosen_parts(culprits, candidates, by_key, count, subject.rows)
        report(Progress(2, 4, "finding edges"))
        found = direct_edges(trace, kinds, parts)
        report(Progress(3, 4, "following the heads"))
        stories = stories_of(trace, {part: by_key[part] for part in parts if part in by_key})
        (token_scores,) = to_host([trace.token_scores])
    answer = WhyPart(kind="answer", position=subject.rows[-1])
    return _assembled([*parts, answer], found, token_scores, culprits, stories)


def _is_head(part: WhyPart) -> bool:
    return part.kind == "head"


def _assembled(
    targets: Sequence[WhyPart],
    found: DirectEdges,
    token_scores: Tensor,
    culprits: Sequence[WhyPart],
    stories: Mapping[WhyPart, HeadStory],
) -> BuiltGraph:
    from_parts = torch.nn.functional.pad(found.from_parts, (0, 1))
    unfed = found.from_tokens.abs().amax(1) > from_parts.abs().amax(1)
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
