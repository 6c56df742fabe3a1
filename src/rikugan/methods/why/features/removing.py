"""Features as what a proof may blame. One is removed from the real model as it is computed there, keeping the error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError
from rikugan.engine import planning
from rikugan.methods.sae.coder import Coder, feature_codes
from rikugan.methods.sae.editing import trial_edits
from rikugan.methods.why.features.activity import ActiveFeatures
from rikugan.methods.why.features.coders import coder_of, coder_sites, part_at
from rikugan.methods.why.proof.goals import PartActivation
from rikugan.methods.why.proof.units import BySite, LayerUnits
from rikugan.methods.why.subject import Subject
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyPart


@dataclass(frozen=True)
class FeatureUnits:
    """The `LayerUnits` of one dictionary."""

    subject: Subject
    coder: Coder

    @property
    def sites(self) -> Sequence[Site]:
        return coder_sites([self.coder])

    def part(self, position: int, index: int) -> WhyPart:
        return part_at([coder.site for coder in self.subject.coders], self.coder.site, position, index)

    def scores(self, values: BySite, gradients: BySite) -> Tensor:
        active = ActiveFeatures(self.subject, self.coder, values)
        return active.dense(active.scores(gradients).sum(1))

    def sizes(self, values: BySite) -> Tensor:
        active = ActiveFeatures(self.subject, self.coder, values)
        return active.dense(active.sizes())

    def removal(self, positions: list[int] | slice, units: list[int]) -> list[Edit]:
        device = planning.device_of(self.subject.binding, sites.parse(self.coder.writes[0]))
        return trial_edits(self.coder, units, positions, device)


def feature_units(subject: Subject) -> list[LayerUnits]:
    if not subject.coders:
        raise ArgumentError("A proof by features needs dictionaries= in the call of p.why.")
    return [FeatureUnits(subject, coder) for coder in subject.coders]


def feature_activation(subject: Subject) -> PartActivation | None:
    """How to read `subject.part`, if it is a feature."""
    if (part := subject.part) is None or part.kind != "feature":
        return None
    coder, index = coder_of(subject.coders, part), part.index or 0
    return PartActivation(sites.parse(coder.site), lambda x: feature_codes(coder, x.flatten(1), [index])[:, 0])
