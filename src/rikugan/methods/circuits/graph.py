"""The graph of a model: sources that write to the stream, inputs that read it, and an edge from each to each later one.

All are in forward order, so an input's edges come from a prefix of the nodes. Edges are numbered input by input.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.model import sites
from rikugan.model.shape import ModelShape

ARROW = "->"


class Node(NamedTuple):
    name: str
    kind: str
    layer: int | None = None
    head: int | None = None


class Input(NamedTuple):
    name: str
    kind: str
    layer: int | None
    nodes: tuple[int, ...]
    """Those that it feeds: several for a K or V that heads share."""
    n_sources: int


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]

    @classmethod
    def of(cls, shape: ModelShape) -> Graph:
        nodes, inputs = [Node("embed", "embed")], list[Input]()
        for index, layer in enumerate(shape.layers):
            first = len(nodes)
            nodes += [Node(f"{index}.{head}", "head", index, head) for head in range(layer.n_heads)]
            for kind in "qkv":
                group = 1 if kind == "q" else layer.n_heads // layer.n_kv_heads
                for head in range(0, layer.n_heads, group):
                    served = f"{head}" if group == 1 else f"{head}-{head + group - 1}"
                    fed = tuple(range(first + head, first + head + group))
                    inputs.append(Input(f"{index}.{served}.{kind}", kind, index, fed, first))
            before = len(nodes) if layer.mlp_source == sites.RESID_MID else first
            inputs.append(Input(f"mlp{index}", "mlp", index, (len(nodes),), before))
            nodes.append(Node(f"mlp{index}", "mlp", index))
        inputs.append(Input("logits", "logits", None, (len(nodes),), len(nodes)))
        return cls((*nodes, Node("logits", "logits")), tuple(inputs))

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Graph:
        inputs = (Input(**{**each, "nodes": tuple(each["nodes"])}) for each in metadata["inputs"])
        return cls(tuple(Node(**node) for node in metadata["nodes"]), tuple(inputs))

    def metadata(self) -> dict[str, Any]:
        return {
            "nodes": [node._asdict() for node in self.nodes],
            "inputs": [each._asdict() | {"nodes": list(each.nodes)} for each in self.inputs],
            "n_edges": self.n_edges,
        }

    @cached_property
    def offsets(self) -> list[int]:
        """Each input's first edge, and then the number of edges."""
        return [0, *torch.tensor([each.n_sources for each in self.inputs]).cumsum(0).tolist()]

    @property
    def n_edges(self) -> int:
        return self.offsets[-1]

    @cached_property
    def input(self) -> Tensor:
        """[edge]"""
        return torch.repeat_interleave(torch.tensor([each.n_sources for each in self.inputs]))

    @cached_property
    def source(self) -> Tensor:
        """[edge]"""
        return torch.arange(self.n_edges) - torch.tensor(self.offsets)[self.input]

    def edges_of(self, inputs: range) -> slice:
        return slice(self.offsets[inputs.start], self.offsets[inputs.stop])

    def names(self, edges: Tensor | slice) -> list[str]:
        ends = zip(self.source[edges].tolist(), self.input[edges].tolist(), strict=True)
        return [f"{self.nodes[source].name}{ARROW}{self.inputs[into].name}" for source, into in ends]

    def find(self, names: Iterable[str]) -> list[int]:
        sources = {node.name: index for index, node in enumerate(self.nodes)}
        inputs = {each.name: index for index, each in enumerate(self.inputs)}
        found = []
        for name in names:
            left, _, right = (part.strip() for part in str(name).partition(ARROW))
            if left not in sources or right not in inputs or sources[left] >= self.inputs[inputs[right]].n_sources:
                key = next(each.name for each in self.inputs if each.kind == "k")
                raise ArgumentError(
                    f"This model has no edge {name!r:.80}. An edge runs from a source to a later input, "
                    f"as in 'embed{ARROW}{key}', '0.0{ARROW}logits' or 'embed{ARROW}mlp0'."
                )
            found.append(self.offsets[inputs[right]] + sources[left])
        return found
