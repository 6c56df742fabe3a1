"""A why's diagram as a result's tensors, metadata and description."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core.results.description import (
    FigureSpec,
    GraphNode,
    Notice,
    Quantity,
    ResultDescription,
    SparseGraph,
)
from rikugan.methods.descriptions.common import detail
from rikugan.methods.why.sentences import quoted
from rikugan.views.why_schema import WhyDiagram, WhyNode, WhyQuestion

_OWN_UNITS = "the node's own"


def graph_fields(
    diagram: WhyDiagram,
    question: WhyQuestion,
    tokens: Sequence[str],
    accounts: Mapping[str, Tensor],
    metadata: Mapping[str, Any],
    notices: Sequence[Notice],
) -> dict[str, Any]:
    """The arguments of a `ProbeResult`."""
    nodes, edges = diagram.nodes, diagram.edges
    rows = {node.id: row for row, node in enumerate(nodes)}
    by_edge = {
        end: torch.tensor([rows[getattr(x, end)] for x in edges], dtype=torch.long) for end in ("source", "target")
    }
    by_edge |= {name: torch.tensor([getattr(edge, name) for edge in edges]) for name in ("weight", "effect")}
    by_node = {name: _column(nodes, name) for name in ("score", "activation", "unexplained")} | dict(accounts)
    own = {"question": question.model_dump(), "diagram": diagram.model_dump(exclude={"edges"}, exclude_none=True)}
    return {
        "tensors": by_edge | by_node,
        "axes": dict.fromkeys(by_edge, ("edge",)) | dict.fromkeys(by_node, ("node",)),
        "labels": {"edge": [f"{edge.source}->{edge.target}" for edge in edges], "node": list(rows)},
        "metadata": {**metadata, **own, "method": "why.graph"},
        "description": _description(diagram, question, tokens, notices),
    }


def _column(nodes: Sequence[WhyNode], name: str) -> Tensor:
    return torch.tensor([torch.nan if (x := getattr(node, name)) is None else x for node in nodes])


def title_of(question: WhyQuestion) -> str:
    if question.part is not None:
        return f"Why is {question.part.name} active?"
    if not question.target_ids:
        return f"Why like {quoted(question.target)}?"
    rival = "" if question.against is None else f" and not {quoted(question.against, question.target)}"
    return f"Why {quoted(question.target, question.against)}{rival}?"


def caption_of(diagram: WhyDiagram) -> str:
    if not diagram.edges:
        return "The answer reads only position 0, which is never blamed."
    return f"{diagram.unexplained:.0%} of the nodes' input comes from parts outside the graph."


def words_of(node: WhyNode) -> list[str]:
    """Never words that are only noise."""
    if (reading := node.reading) is None:
        return []
    if reading.caption_from in ("attention", "examples"):
        return re.split("(?<=”), ", reading.caption)
    return [reading.label] if reading.label else [] if reading.noise else [word.strip() for word in reading.words]


def _node(node: WhyNode, question: WhyQuestion, group: str | None) -> GraphNode:
    part = node.part
    answer = question.target if question.part is None else question.part.name
    return GraphNode(
        name=node.id,
        kind="logits" if part.kind == "answer" else part.kind,
        layer=part.layer,
        index=part.index,
        position=part.position,
        words=[answer] if part.kind == "answer" else words_of(node),
        marked=node.culprit,
        group=group,
    )


def _description(
    diagram: WhyDiagram, question: WhyQuestion, tokens: Sequence[str], notices: Sequence[Notice]
) -> ResultDescription:
    groups = {name: group.name for group in diagram.groups for name in group.nodes}
    nodes = [_node(node, question, groups.get(node.id)) for node in diagram.nodes]
    graph = SparseGraph(
        nodes=nodes, weight="effect", opening=diagram.drawn, tokens=list(tokens), node_weight="score", marks="culprit"
    )
    return ResultDescription(
        title=title_of(question),
        quantities=[
            Quantity(name="effect", title="direct effect", units=question.units, scale="signed"),
            detail("weight", "what the source adds to the target's activation", "the target's own", "signed"),
            detail("score", "score", question.units, "signed"),
            detail("activation", "activation", _OWN_UNITS, "signed"),
            detail("unexplained", "share of the input from outside the graph", "", "share"),
            detail("outside", "input from outside the graph", _OWN_UNITS, "signed"),
            detail("sink", "input from position 0", _OWN_UNITS, "signed"),
            detail("bias", "input from biases", _OWN_UNITS, "signed"),
        ],
        figures=[FigureSpec(name="diagram", quantities=["effect"])],
        graph=graph,
        notices=list(notices),
        caption=caption_of(diagram),
    )
