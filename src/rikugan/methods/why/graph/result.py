"""`WhyGraph`: the result of `why.graph`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rikugan.core.errors import Advice, ArgumentError, DetachedError, did_you_mean
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Cancel
from rikugan.methods.arguments import as_argument
from rikugan.methods.why.features.export import graph_json, write_graph
from rikugan.methods.why.graph.listing import listing
from rikugan.methods.why.graph.tables import graph_fields
from rikugan.methods.why.naming.reading import readings_of
from rikugan.methods.why.subject import Subject
from rikugan.views.why_schema import (
    NodeGroup,
    PartReading,
    WhyDiagram,
    WhyEdge,
    WhyNode,
    WhyPart,
    WhyQuestion,
    WhyReport,
)

_MOST_EDGES_IN_A_DIAGRAM = 2000


@dataclass(frozen=True, eq=False, repr=False)
class WhyGraph(ProbeResult):
    """Made by `why.graph`. It is a `ProbeResult` that prints as a list of its nodes. Only `named` needs the model."""

    _subject: Subject | None = field(default=None, kw_only=True)

    @classmethod
    def from_report(cls, report: WhyReport) -> WhyGraph:
        """Make a graph again from the plain data that the page and a replay hold.

        Args:
            report: One that has a diagram.

        Returns:
            The graph, without the tensors `outside`, `sink` and `bias`.

        Example:
            >>> why = p.why("The Eiffel Tower is in", prove=False)
            >>> graph = rk.WhyGraph.from_report(why.report(why.graph(4).diagram))
        """
        if report.diagram is None:
            raise ArgumentError("This why has no graph yet.")
        return cls(**graph_fields(report.diagram, report.question, report.tokens, {}, {}, report.notices))

    @property
    def nodes(self) -> list[WhyNode]:
        """The tokens, the parts in forward order, and the answer. A node's `id` is its part's name."""
        return [WhyNode.model_validate(node) for node in self.metadata["diagram"]["nodes"]]

    @property
    def edges(self) -> list[WhyEdge]:
        """All of them: first each node's strongest in and out, and then the others by their effect."""
        return self._edges(None)

    @property
    def unexplained(self) -> float:
        """The share of all the nodes' input, by its effect on the answer, that comes from parts outside the graph."""
        return float(self.metadata["diagram"]["unexplained"])

    @property
    def diagram(self) -> WhyDiagram:
        """The graph as plain data for the page, with at most 2,000 edges."""
        return self._diagram(max(_MOST_EDGES_IN_A_DIAGRAM, self.metadata["diagram"]["drawn"]))

    def group(self, name: str, parts: Iterable[WhyPart | WhyNode | str]) -> WhyGraph:
        """Draw some nodes as one, whose score and edges are the sums of theirs.

        Args:
            name: What the figure calls them. It replaces a group of the same name.
            parts: Nodes of this graph, their parts or their names. They leave any group that they were in. With none,
                the group is dissolved.

        Returns:
            A graph with the same nodes and edges, and this group too.

        Example:
            >>> graph = p.why("The Eiffel Tower is in", prove=False).graph(10)
            >>> graph = graph.group("movers", [node for node in graph.nodes if node.part.kind == "head"])
        """
        if not isinstance(name, str) or not name.strip():
            raise ArgumentError(f"A group needs a name, and this is {name!r:.80}.")
        members = self._ids([parts] if isinstance(parts, str | WhyPart | WhyNode) else parts)
        diagram = self._diagram(None)
        if diagram.nodes[-1].id in members:
            raise ArgumentError("The answer can't be in a group.")
        left = {each.name: [x for x in each.nodes if x not in members] for each in diagram.groups} | {name: members}
        grouped = self._with(diagram, groups=[NodeGroup(name=key, nodes=ids) for key, ids in left.items() if ids])
        return replace(grouped, call=self.call and self.call.then("group", name, members))

    def named(
        self,
        corpus: Any = None,
        *,
        examples: bool = True,
        folders: Iterable[PathLike] = (),
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> WhyGraph:
        """Name the nodes by the words that they write and the text that they are active on.

        Args:
            corpus: Text to scan for their examples: a `Corpus`, or anything that makes one. By default an index of the
                part's site gives them, or else a short text that comes with Rikugan.
            examples: False reads only the words that they write, which is quicker.
            folders: Where to look for indexes, besides the data folder.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The same graph, with a `reading` for each part of the model. Its `caption` is the node's name.

        Raises:
            DetachedError: This graph was read from a file.

        Example:
            >>> graph = p.why("The Eiffel Tower is in", prove=False).graph(4).named()
            >>> [node.reading.caption for node in graph.nodes if node.reading]
        """
        if self._subject is None:
            raise DetachedError(
                "This graph was read from a file, and its names need its model." + Advice(" Call p.why again.")
            )
        nodes = self.nodes
        found = readings_of(
            self._subject,
            [node.part for node in nodes],
            corpus,
            examples=examples,
            folders=folders,
            attended={node.part: node.story.read[0].position for node in nodes if node.story and node.story.read},
            progress=progress,
            cancel=cancel,
        )
        named = self.with_readings({node.id: found[node.part] for node in nodes if node.part in found})
        given = {"corpus": as_argument(corpus), "examples": None if examples else False}
        return replace(named, call=self.call and self.call.then("named", **given))

    def with_readings(self, readings: Mapping[str, PartReading]) -> WhyGraph:
        """Give nodes the words that are printed and drawn with them.

        Args:
            readings: By the node's id.

        Returns:
            The same graph, with those readings.

        Example:
            >>> graph = p.why("The Eiffel Tower is in", prove=False).graph(4)
            >>> graph = graph.with_readings({graph.nodes[-2].id: {"label": "places"}})
        """
        given = dict(zip(self._ids(readings), map(PartReading.model_validate, readings.values()), strict=True))
        diagram = self._diagram(None)
        nodes = [node.model_copy(update={"reading": given.get(node.id, node.reading)}) for node in diagram.nodes]
        return self._with(diagram, nodes=nodes)

    def to_circuit_tracer(self, path: PathLike, *, scan: str | None = None) -> Path:
        """Write the JSON that circuit-tracer's viewer and Neuronpedia open. Groups become supernodes.

        Args:
            path: A .json file; or a folder for `circuit-tracer start-server`, whose list of graphs it joins.
            scan: What the viewer looks features up by. By default the transcoders' name on the hub, or the model's.
                Neuronpedia wants its own id of the model, such as "gemma-2-2b".

        Returns:
            The file that was written.

        Example:
            >>> p.why("The Eiffel Tower is in", prove=False).graph(10).to_circuit_tracer("graphs")
        """
        slug = Path(path).stem if Path(path).suffix == ".json" else None
        return write_graph(path, graph_json(self._diagram(None), *self._about(), self.metadata, slug, scan))

    def _ids(self, parts: Iterable[WhyPart | WhyNode | str]) -> list[str]:
        known = self.labels["node"]
        ids = [x.id if isinstance(x, WhyNode) else x.name if isinstance(x, WhyPart) else x for x in parts]
        for name in (name for name in ids if name not in known):
            raise ArgumentError(f"This graph has no node {name!r:.80}.{did_you_mean(str(name), known)}")
        return list(dict.fromkeys(ids))

    def _edges(self, most: int | None) -> list[WhyEdge]:
        ids = self.labels["node"]
        columns = (self[name][:most].tolist() for name in ("source", "target", "weight", "effect"))
        return [
            WhyEdge(source=ids[source], target=ids[target], weight=weight, effect=effect)
            for source, target, weight, effect in zip(*columns, strict=True)
        ]

    def _diagram(self, most: int | None) -> WhyDiagram:
        return WhyDiagram(**self.metadata["diagram"], edges=self._edges(most))

    def _about(self) -> tuple[WhyQuestion, list[str]]:
        assert self.description.graph is not None
        return WhyQuestion.model_validate(self.metadata["question"]), self.description.graph.tokens

    def _with(self, diagram: WhyDiagram, **changes: object) -> WhyGraph:
        accounts = {name: x for name, x in self.tensors.items() if self.axes[name] == ("node",)}
        changed = diagram.model_copy(update=changes)
        return replace(self, **graph_fields(changed, *self._about(), accounts, self.metadata, self.description.notices))

    def __str__(self) -> str:
        return listing(self._diagram(None), *self._about(), self.description.notices)
