"""What a recording needs from the weights in order to be viewed. Each piece is computed when first asked for,
and all of them before the recording is saved or detached, so a run pays for none.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.model import attention
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site
from rikugan.model.weights import linear

TOP = 20


class Prediction(NamedTuple):
    """One candidate for the next token, or one class."""

    id: int
    token: str
    prob: float
    logit: float


@dataclass
class Summary:
    predictions: dict[int, list[Prediction]] = field(default_factory=dict)
    """The likeliest next tokens, by position."""
    neuron_norms: dict[int, Tensor] = field(default_factory=dict)
    """‖W_out[neuron]‖, by layer."""
    head_norms: dict[Site, Tensor] = field(default_factory=dict)
    """‖x W_O‖ [pos, head], for x each layer's V and Z."""
    tokens: list[str] | None = None
    text: str | None = None
    continuation: str | None = None


def top_predictions(binding: Binding, logits: Tensor, k: int) -> list[list[Prediction]]:
    """logits [pos, vocab] -> the k likeliest tokens of each position, by a softmax over the whole vocabulary."""
    top = logits.topk(min(k, logits.shape[-1]))
    probs = (top.values - logits.logsumexp(-1, keepdim=True)).exp()
    rows = zip(top.indices.tolist(), probs.tolist(), top.values.tolist(), strict=True)
    label = binding.vocabulary.label
    return [
        [Prediction(token, label(token), prob, logit) for token, prob, logit in zip(*row, strict=True)] for row in rows
    ]


def neuron_norms(binding: Binding, layer: int) -> Tensor:
    down = binding.parts.blocks[layer].mlp_down
    assert down is not None
    with binding.holding():
        return torch.linalg.vector_norm(linear(down)[0], dim=1)


def head_norms(binding: Binding, layer: int, values: Tensor) -> Tensor:
    """V or Z [pos, head, d] -> [pos, head]. Through W_O W_Oᵀ, so no [pos, head, d_model] tensor is built."""
    out, n_heads = binding.parts.blocks[layer].o_proj, binding.shape.layers[layer].n_heads
    assert out is not None
    with binding.holding():
        w_o = linear(out)[0].unflatten(0, (n_heads, -1))
    per_head = attention.spread(values.float().transpose(0, 1), n_heads)
    return ((per_head @ (w_o @ w_o.mT)) * per_head).sum(-1).clamp(min=0).sqrt().T.contiguous()
