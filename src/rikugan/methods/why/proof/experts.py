"""A why's look inside experts: the neurons of those that score highest, and of the shared ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.engine.runs import Cancel
from rikugan.methods.why.proof.units import BySite, LayerUnits, SiteUnits
from rikugan.methods.why.scores import scores_of
from rikugan.methods.why.subject import Subject
from rikugan.model import sites
from rikugan.model.experts.banks import bank_of
from rikugan.model.experts.mixture import projected_back
from rikugan.model.placement import execution_device
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.views.why_schema import ScoredPart, WhyPart

MOST_EXPERTS = 32


def opened_sites(shape: ModelShape, tensors: Mapping[str, Tensor]) -> list[Site]:
    """Those of the routed experts with the largest scores at some token, and of every shared expert."""
    if not any(layer.d_expert for layer in shape.layers):
        reason = max(shape.layers, key=lambda layer: layer.n_experts).why_no(sites.expert_kind(0))
        raise UnsupportedModelError(f"{shape.name} has no neurons in experts. {reason}")
    if "expert" not in tensors:
        raise ArgumentError("This why has no scores of experts. Ask it without dictionaries.")
    best = tensors["expert"].nan_to_num(0).abs().amax(1)  # layer, expert
    ranked = (divmod(cell, best.shape[1]) for cell in best.flatten().argsort(descending=True).tolist())
    active = (Site(layer, sites.expert_kind(expert)) for layer, expert in ranked if best[layer, expert])
    routed = [site for site in active if site in shape.sites][:MOST_EXPERTS]
    return shape.in_order([*routed, *(site for site in shape.sites if site.kind == sites.SHARED_POST)])


def _part(site: Site, position: int, index: int) -> WhyPart:
    return WhyPart(kind="neuron", layer=site.layer, position=position, index=index, site=site.name)


def strongest_inside(subject: Subject, wanted: Sequence[Site], count: int, cancel: Cancel) -> list[ScoredPart]:
    found = []
    for site, scores in scores_of(subject, cancel, wanted).parts.items():
        flat = scores[subject.first_blamed :].flatten()
        for cell in flat.abs().topk(min(count, len(flat))).indices.tolist():
            row, index = divmod(cell, scores.shape[1])
            found.append(ScoredPart(part=_part(site, row + subject.first_blamed, index), score=float(flat[cell])))
    return sorted((each for each in found if each.score), key=lambda each: -abs(each.score))[:count]


@dataclass(frozen=True)
class ExpertUnits(SiteUnits):
    """The neurons of one expert, routed or shared."""

    @property
    def sites(self) -> Sequence[Site]:
        weighed = self.site.kind != sites.SHARED_POST and not self.binding.spec.weighs_input
        return [self.site, self.site.sibling(sites.ROUTER)] if weighed else [self.site]

    def part(self, position: int, index: int) -> WhyPart:
        return _part(self.site, position, index)

    @cached_property
    def _lengths(self) -> Tensor:
        """Of what each neuron writes when it is 1."""
        block, expert = self.binding.parts.blocks[self.site.layer or 0], sites.expert_of(self.site.kind)
        part, (width,) = block.shared_down if expert is None else block.experts, self.binding.shape.widths[self.site]
        assert part is not None
        alone = torch.eye(width + 1, width, dtype=self.binding.dtype, device=execution_device(part.module))
        with self.binding.using():
            if expert is None:
                written = part.module(alone)
            else:
                written = projected_back(block, bank_of(part.module).output(expert, alone))
        return (written[:-1].float() - written[-1]).norm(dim=1)

    def sizes(self, values: BySite) -> Tensor:
        found = values[self.site].float().abs().to(self._lengths.device) * self._lengths
        for router in self.sites[1:]:
            found = found * values[router][:, sites.expert_of(self.site.kind), None].abs().to(found)
        return found


def with_dense(subject: Subject, inside: Sequence[Site]) -> list[LayerUnits]:
    """And the neurons of the layers that have no experts."""
    binding = subject.binding
    dense = [site for site in binding.shape.sites if site.kind == sites.MLP_POST]
    return [
        (SiteUnits if site in dense else ExpertUnits)(binding, site)
        for site in binding.shape.in_order([*dense, *inside])
    ]


def is_inside(part: WhyPart) -> bool:
    return isinstance(part, WhyPart) and part.kind == "neuron" and part.site is not None


def require_none_inside(parts: Iterable[WhyPart], what: str) -> None:
    if found := next(filter(is_inside, parts), None):
        raise ArgumentError(
            f"{found.name} lies inside an expert, and {what} takes experts whole. Use a why whose proof has the "
            "usual parts."
        )
