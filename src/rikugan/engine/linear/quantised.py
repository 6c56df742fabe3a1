"""Quantised projections in the linearised pass. Their kernels have gradients of their own, and add a bias unseen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from rikugan.engine.linear.mode import Linearising
from rikugan.model.adapted.effective import is_quantised, widths
from rikugan.model.specs.parts import Part
from rikugan.model.weights import parameter


def with_hidden_bias(whole: Part) -> Iterator[Part]:
    for path, module in whole.module.named_modules(prefix=whole.path):
        biased = type(module) is not nn.Linear and module._parameters.get("bias") is not None
        if biased and widths(module) and is_quantised(module):
            yield Part(path, module)


def counting_bias(mode: Linearising, part: Part, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A projection is linear already, so it needs no rule. Only its bias is still to be counted."""
    tally, block = mode.tally, mode.block
    with mode.paused():
        output = forward(*args, **kwargs)
        bias = parameter(part.module, "bias").to(output.device)

    def count(gradient: Tensor | None) -> None:
        if gradient is not None:
            tally.add_bias(block, (gradient.float() * bias).sum())

    if output.requires_grad:
        output.register_hook(count)
    return output
