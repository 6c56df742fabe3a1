"""A head that pools, or has more in it than one matrix, made linear."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.engine.linear.mode import Linearising
from rikugan.model.binding.binding import Binding
from rikugan.model.placement import execution_device
from rikugan.model.specs.heads import Head
from rikugan.model.specs.parts import Part

_STEP = 0.05
"""As a share of the stream's length: small enough to be nearly linear, and far above rounding in half precision."""


def is_one_matrix(binding: Binding) -> bool:
    return binding.parts.linear_head and binding.parts.pooling is None


def pulled_back(binding: Binding, normalized: Tensor, score: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The logits [run, row, vocab] of the final norm's output [run, pos, d_model], and there, a score's gradient.

    Inside the head, norms' scales and activations' gains are held, as in the rest of a linearised pass.
    """
    with binding.using(grad=True):
        read = normalized.detach().clone().requires_grad_()
        with nullcontext() if is_one_matrix(binding) else Linearising():
            logits = binding.outputs(read)
        return logits.detach(), torch.autograd.grad(score(logits), read)[0]


def before_the_matrix(
    binding: Binding, observed: Tensor, directions: Tensor, at: int | None = None
) -> tuple[Part, Tensor]:
    """The head's last matrix, and how its input changes for each direction [n, d_model] after the final norm.

    That is measured around `observed` [run, pos, d_model], as a mean over its rows. The direction is added `at` one
    position, or at all.
    """
    whole = binding.parts.unembed
    if is_one_matrix(binding):
        return whole, directions
    steps: Sequence[Any] = whole.module.steps if isinstance(whole.module, Head) else (whole,)
    last = max(place for place, (_, step) in enumerate(steps) if isinstance(step, nn.Module))  # a bias may follow it
    before, observed = Head(steps[:last], whole.module), observed.to(execution_device(whole.module))
    lengths = directions.norm(dim=-1, keepdim=True).clamp(min=1e-20).to(observed.device)
    size, found = _STEP * observed.float().norm(dim=-1).mean(), []
    size_at = size if at is None else size * (torch.arange(observed.shape[1], device=size.device) == at)[:, None]
    with binding.using():
        for some in (directions.to(observed.device) / lengths).split(max(1, 4096 // observed.shape[:2].numel())):
            moved = (
                (observed + sign * size_at * some[:, None, None]).flatten(0, 1).to(binding.dtype) for sign in (1, -1)
            )
            up, down = (before(binding.pool(x)).float() for x in moved)
            found.append((up - down).reshape(len(some), -1, up.shape[-1]).mean(1))
    return Part(*steps[last]), (torch.cat(found) * lengths / (2 * size)).to(directions.device)
