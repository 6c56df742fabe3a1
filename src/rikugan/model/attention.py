"""Attention as plain arithmetic: one definition for rebuilding a pattern, editing it and differentiating it.

scores = cap(scale · Q Kᵀ), −∞ where masked; pattern = softmax(scores, with any sink as one more column).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.model.indexing import constant


def widened(x: Tensor) -> Tensor:
    """`x` in float32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def spread(grouped: Tensor, n_heads: int) -> Tensor:
    """K or V [..., kv head, pos, d] repeated, so that each query head has its own."""
    return grouped if n_heads == grouped.shape[-3] else grouped.repeat_interleave(n_heads // grouped.shape[-3], dim=-3)


def grouped_product(by_head: Tensor, grouped: Tensor) -> Tensor:
    """[..., head, a, b] @ [..., kv head, b, c], with no copy of K or V for each head that shares it."""
    *batch, n_heads, rows, width = by_head.shape
    return (by_head.reshape(*batch, grouped.shape[-3], -1, width) @ grouped).view(*batch, n_heads, rows, -1)


def visible_keys(key_range: Tensor, stop: int, start: int = 0) -> Tensor:
    """[query, 2] -> [query, key] for the keys from `start` to `stop`, true where the query may attend."""
    keys = torch.arange(start, stop, device=key_range.device)
    return (keys >= key_range[:, :1]) & (keys < key_range[:, 1:])


def scores(query: Tensor, key: Tensor, visible: Tensor, scale: float, softcap: float | None) -> Tensor:
    """query [..., head, pos, d] and key [..., kv head, pos, d] -> [..., head, query, key]."""
    raw = grouped_product(widened(query), widened(key).transpose(-1, -2)) * scale
    if softcap is not None:
        raw = torch.tanh(raw / softcap) * softcap
    return raw.masked_fill_(~visible, -torch.inf)


def pattern(masked_scores: Tensor, sinks: Sequence[float] | None) -> Tensor:
    """The softmax. A sink takes its share and is left out, so such rows sum to less than 1."""
    if sinks is None:
        return masked_scores.softmax(-1)
    by_head = constant(tuple(sinks), masked_scores.device, masked_scores.dtype)
    column = by_head[:, None, None].expand(*masked_scores.shape[:-1], 1)
    return torch.cat([masked_scores, column], -1).softmax(-1)[..., :-1]
