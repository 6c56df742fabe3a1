"""The one kind of node that linearising adds to autograd's graph, and the tally that a backward pass fills."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pull = Callable[..., Tensor | None]
"""Is given a node's gradient and then its saved tensors. None passes nothing back, and the work behind is skipped."""


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, made: Sequence[Tensor], pull: Pull, idle: Pull | None) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(*made[1:])
        context.pull, context.idle = pull, idle
        return made[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if gradient is None:
            return context.idle and context.idle(), None, None, None
        return context.pull(gradient, *context.saved_tensors), None, None, None


def replaced(x: Tensor, y: Tensor, pull: Pull, *saved: Tensor, idle: Pull | None = None) -> Tensor:
    """`y`, as a node of the graph that follows `x`. Large tensors go in `saved`, so that they can be computed again.

    `idle` is called in place of `pull` if no gradient arrives.
    """
    found: Tensor = _Replaced.apply(x, (y, *saved), pull, idle)  # type: ignore[no-untyped-call]
    return found


class _ForAllSeeds(torch.autograd.Function):
    @staticmethod
    def forward(gradient: Tensor, pull: Callable[[Tensor], Tensor]) -> Tensor:
        return pull(gradient[None])[0]

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        """It is never differentiated."""

    @staticmethod
    def vmap(info: Any, axes: Any, gradient: Tensor, pull: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        return pull(gradient.movedim(axes[0], 0)), 0


def for_all_seeds(pull: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
    """`pull` gets the gradients of a whole batch, [seed, ...]: for work that `vmap` would loop over, or copy for."""
    found: Tensor = _ForAllSeeds.apply(gradient, pull)  # type: ignore[no-untyped-call]
    return found


class InputTally:
    """What enters the linear model, by the block in which it does. The block after the last is the final norm."""

    def __init__(self) -> None:
        self.anchor = torch.zeros((), requires_grad=True)
        """Every input and bias follows it, so a backward pass to it reaches them all."""
        self.biases: dict[int, Tensor] = {}
        self.tokens: list[tuple[int, Tensor]] = []
        """[pos] each."""
        self.uncounted: dict[int, set[str]] = {}
        """Values that depend on the input were added here after these operations had cut them off from it."""

    def add_bias(self, block: int, amount: Tensor) -> None:
        known = self.biases.get(block)
        self.biases[block] = amount if known is None else known + amount.to(known.device)

    def clear(self) -> None:
        self.biases, self.tokens, self.uncounted = {}, [], {}
