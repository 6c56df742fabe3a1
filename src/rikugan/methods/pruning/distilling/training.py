"""Distillation: one pass over a budget of tokens, which trains a low-rank change of the pruned model's blocks.

The two models share their weights. A token costs a pass of the whole model, and a pass of the pruned one with a
backward pass as far as its first trained block.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import (
    ArgumentError,
    RikuganWarning,
    UnsupportedModelError,
    at_least,
    finite_number,
    whole_number,
)
from rikugan.core.files import PathLike
from rikugan.core.memory import require_memory
from rikugan.core.progress import Report
from rikugan.data.corpus import Corpus
from rikugan.engine.runs import Cancel
from rikugan.jobs.training import TrainingFile, train
from rikugan.methods.pruning.building import bound, build
from rikugan.methods.pruning.distilling.distilled import Distilled
from rikugan.methods.pruning.distilling.losses import Imitation
from rikugan.methods.pruning.distilling.merging import TrainedChange
from rikugan.methods.pruning.distilling.reading import TOKENS_A_STEP, DealtText, deal
from rikugan.methods.pruning.distilling.steps import ScaledMuon
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.binding.binding import Binding
from rikugan.model.low_rank import MATRICES, LowRank, low_rank

RANK = 32
_RATE = 0.15
"""For a single step. It falls with the cube root of their number, and for short steps, of their tokens."""
_STREAM_WEIGHT = 10.0
"""At the first step. It falls to zero, so that in the end only predictions count."""
_LOOKS, _FEWEST_STEPS_A_LOOK, _CALIBRATION_STEPS = 10, 4, 4
_NO_GAIN = "No step brought the held-out predictions closer to the whole model's, so nothing was changed."


class DistillSettings(NamedTuple):
    tokens: int
    rank: int
    rate: float
    seed: int

    def checked(self) -> DistillSettings:
        if finite_number(self.rate, "rate") <= 0:
            raise ArgumentError(f"rate is {self.rate}, but it must be above 0.")
        counts = at_least(self.tokens, 4, "tokens"), at_least(self.rank, 1, "rank")
        return DistillSettings(*counts, float(self.rate), whole_number(self.seed, "seed"))


def why_not_distillable(binding: Binding) -> str | None:
    if not binding.traits.generates:
        return f"it learns from the next tokens of a text, and {binding.traits.noun} predicts none"
    if binding.stacks is not None:
        return "it learns from the next tokens of plain text, which an encoder-decoder isn't trained to predict"
    return None


def distill(
    whole: Binding,
    plan: PrunePlan,
    corpus: Corpus,
    settings: DistillSettings,
    checkpoint: PathLike | None,
    make_prober: Callable[..., Any],
    report: Report,
    cancel: Cancel,
) -> Distilled:
    tokens, rank, rate, seed = settings.checked()
    if reason := why_not_distillable(whole):
        raise UnsupportedModelError(f"{whole.shape.name} can't be distilled: {reason}.")
    if not plan.drop:
        raise ArgumentError("The plan removes no layer, so there is nothing to recover.")
    text, matched = deal(whole, plan, corpus, tokens, seed, report, cancel), _matched(whole, plan)
    pruned = bound(whole, build(whole, plan))
    change = _low_rank(pruned, rank, matched, seed)
    imitation, optimizer, steps = Imitation(whole, pruned, change, matched, cancel), ScaledMuon(change), len(text.steps)
    step_tokens = text.trained(steps) / steps
    given = {"plan": plan.digest(whole.shape), "text or budget": _digests(text), "rank": rank, "seed": seed}

    def losses(step: int) -> Iterator[Tensor]:
        if not optimizer.calibrated:
            windows = list(chain.from_iterable(islice(text.steps, _CALIBRATION_STEPS)))
            optimizer.calibrate(pruned.model, imitation.losses(windows), sum(map(len, windows)))
        return imitation.losses(text.steps[step], _STREAM_WEIGHT * (1 - step / steps))

    found = train(
        change.parameters(),
        losses,
        lambda: imitation.measure(text.held_out),
        steps,
        rate * _RATE * (min(1, step_tokens / TOKENS_A_STEP) / steps) ** (1 / 3),
        report,
        cancel,
        checkpoint=None if checkpoint is None else TrainingFile(checkpoint, [whole], given),
        warm_up=steps // 40,
        check_every=max(_FEWEST_STEPS_A_LOOK, math.ceil(steps / _LOOKS)),
        unit=("tokens", step_tokens),
        optimizer=optimizer,
    )
    notices = [*text.notices]
    if not found.best:
        notices.append(_NO_GAIN)
        warnings.warn(_NO_GAIN, RikuganWarning, stacklevel=4)
    record = {"step": "distill", **text.facts, "trained_tokens": text.trained(found.best), "notices": notices}
    record |= {"rate": rate, "seed": seed}
    return Distilled(plan, found.result(), record, whole, TrainedChange(pruned, change), _make_prober=make_prober)


def _digests(text: DealtText) -> list[object]:
    return [text.facts["corpus_digest"], [list(window[:8]) for window in text.held_out[:8]]]


def _matched(whole: Binding, plan: PrunePlan) -> dict[int, int]:
    """The blocks from the one before the first cut on are trained, and at least the last half."""
    kept = plan.kept(whole.shape)
    following = [*kept[1:], whole.shape.n_layers]
    return {block: following[block] - 1 for block in range(max(0, min(plan.drop[0] - 1, len(kept) // 2)), len(kept))}


def _low_rank(pruned: Binding, rank: int, blocks: dict[int, int], seed: int) -> LowRank:
    """The rank is cut to the narrowest matrix. Each factor has a gradient, a running mean and a best copy."""
    thin, sizes = low_rank(pruned, 1, blocks, list(MATRICES), seed).parameters(), Counter[torch.device]()
    rank = min(rank, *(factor.numel() for factor in thin))
    for factor in thin:
        sizes[factor.device] += 4 * rank * factor.nbytes
    for device, size in sizes.items():
        require_memory(size, f"Training changes of rank {rank}", "Lower the rank.", device)
    return low_rank(pruned, rank, blocks, list(MATRICES), seed)
