"""What comes after the blocks in models that don't end in a final norm and one matrix.

A pooling makes one vector of all positions. A head then treats each vector alone, in a few steps. Models often spread
those over their own `forward`, so `Head` puts the model's modules in order; the self-check holds it to the real output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]

POOLINGS: dict[str, Step] = {
    "mean": lambda x: x.mean(1),
    "max": lambda x: x.amax(1),
    "last": lambda x: x[:, -1],
    "first_two": lambda x: x[:, :2].flatten(1),
}
"""[batch, pos, d_model] -> [batch, width]"""
SIDE_BY_SIDE = ("first_two", "first_and_patch_mean")
"""The poolings that give two vectors."""


def poolings_for(config: Any) -> dict[str, Step]:
    """Also those that leave out an image's class token and its registers."""
    first = 1 + getattr(config, "num_register_tokens", 0)
    return POOLINGS | {
        "patch_mean": lambda x: x[:, first:].mean(1),
        "first_and_patch_mean": lambda x: torch.cat([x[:, 0], x[:, first:].mean(1)], -1),
    }


@torch.overrides.wrap_torch_function(lambda x: (x,))
def tanh_activation(x: Tensor) -> Tensor:
    """It has a name of its own because the linearised pass takes a bare tanh for a gate, and holds it."""
    return torch.tanh(x)


FUNCTIONS: dict[str, Step] = {
    "tanh": tanh_activation,
    "relu": torch.relu,
    "gelu": nn.functional.gelu,
    "normalize": partial(nn.functional.normalize, dim=-1),
}
"""The steps that a model calls without having a module for them."""


class Head(nn.Module):
    """Steps in order. With none it changes nothing, and so also stands in for a final norm that the model lacks."""

    def __init__(self, steps: Sequence[tuple[str, Step]], beside: nn.Module) -> None:
        """Each step comes with its path or name. Without weights of its own, it computes where `beside` does."""
        super().__init__()
        self.steps = tuple(steps)
        self.own = nn.ModuleList(step for _, step in steps if isinstance(step, nn.Module))
        vars(self)["beside"] = beside

    def forward(self, x: Tensor) -> Tensor:
        for _, step in self.steps:
            x = step(x)
        return x
