"""A plan as a real model, proved to compute what its preview does."""

from __future__ import annotations

from typing import Any

from rikugan.engine import runs
from rikugan.methods.exporting import verifying
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model import surgery
from rikugan.model.binding.binding import Binding


def build(binding: Binding, plan: PrunePlan) -> Any:
    with binding.using():
        model = surgery.without_layers(binding, plan.kept(binding.shape), plan.corrections)
    verify(binding, plan, model)
    return model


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
