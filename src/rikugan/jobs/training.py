"""One small trainer: Adam on a few tensors, keeping the best that they have been on held-out data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.engine.runs import Cancel

_CHECK_EVERY, _PATIENCE = 8, 3
"""Steps between looks at the held-out loss; and how many looks in a row may bring no gain."""
_LONGEST_GRADIENT = 1.0


class TrainingCurve(NamedTuple):
    curve: dict[int, float]
    """The held-out loss, by the number of steps taken."""
    best: int
    """The step whose values the parameters are left with."""


def train(
    parameters: Sequence[Tensor],
    losses: Callable[[int], Iterable[Tensor]],
    held_out: Callable[[], float],
    steps: int,
    rate: float,
    report: Report,
    cancel: Cancel,
) -> TrainingCurve:
    """`losses` gives a step's terms one at a time, so that only one graph is held. The rate falls to zero."""
    optimizer = torch.optim.Adam(parameters, lr=rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    curve, best, kept = dict[int, float](), 0, list[Tensor]()
    for step in range(steps + 1):
        stop_if_cancelled(cancel)
        if step % _CHECK_EVERY == 0 or step == steps:
            with torch.no_grad():
                curve[step] = held_out()
            if not math.isfinite(curve[step]):
                raise NumericalError(
                    f"The loss isn't finite after {step} steps. Lower the rate, or use more precision."
                )
            if curve[step] <= curve[best]:
                best, kept = step, [each.detach().clone() for each in parameters]
        if step == steps or step - best >= _CHECK_EVERY * _PATIENCE:
            break
        report(Progress(step, steps, f"held-out loss {curve[best]:.3g}"))
        optimizer.zero_grad()
        with torch.enable_grad():
            for loss in losses(step):
                loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, _LONGEST_GRADIENT)
        optimizer.step()
        schedule.step()
    for parameter, value in zip(parameters, kept, strict=True):
        parameter.data.copy_(value)
    return TrainingCurve(curve, best)
