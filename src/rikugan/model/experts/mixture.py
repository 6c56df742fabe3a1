"""A layer's experts with the router's weights: each expert's neurons, and what it adds.

An expert's neurons are zero at the tokens that it wasn't given, so a neuron's number means the same at every token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rikugan.model.experts.banks import bank_of
from rikugan.model.specs.parts import Block


class Mixture:
    """`weight` is always one expert's routing weight at each token, [token]."""

    def __init__(self, block: Block) -> None:
        assert block.experts is not None
        self._bank, self._weighs_input = bank_of(block.experts.module), block.weighs_input

    def neurons(self, expert: int, x: Tensor, weight: Tensor) -> Tensor:
        """What the experts read, [token, d_in] -> [token, neuron]."""
        idle = weight[:, None] == 0
        given = x * weight[:, None].to(x.dtype) if self._weighs_input else x.masked_fill(idle, 0)
        return self._bank.neurons(expert, given).masked_fill(idle, 0)

    def added(self, expert: int, neurons: Tensor, weight: Tensor) -> Tensor:
        """[token, neuron] -> [token, d_out]"""
        output = self._bank.output(expert, neurons)
        return output.masked_fill(weight[:, None] == 0, 0) if self._weighs_input else output * weight[:, None]

    def total(self, weights: Tensor, neurons: Callable[[int], Tensor]) -> Tensor:
        """What all the experts add, in float32. `weights` is [token, expert]."""
        added = (self.added(expert, neurons(expert), weights[:, expert]).float() for expert in chosen_in(weights))
        return sum(added, torch.zeros((), device=weights.device))

    def changed(
        self, output: Tensor, x: Tensor, weights: Tensor, experts: Iterable[int], visit: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """The model's own `output`, plus the difference that `visit` makes. So an unedited token keeps every bit."""
        for expert in experts:
            weight = weights[:, expert]
            before = self.neurons(expert, x, weight)
            if (after := visit(expert, before)) is not before:
                change = self.added(expert, after, weight) - self.added(expert, before, weight)
                output = output + change.to(output).reshape(output.shape)
        return output


def chosen_in(weights: Tensor) -> list[int]:
    """The experts that have a weight at some token."""
    return list((weights != 0).any(0).nonzero().flatten().tolist())


def expert_output(block: Block, expert: int, x: Tensor, weight: Tensor) -> Tensor:
    """What one expert adds to the MLP's output. Where the experts take the routing, this is their own kernel."""
    assert block.experts is not None
    x = block.experts_in.module(x) if block.experts_in else x
    if block.router is None:
        chosen = torch.full((len(x), 1), expert, device=x.device)
        return projected_back(block, block.experts.module(x, chosen, weight[:, None]))
    mixture = Mixture(block)
    return projected_back(block, mixture.added(expert, mixture.neurons(expert, x, weight), weight))


def projected_back(block: Block, output: Tensor) -> Tensor:
    """Without that projection's bias, which is no expert's."""
    if block.experts_out is None:
        return output
    found: Tensor = block.experts_out.module(output) - block.experts_out.module(torch.zeros_like(output))
    return found
