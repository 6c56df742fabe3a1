"""A plan as a real model, proved to compute what its preview does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rikugan.core.errors import MemoryBudgetError
from rikugan.engine import runs
from rikugan.methods.exporting import verifying
from rikugan.methods.pruning.distilling.merging import TrainedChange
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model import low_rank, surgery
from rikugan.model.binding.binding import Binding
from rikugan.model.identity.watch import Watch


def build(binding: Binding, plan: PrunePlan, trained: TrainedChange | None = None) -> Any:
    if trained is not None:
        return trained.merged()
    with binding.using():
        model = surgery.without_layers(binding, plan.kept(binding.shape), plan.corrections)
    verify(binding, plan, model)
    return model


def bound(whole: Binding, model: Any) -> Binding:
    """Of a model that was built from the whole one. The weights that they share are not read again."""
    return Binding(model, whole.processor, whole.spec, watch=Watch(model, sharing=whole.watch))


@contextmanager
def running(whole: Binding, plan: PrunePlan, trained: TrainedChange | None) -> Iterator[Binding]:
    """The pruned model, to measure. Where distilled matrices don't fit, their change acts through hooks."""
    try:
        pruned, unmerged = bound(whole, build(whole, plan, trained)), None
    except MemoryBudgetError:
        if trained is None:
            raise
        pruned, unmerged = bound(whole, build(whole, plan)), trained.change
    with low_rank.applied(pruned, unmerged):
        yield pruned


def digest_of_model(whole: Binding, plan: PrunePlan, trained: TrainedChange | None) -> str:
    return plan.digest(whole.shape) if trained is None else trained.digest()


def verify(binding: Binding, plan: PrunePlan, model: Any) -> float:
    subject = f"Without the layers {list(plan.drop)}, {binding.shape.name}"
    return verifying.verify(
        binding,
        model,
        lambda prompt: runs.run(binding, prompt, plan.edits, None).logits(),
        subject,
        "the preview",
        "pruned",
    )
