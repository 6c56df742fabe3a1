"""Steps whose size means the same in any model: orthogonalised momentum (Muon, Jordan et al., 2024), in scaled units.

Each projection's inputs are measured in their own root mean square, and its outputs in that of the KL's gradient. A
step then takes about the same share of the KL from every matrix, whatever the size of its weights, and a model that is
hardly damaged is hardly moved. It keeps one running mean for each factor, which is half of what Adam keeps.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.model.low_rank import LowRank

_MOMENTUM = 0.9
_SHARE_OF_THE_KL = 0.4
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_TINY = 1e-30


class ScaledMuon(torch.optim.Optimizer):
    """For the factors of a low-rank change that is still zero. It takes steps once it is calibrated."""

    def __init__(self, change: LowRank) -> None:
        super().__init__(change.parameters(), {"lr": 0.0})
        self._factors = change.factors

    @property
    def calibrated(self) -> bool:
        return any(self.state.values())

    def calibrate(self, model: nn.Module, losses: Iterable[Tensor], n_tokens: int) -> None:
        """`losses` runs the model on so many tokens, and gives terms of the summed KL."""
        inputs = {path: down.new_zeros(len(down)) for path, (down, _) in self._factors.items()}
        gradients = {path: up.new_zeros(up.shape[1]) for path, (_, up) in self._factors.items()}

        def add(total: Tensor, x: Tensor) -> None:
            total.add_(x.detach().flatten(0, -2).to(total).square().sum(0), alpha=1 / n_tokens)

        def note(path: str, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
            add(inputs[path], args[0] if args else next(iter(kwargs.values())))
            output.register_hook(partial(add, gradients[path]))

        kl = 0.0
        with ExitStack() as hooks:
            for path in self._factors:
                hooks.enter_context(
                    model.get_submodule(path).register_forward_hook(partial(note, path), with_kwargs=True)
                )
            for loss in losses:
                torch.autograd.grad(loss, [up for _, up in self._factors.values()], allow_unused=True)
                kl += max(0, float(loss.detach())) / n_tokens
        for path, (down, up) in self._factors.items():
            reading, writing = _unit(inputs[path])[:, None], _unit(gradients[path])[None]
            down.data.mul_(reading)
            self.state[down] = {"unit": reading}
            self.state[up] = {"unit": writing * _SHARE_OF_THE_KL * kl / len(self._factors)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for factor in (factor for pair in self._factors.values() for factor in pair if factor.grad is not None):
            state = self.state[factor]
            if "mean" not in state:
                state["mean"] = torch.zeros_like(factor)
            state["mean"].lerp_(factor.grad, 1 - _MOMENTUM)
            factor.addcmul_(
                _orthogonal(state["mean"] * state["unit"]), state["unit"], value=-self.param_groups[0]["lr"]
            )


def _unit(mean_squares: Tensor) -> Tensor:
    """What brings the values to a root mean square of 1. Dimensions that were small or silent are not blown up."""
    usual = mean_squares.where(mean_squares > 0, torch.nan).nanmedian()
    scale = (mean_squares + usual).rsqrt()
    return (scale / (mean_squares * scale.square()).mean().sqrt()).nan_to_num(0, 0, 0)


def _orthogonal(matrix: Tensor) -> Tensor:
    """With every singular value brought near 1. The iteration works on the small Gram matrix alone."""
    if matrix.shape[0] < matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / (matrix.abs().amax() + _TINY)
    matrix = matrix / (matrix.norm() + _TINY)
    gram, (a, b, c) = matrix.T @ matrix, _NEWTON_SCHULZ
    total = identity = torch.eye(len(gram), device=gram.device, dtype=gram.dtype)
    for _ in range(_ITERATIONS):
        factor = a * identity + b * gram + c * gram @ gram
        total, gram = total @ factor, factor @ gram @ factor
    return matrix @ total
