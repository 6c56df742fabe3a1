"""What a recording needs from the weights in order to be viewed. Each piece is computed when first asked for,
and all of them before the recording is saved or detached, so a run pays for none. All is reduced on the model's device.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from rikugan.model import attention
from rikugan.model.binding.binding import Binding
from rikugan.model.precision import float32_rows, without_autocast
from rikugan.model.sites import Site
from rikugan.model.weights import stored

TOP = 20
_RECENT_BYTES = 16_000_000
"""Level 1 of 80 layers and 8,000 tokens takes 10 MB."""
_lock = threading.Lock()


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
    embedding: Tensor | None = None
    recent: LRUCache[Hashable, Tensor] = field(default_factory=lambda: LRUCache(_RECENT_BYTES, _size_of))
    """What views worked out by position. It is not saved."""

    def going_on(self) -> Summary:
        """For another state of one generation. A position never changes, so they share all that goes by position."""
        return replace(self, tokens=None, text=None, continuation=None)


def _size_of(values: Tensor) -> int:
    return min(_RECENT_BYTES, 1000 + values.nbytes)


def extended(
    known: MutableMapping[Any, Tensor], key: Hashable, positions: range, compute: Callable[[range], Tensor]
) -> Tensor:
    """Values [pos, ...] at `positions`, of which `known[key]` may have the first ones. Only the rest are computed."""
    with _lock:
        found = known.get(key)
    if found is None or len(found) < len(positions):
        found = compute(positions) if found is None else torch.cat([found, compute(positions[len(found) :])])
        with _lock:
            known[key] = found
    return found[: len(positions)]


def top_predictions(binding: Binding, logits: Tensor, k: int) -> list[list[Prediction]]:
    """logits [pos, vocab] -> the k likeliest tokens of each position, by a softmax over the whole vocabulary."""
    top = logits.topk(min(k, logits.shape[-1]))
    separate = binding.shape.separate_outputs
    probs = top.values.sigmoid() if separate else (top.values - logits.logsumexp(-1, keepdim=True)).exp()
    rows = zip(top.indices.tolist(), probs.tolist(), top.values.tolist(), strict=True)
    label = binding.vocabulary.label
    return [
        [Prediction(token, label(token), prob, logit) for token, prob, logit in zip(*row, strict=True)] for row in rows
    ]


def neuron_norms(binding: Binding, layer: int) -> Tensor:
    down = binding.parts.blocks[layer].mlp_down
    assert down is not None
    with binding.holding():
        pieces = float32_rows(stored(down)[0], binding.layer_device(layer))
        return torch.cat([torch.linalg.vector_norm(piece, dim=1) for _, piece in pieces]).cpu()


@without_autocast()
def head_norms(binding: Binding, layer: int, pieces: Iterable[Tensor]) -> Tensor:
    """Pieces of V or Z [pos, head, d] -> [pos, head]. Through W_O W_Oᵀ, so no [pos, head, d_model] tensor is built."""
    out, n_heads = binding.parts.blocks[layer].o_proj, binding.shape.layers[layer].n_heads
    assert out is not None
    with binding.holding():
        by_head = float32_rows(stored(out)[0].unflatten(0, (n_heads, -1)), binding.layer_device(layer))
        gram = torch.cat([w_o @ w_o.mT for _, w_o in by_head])

    def lengths(values: Tensor) -> Tensor:
        per_head = attention.spread(values.to(gram.device).float().transpose(0, 1), n_heads)
        return ((per_head @ gram) * per_head).sum(-1).clamp(min=0).sqrt().T

    return torch.cat([lengths(values) for values in pieces]).cpu().contiguous()
