"""A mixture of experts' routing as one dense site: the weight of every expert, zero for those not chosen."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def is_routing(args: tuple[Any, ...]) -> bool:
    """transformers calls experts as (stream [token, d_model], chosen [token, k], weights [token, k])."""
    return len(args) == 3 and all(isinstance(arg, Tensor) for arg in args) and not args[1].is_floating_point()


def places_in(output: list[Any]) -> tuple[int, int] | None:
    """Where a router's output has the chosen experts and their weights, both [token, k]."""
    tensors = [(place, x) for place, x in enumerate(output) if isinstance(x, Tensor) and x.ndim == 2]
    pairs = [
        (first, second)
        for first, chosen in tensors
        for second, weights in tensors
        if not chosen.is_floating_point() and weights.is_floating_point() and chosen.shape == weights.shape
    ]
    return pairs[0] if len(pairs) == 1 else None


def dense(chosen: Tensor, weights: Tensor, n_experts: int) -> Tensor:
    return weights.new_zeros(len(weights), n_experts).scatter(1, chosen, weights)


def sparse(edited: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The original choice where it still holds every weight. Otherwise, and for a gradient, every expert runs."""
    kept = edited.gather(1, chosen)
    if not edited.requires_grad and torch.equal(kept.count_nonzero(1), edited.count_nonzero(1)):
        return chosen, kept
    return torch.arange(edited.shape[1], device=edited.device).expand_as(edited).contiguous(), edited
