"""What a removal must cut tenfold: the target's probability, or the activation of the part that is asked about."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rikugan.engine.forward import FINAL
from rikugan.methods.why.parts import site_of
from rikugan.methods.why.subject import Subject
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyPart

FALL = 10


class PartActivation(NamedTuple):
    """How to read a part."""

    site: Site
    read: Callable[[Tensor], Tensor]
    """The site's values at the part's token, [run, ...] -> [run] or, for a head, [run, d_head]. Differentiable."""


class Goal(Protocol):
    @property
    def site(self) -> Site: ...

    @property
    def rows(self) -> range: ...

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The site at those rows, [run, row, ...] -> two of [run]. Call it while the model is held.

        The first is a score in which the effects of parts roughly add up. The second is the log of what must fall.
        """

    def decisive(self, score: float) -> float:
        """How far that score must drop."""


@dataclass(frozen=True)
class TargetGoal:
    subject: Subject
    site: Site = FINAL

    @property
    def rows(self) -> range:
        return self.subject.rows

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.subject.binding.outputs(values)
        return replace(self.subject, rival=None).score(logits), self.subject.log_prob(logits)

    def decisive(self, score: float) -> float:
        """Log-odds above zero must be used up before the probability falls much."""
        return score * (1 - 1 / FALL) if self.subject.compared else max(0, score) + math.log(FALL)


@dataclass(frozen=True)
class PartGoal:
    """The activation is measured along its own sign or direction, so one that is turned round has fallen too."""

    part: WhyPart
    activation: PartActivation
    unedited: Tensor
    """The site at the part's token, [1, ...]."""

    @property
    def site(self) -> Site:
        return self.activation.site

    @property
    def rows(self) -> range:
        return range(self.part.position, self.part.position + 1)

    def measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        before = self.activation.read(self.unedited.to(values.device)).float().flatten()
        length = before.norm().clamp(min=torch.finfo(torch.float32).tiny)
        along = (self.activation.read(values[:, 0]).float().reshape(len(values), -1) * (before / length)).sum(-1)
        return along, (along / length).clamp(min=0).log()

    def decisive(self, score: float) -> float:
        return score * (1 - 1 / FALL)


def own_activation(part: WhyPart) -> PartActivation:
    """Of a head, neuron or expert."""
    return PartActivation(site_of(part), lambda values: values[:, part.index])
