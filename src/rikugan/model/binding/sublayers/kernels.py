"""What a layer's kernel computes, as the settings of `model/attention.py`; or why that arithmetic isn't its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rikugan.model import attention
from rikugan.model.binding.sublayers.biases import BiasFinder
from rikugan.model.binding.tap import AttentionCall

TWICE = "It attends more than once, so it has no one pattern."
_OTHER_BIAS = "It adds a bias to its scores that depends on the tokens, so its pattern can't be rebuilt from Q and K."
_OTHER_KERNEL = "Its kernel does more than a softmax of Q against K, so its pattern can't be rebuilt from them."
_KNOWN = {"attention_mask", "position_bias", "s_aux", "position_ids", "cache_position", "indices", "block_indices"}


class UnmodelledError(Exception):
    """The layer can have no head sites. The message says why."""


def settings_of(call: AttentionCall, biases: BiasFinder) -> dict[str, Any]:
    """The fields of a `LayerShape` that a call at position 0 shows."""
    bias = None if call.bias is None else biases.rule_for(call)
    if bias is None and call.bias is not None and _moves_scores(call.bias):
        raise UnmodelledError(_OTHER_BIAS)
    return {
        "n_heads": call.query.shape[1],
        "n_kv_heads": call.key.shape[1],
        "d_head": call.query.shape[3],
        "d_value": call.value.shape[3],
        "scale": call.scale,
        "softcap": call.softcap,
        "sinks": call.sinks,
        "bias": bias,
    }


def _moves_scores(bias: Tensor) -> bool:
    return bool(bias[bias > torch.finfo(bias.dtype).min / 2].any())


def has_other_arguments(call: AttentionCall) -> bool:
    return any(isinstance(value, Tensor) for name, value in call.kwargs.items() if name not in _KNOWN)


def require_same_output(call: AttentionCall, settings: dict[str, Any], output: Tensor) -> None:
    """`output` [batch, pos, head, d] is the kernel's own."""
    n_queries, n_keys = call.query.shape[2], call.key.shape[2]
    visible, bias = attention.visible_keys(call.key_range(n_keys), n_keys), settings["bias"]
    added = bias and bias.between(*(torch.arange(n, device=visible.device) for n in (n_queries, n_keys)))
    scores = attention.scores(call.query[0], call.key[0], visible, call.scale, call.softcap, added)
    found = attention.grouped_product(attention.pattern(scores, call.sinks), attention.widened(call.value[0]))
    expected = attention.widened(output[0]).transpose(0, 1)
    limit = max(2e-3, 4 * torch.finfo(output.dtype).eps)
    if found.shape != expected.shape or not torch.dist(found, expected) <= limit * expected.norm():
        raise UnmodelledError(_OTHER_KERNEL)
