"""Relevance (Chefer, Gur and Wolf, ICCV 2021): C = mean_h relu(A ⊙ G); R = I, then R ← R + C R, first layer to last.

The result is R − I, since the identity says nothing of the input. A plain pass, and a backward one for each answer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rikugan.engine.runner import Runner
from rikugan.methods.attention.base import Finding, Named, PrefixOption, Question, RunControl
from rikugan.methods.attention.graded import Graded, GradientMap
from rikugan.methods.attention.observed import Observed
from rikugan.methods.attention.rollout import broken_chain
from rikugan.methods.registry.catalog import Starter, register_method
from rikugan.methods.registry.options import MethodOptions
from rikugan.model.binding.binding import Binding


class Relevance(GradientMap):
    """Made by `p.attention.relevance`. `run` gives each input token's relevance."""

    kind, title, quantity = "relevance", "Relevance", "relevance"

    @classmethod
    def obstacle(cls, binding: Binding, layers: Sequence[int]) -> str | None:
        return broken_chain(binding, layers)

    def explain(self, question: Question, seen: Observed, found: Graded, work: RunControl) -> Finding:
        return Finding(self._propagated(found, {}))

    def _propagated(self, found: Graded, instead: Mapping[int, Tensor]) -> Named:
        """`instead` stands in for the patterns of its layers."""
        gained, rows = torch.zeros(found.tree.size, found.tree.size), {}
        for layer in self.layers:
            weights = instead[layer] if layer in instead else found.pattern(layer)
            carried = (weights * found.gradient(layer)).relu().mean(0).float()
            gained = gained + carried + carried @ gained  # without I, so that small entries aren't rounded away
            rows[layer] = found.row(gained)
        return {
            "map": (found.row(gained), ("key",)),
            "by_layer": (self.by_layer(rows), ("layer", "key")),
            "matrix": (found.over_prompt(gained), ("query", "key")),
        }


@register_method(
    "relevance",
    title="Relevance",
    question="Which tokens matter for the answer, by attention × gradient?",
    returns="`map` [key] and `by_layer` [layer, key].",
    group="Attention",
    path="attention.relevance",
    reads="prompt",
    answer="optional",
    starters=[Starter(question="Which pixels are relevant?", rank=30, of="image")],
)
class RelevanceOptions(MethodOptions):
    """Propagate attention × gradient through the layers.

    Example:
        >>> p.attention.relevance().run("The Eiffel Tower is in", rk.LogProb(" Paris"))["map"]
    """

    layers: PrefixOption = None

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return Relevance.obstacle_by_default(binding)

    def build(self, p: Runner) -> Relevance:
        return Relevance(p.binding, self.layers)
