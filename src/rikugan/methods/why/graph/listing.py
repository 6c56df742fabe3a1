"""A why's graph as text: a line for each node, from the answer down to the tokens."""

from __future__ import annotations

from collections.abc import Sequence

from rikugan.core.results.description import Notice
from rikugan.core.text import printable, table, visible
from rikugan.methods.why.graph.tables import caption_of, title_of, words_of
from rikugan.methods.why.printing import score_text
from rikugan.views.why_schema import WhyDiagram, WhyNode, WhyQuestion

_SOURCES, _WORDS = 2, 3


def listing(diagram: WhyDiagram, question: WhyQuestion, tokens: Sequence[str], notices: Sequence[Notice]) -> str:
    groups = {name: group.name for group in diagram.groups for name in group.nodes}
    rows = [["", "node", "token", "score", "outside", "most from", ""]]
    for node in reversed(diagram.nodes):
        into = sorted((edge for edge in diagram.edges if edge.target == node.id), key=lambda edge: -abs(edge.effect))
        rows.append(
            [
                "*" if node.culprit else "",
                node.id,
                visible(tokens[node.part.position]),
                score_text(question, node.score),
                "" if node.unexplained is None else f"{node.unexplained:.0%}",
                ", ".join(f"{edge.source} {score_text(question, edge.effect)}" for edge in into[:_SOURCES]),
                "; ".join(_remarks(node, groups.get(node.id), tokens)),
            ]
        )
    title = f"{printable(title_of(question))} {len(diagram.nodes)} nodes and {len(diagram.edges):,} edges"
    marks = " * is a culprit." if any(node.culprit for node in diagram.nodes) else ""
    notes = [f"Note: {printable(notice.text)}" for notice in notices]
    return "\n".join(
        [f"{title}; scores in {question.units}.", table(rows, numbers=(3, 4)), caption_of(diagram) + marks, *notes]
    )


def _remarks(node: WhyNode, group: str | None, tokens: Sequence[str]) -> list[str]:
    remarks = [] if group is None else [f"in {group!r}"]
    if node.story is not None:
        read = node.story.read[0]
        remarks.append(f"reads {visible(tokens[read.position])}@{read.position} ({read.weight:.0%})")
    if node.reading is not None and node.reading.caption_from not in (None, "label", "words"):
        remarks += [] if node.reading.caption_from == "attention" else [node.reading.caption]
    elif words := words_of(node)[:_WORDS]:
        remarks.append(", ".join(map(repr, words)))
    return remarks
