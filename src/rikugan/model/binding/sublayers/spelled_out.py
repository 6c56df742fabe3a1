"""Attention that a layer spells out in its own forward, as in Bloom, MPT and GPT-Neo, shown as one call of a kernel.

The call is made once the layer has attended, from its projections' outputs, its cache and its arguments. If nothing
changes Q, K or V, the call gives back the layer's own output. Otherwise it attends again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from rikugan.model import attention
from rikugan.model.binding.tap import AttentionCall

_N_HEADS = ("num_heads", "n_heads")
_SCALES = ("inv_norm_factor", "softmax_scale", "scaling")


def call_of(
    module: nn.Module, given: Mapping[str, Any], projected: Sequence[Tensor], own: Tensor, *, per_head: bool
) -> AttentionCall:
    """`given` is the module's keyword arguments, `projected` the outputs of its one or three projections, and `own`
    [batch, pos, head × d] what it made of them.
    """
    n_heads = next(getattr(module, name) for name in _N_HEADS if hasattr(module, name))
    if len(projected) == 1 and per_head:
        parts = projected[0].unflatten(-1, (n_heads, 3, -1)).unbind(3)
    else:
        split = projected[0].chunk(3, -1) if len(projected) == 1 else projected
        parts = tuple(x.unflatten(-1, (n_heads, -1)) for x in split)
    made = query, key, value = [x.transpose(1, 2) for x in parts]
    if (cache := next((each for each in given.values() if isinstance(each, Cache)), None)) is not None:
        slot: Any = cache.layers[getattr(module, "layer_idx", getattr(module, "layer_id", 0))]
        key, value = slot.keys, slot.values
    size = (len(query), n_heads, query.shape[2], key.shape[2])
    settings = {
        "scaling": next((getattr(module, name) for name in _SCALES if hasattr(module, name)), 1.0),
        "position_bias": _bias(given, size),
    }
    kernel = partial(_kernel, made, own.unflatten(-1, (n_heads, -1)))
    return AttentionCall(kernel, module, query, key, value, (_visible(module, given, size, own.device),), settings)


def _visible(module: nn.Module, given: Mapping[str, Any], size: Sequence[int], device: torch.device) -> Tensor:
    """[batch or 1, 1, query, key]. Such layers' masks are zero or false where a key is seen."""
    n_queries, n_keys = size[2:]
    visible = torch.ones(1, 1, n_queries, n_keys, dtype=torch.bool, device=device).tril(n_keys - n_queries)
    if (mask := given.get("attention_mask")) is not None:
        visible = visible & (mask[..., :n_keys] == 0).to(device)
    if isinstance(window := getattr(module, "bias", None), Tensor):  # GPT-Neo keeps its local window in a buffer
        visible = visible & window[:, :, n_keys - n_queries : n_keys, :n_keys]
    return visible


def _bias(given: Mapping[str, Any], size: Sequence[int]) -> Tensor | None:
    """ALiBi comes as [batch × head or head, 1, key], and may be longer than the keys."""
    bias = given.get("alibi", given.get("position_bias"))
    return None if bias is None else bias[..., -size[3] :].unflatten(0, (-1, size[1])).expand(*size)


def _kernel(
    made: Sequence[Tensor], own: Tensor, module: nn.Module, *given: Tensor, scaling: float, position_bias: Tensor | None
) -> tuple[Tensor, None]:
    query, key, value, visible = given
    pairs = list(zip(given, made, strict=False))
    same = all(now is was or torch.equal(now[:, :, -was.shape[2] :], was) for now, was in pairs)
    if same and not (torch.is_grad_enabled() and any(now is not was for now, was in pairs)):
        return own, None
    unseeing = ~visible.any(-1, keepdim=True)  # padding, which would otherwise give NaN
    scores = attention.scores(query, key, visible | unseeing, scaling, None, position_bias)
    again = (scores.softmax(-1) @ attention.widened(value)).transpose(1, 2).to(own.dtype)
    return (own.detach() + (again - again.detach()) if same else again), None
