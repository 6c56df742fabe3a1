"""Patterns with their gradients, for a metric that may score several answers of several tokens.

Each term feeds its own answer after the prompt. They are laid out as one tree, in which the prompt and any shared
opening appear once, so that the terms' gradients add up before anything is rectified.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError
from rikugan.core.memory import require_memory
from rikugan.core.progress import Reporting
from rikugan.core.results.notices import CodedText
from rikugan.engine import gradients, scoring
from rikugan.engine.runs import Cancel
from rikugan.methods.attention.base import Finding, Named, Question, RunControl, ScoredReading, metric_facts, settled
from rikugan.methods.attention.observed import Observed
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site

_CANCELLED_OUT = 1e-4
_FLAT = CodedText("empty_map", "The metric's gradient is zero here, so the map is empty. Try a logit instead.")


class Tree:
    def __init__(self, question: Question) -> None:
        self.prompt_length = length = len(question.prompt.ids)
        openings: dict[tuple[int, ...], int] = {}
        self.nodes: list[Tensor] = []
        """For each term, where its positions lie in the tree."""
        for term in question.terms:
            ends = range(1, len(term.suffix) + 1)
            own = [openings.setdefault(term.suffix[:end], length + len(openings)) for end in ends]
            self.nodes.append(torch.tensor([*range(length), *own]))
        self.size = length + len(openings)
        self.positions = [*range(length), *(length + len(opening) - 1 for opening in openings)]

    def joined(self, squares: Sequence[Tensor], *, add: bool) -> Tensor:
        """One [head, query, key] a term -> one over the tree. Where terms overlap, they are added or else agree."""
        if len(squares) == 1:
            return squares[0]
        whole = squares[0].new_zeros(len(squares[0]), self.size, self.size)
        for nodes, square in zip(self.nodes, squares, strict=True):
            whole[:, nodes[:, None], nodes] = square + (whole[:, nodes[:, None], nodes] if add else 0)
        return whole


@dataclass(frozen=True, eq=False)
class Graded:
    tree: Tree
    terms: Sequence[gradients.SiteGradients]
    read: list[int]
    """The nodes whose logits the metric depends on."""

    @property
    def score(self) -> Tensor:
        return torch.stack([term.score for term in self.terms]).sum()

    def pattern(self, layer: int) -> Tensor:
        return self.tree.joined([term.values[Site(layer, sites.PATTERN)] for term in self.terms], add=False)

    def gradient(self, layer: int) -> Tensor:
        return self.tree.joined([term.gradients[Site(layer, sites.PATTERN)] for term in self.terms], add=True)

    def visible(self, layer: int) -> Tensor:
        return self.tree.joined(
            [term.values[Site(layer, sites.SCORES)].isfinite() * 1 for term in self.terms], add=False
        )

    def row(self, square: Tensor) -> Tensor:
        """[query, key] over the tree -> a map over the prompt."""
        return square[self.read, : self.tree.prompt_length].sum(0)

    def over_prompt(self, square: Tensor) -> Tensor:
        return square[..., : self.tree.prompt_length, : self.tree.prompt_length]


def graded(binding: Binding, question: Question, wanted: Sequence[Site], cancel: Cancel) -> Graded:
    tree, last = Tree(question), Site(binding.shape.n_layers - 1, sites.RESID_POST)
    terms, pull = [], torch.zeros(tree.size, binding.shape.d_model)
    for term, nodes in zip(question.terms, tree.nodes, strict=True):
        fed = scoring.extended(binding, question.prompt, term)
        terms.append(gradients.slopes(binding, fed, term, [*wanted, last], cancel=cancel))
        pull[nodes] += terms[-1].gradients[last].float()
    if not all(gradient.isfinite().all() for term in terms for gradient in term.gradients.values()):
        raise NumericalError("The metric's gradient holds NaN or infinity. Check the metric, or load in float32.")
    strength = pull.norm(dim=1)
    return Graded(tree, terms, (strength > _CANCELLED_OUT * strength.max()).nonzero().flatten().tolist())


class GradientMap(ScoredReading):
    """A map made from patterns and their gradients."""

    def admit(self, question: Question) -> None:
        if any(term.needs_reference for term in question.terms):
            raise ArgumentError(
                "A run's KL from itself is at its minimum, so its gradient is zero. Use another metric."
            )

    def observed_sites(self) -> list[Site]:
        """What the plain pass must keep besides patterns."""
        return []

    def graded_sites(self) -> list[Site]:
        return [Site(layer, sites.PATTERN) for layer in self.patterned]

    def squares_kept(self) -> int:
        """How many length × length matrices a result holds."""
        return 1

    @abstractmethod
    def explain(self, question: Question, seen: Observed, found: Graded, work: RunControl) -> Finding: ...

    def read_all(self, asked: Sequence[Question], cancel: Cancel, progress: Reporting) -> list[Finding]:
        longest = max(len(question.prompt.ids) for question in asked)
        require_memory(8 * self.squares_kept() * len(asked) * longest**2, "These maps", "Use fewer tokens or inputs.")
        return self._each(asked, self._read, cancel, progress)

    def _read(self, question: Question, work: RunControl) -> Finding:
        seen = Observed(self.binding, question.prompt, work.cancel, self.observed_sites())
        question = settled(self.binding, question, seen.logits)
        found = graded(self.binding, question, self.graded_sites(), work.cancel)
        own = self.explain(question, seen, found, work)
        named: Named = own.named | {"score": (found.score, ())}
        facts: dict[str, Any] = seen.facts(sorted({found.tree.positions[node] for node in found.read}))
        flat = [] if found.read else [_FLAT]
        return Finding(named, facts | metric_facts(self.binding, question) | own.facts, [*flat, *own.notices])
