"""Proof that a model holds a repair.

On random tokens a repair hardly shows, so a model that had lost it would pass. The repair's own prompts are tried too,
and there the distance is set against how far the repair moves them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.methods.exporting.verifying import plain_logits, trial_prompt, verify
from rikugan.methods.repair.examples import ROWS, Predictor, kl, reading
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.precision import HALVES

_MOST_LOST = 0.05
_ROUNDING_KL, _HALF_ROUNDING_KL = 1e-5, 2e-3


@torch.no_grad()
def prove(
    binding: Binding,
    reference: Callable[[Sequence[Encoded]], Tensor],
    model: Any,
    witnesses: Sequence[Encoded],
    subject: str,
    *,
    advice: str = "",
    inside: AbstractContextManager[Any] | None = None,
) -> None:
    """`reference` gives the repair's logits at some inputs' rows. The model is called `inside` that context."""

    def plainly(own: Any) -> Tensor:
        return torch.cat([plain_logits(binding, own, x)[list(x.spans[ROWS])] for x in witnesses]).log_softmax(-1)

    trial = trial_prompt(binding)
    expected = reference([reading(trial, range(len(trial.ids)))])
    if witnesses:
        wanted, was = reference(witnesses).cpu().log_softmax(-1), Predictor(binding, None).rows(witnesses).cpu()
        effect, noise = float(kl(wanted, was).mean()), _ROUNDING_KL
        if binding.rounding in HALVES:  # the model's own forward rounds its logits, and ours doesn't
            with binding.using():
                noise = _HALF_ROUNDING_KL + 3 * float(kl(was, plainly(binding.model)).mean())
    with inside or nullcontext():
        if witnesses and not (lost := float(kl(wanted, plainly(model)).mean())) <= _MOST_LOST * effect + noise:
            raise UnsupportedModelError(
                f"{subject} doesn't hold the repair, which moves its prompts by a KL of {effect:.2g}: it is "
                f"{lost:.2g} away from that.{advice}"
            )
        verify(binding, model, lambda _: expected, subject, "the repair")
