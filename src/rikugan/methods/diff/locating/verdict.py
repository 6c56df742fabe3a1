"""What the held-out prompts say of each chosen set, and so whether the change is localised or diffuse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from rikugan.core.intervals import IntervalEstimate, ratio_of_means
from rikugan.core.results.notices import CodedText
from rikugan.methods.diff.locating.mixture import DiffPart
from rikugan.methods.diff.locating.search import LEAST_GAP, ChosenSet, HeldOutEffects, SetKind

Verdict = Literal["localised", "diffuse", "unclear", "same"]
_MOST, _HALF = 0.8, 0.5
_IN_THE_WEIGHTS = 0.95
_NAMED = 3


class RemovedShare(BaseModel):
    """With its 95% interval. An end is None where the models' gap itself may be zero."""

    value: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        ends = "no interval" if self.low is None or self.high is None else f"{self.low:z.0%} to {self.high:z.0%}"
        return f"{self.value:z.0%} ({ends})"


class LocatedSet(BaseModel):
    kind: SetKind
    members: list[DiffPart]
    removed: RemovedShare
    """On the held-out prompts."""
    control: RemovedShare
    """The mean over some sets of as many others that changed, drawn at random."""
    holds: bool | None
    """Whether it holds most of the change. None if the prompts are too few to tell."""

    @property
    def name(self) -> str:
        return self.members[0].name if len(self.members) == 1 else f"{len(self.members)} {self.kind}"

    @property
    def listing(self) -> str:
        rest = [f"and {len(self.members) - _NAMED} more"] * (len(self.members) > _NAMED)
        return ", ".join([*(part.name for part in self.members[:_NAMED]), *rest])


class Judgement(NamedTuple):
    verdict: Verdict
    sentence: str
    sets: list[LocatedSet]
    notices: list[str]


def shares_of(removed: Tensor, gap: Tensor) -> IntervalEstimate:
    """[prompt, ...] over [prompt]. Where every prompt has the same share, its interval is that point."""
    if gap.abs().max() <= LEAST_GAP:
        return IntervalEstimate(*(0 * removed[0].float() for _ in range(3)))
    value, low, high = ratio_of_means(removed, gap)
    return IntervalEstimate(value, *(end.where(~end.isnan(), value) for end in (low, high)))


def _share(removed: Tensor, gap: Tensor) -> RemovedShare:
    value, low, high = (float(x) if math.isfinite(x) else None for x in shares_of(removed[:, None], gap))
    return RemovedShare(value=value or 0.0, low=low, high=high)


def _tested(chosen: ChosenSet, effects: HeldOutEffects) -> LocatedSet:
    own, others = effects.removed[chosen.members], torch.stack([effects.removed[x] for x in chosen.controls]).mean(0)
    removed, control, lead = (_share(x, effects.gap) for x in (own, others, own - others))
    holds: bool | None = None
    if removed.value >= _MOST and (removed.low or 0) > _HALF and (lead.low or 0) > 0:
        holds = True
    elif removed.high is not None and (removed.high < _MOST or max(removed.value, chosen.share) < _MOST):
        holds = False
    return LocatedSet(kind=chosen.kind, members=list(chosen.members), removed=removed, control=control, holds=holds)


def judged(effects: HeldOutEffects, what: str, doubts: Sequence[str]) -> Judgement:
    """`what` names the gap. With any `doubts` of it, nothing is concluded."""
    where = f"On {len(effects.gap)} held-out prompts"
    if effects.gap.abs().max() <= LEAST_GAP:
        return Judgement("same", f"{where} the two models don't differ, so there is nothing to locate.", [], [])
    sets, whole = [_tested(x, effects) for x in effects.sets], _share(effects.removed[effects.everything], effects.gap)
    notices = [*doubts, *effects.notices]
    if whole.low is None:
        text = "The gap between the models has both signs, and its mean may be zero. Give prompts that show one habit."
        doubts = [*doubts, text]
        notices.append(CodedText("no_clear_gap", text))
    elif whole.value < _IN_THE_WEIGHTS:
        text = f"With all of the base's weights, only {whole.value:z.0%} of {what} goes."
        notices.append(CodedText("not_in_the_weights", f"{text} The rest lies in the config, or is rounding."))
    if not doubts and (holding := [each for each in sets if each.holds]):
        best = min(reversed(holding), key=lambda each: len(each.members))
        said = f"reverting {best.name} removes {best.removed} of {what}"
        said += f", and as many others at random {best.control.value:z.0%}"
        return Judgement("localised", f"The change is localised. {where}, {said}.", sets, notices)
    if not doubts and sets and whole.value >= _MOST and all(each.holds is False for each in sets):
        best = max(sets, key=lambda each: each.removed.value)
        said = (
            f"no small set that was tried removes {_MOST:.0%} of {what}. The best, {best.name}, removes {best.removed}"
        )
        text = f"The change is diffuse. {where}, {said}."
        return Judgement("diffuse", text, sets, [CodedText("diffuse_change", text), *notices])
    text = (
        f"{where}, it is unclear where the change lies.{'' if notices else ' Give more prompts that show the habit.'}"
    )
    return Judgement("unclear", text, sets, [CodedText("unclear_change", text), *notices])
