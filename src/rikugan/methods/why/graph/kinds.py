"""What a kind of node must say of itself: its seed, its stop, and how its edges are read from gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from rikugan.engine.linear.reading import Detours, Stops
from rikugan.methods.why.graph.trace import GraphTrace, Seed
from rikugan.model.sites import Site
from rikugan.views.why_schema import ScoredPart, WhyPart


class NodeTarget(NamedTuple):
    """A node as the end of edges. Its score is activation × slope, and each is one number on any device."""

    seed: Seed | None
    """None for a node that has no inputs. What the activation has beyond the seed's value counts as a bias."""
    activation: Tensor
    slope: Tensor
    """What one unit of activation adds to the answer, along all paths."""


class Inflow(NamedTuple):
    """What one kind's parts add to a batch of targets, in float32 on any device."""

    edges: Sequence[Tensor]
    """[seed] for each of the nodes."""
    rest: Sequence[Tensor] = ()
    """[seed, pos] for each layer: all else that was stopped there."""
    constants: Sequence[Tensor] = ()
    """[seed]: anything to add to what the pass counted as biases."""


class NodeKind(Protocol):
    """`parts` are always its own, among the graph's nodes."""

    @property
    def names(self) -> Collection[str]:
        """The `WhyPart.kind` of its parts."""

    @property
    def sites(self) -> Sequence[Site]:
        """All that it seeds, stops or reads."""

    def candidates(self, trace: GraphTrace, count: int) -> list[ScoredPart]:
        """The `count` with the largest scores, for the answer or against it."""

    def target(self, trace: GraphTrace, part: WhyPart) -> NodeTarget: ...

    def stops(self, trace: GraphTrace, parts: Sequence[WhyPart]) -> Stops:
        """Where direct paths end."""

    def detours(self, trace: GraphTrace) -> Detours:
        """Where direct paths go on around a stop."""

    def can_hold(self, part: WhyPart) -> bool:
        """Whether any part at all could be one of its nodes."""

    def read(self, trace: GraphTrace, parts: Sequence[WhyPart], gradients: Mapping[Site, Tensor]) -> Inflow:
        """From gradients [seed, pos, ...] at its sites."""


def kind_of(part: WhyPart, kinds: Sequence[NodeKind]) -> NodeKind:
    return next(kind for kind in kinds if part.kind in kind.names)
