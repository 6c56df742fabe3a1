"""Attention as plain arithmetic: one definition for rebuilding a pattern, editing it and differentiating it.

scores = cap(scale · Q Kᵀ) + bias, −∞ where masked; pattern = softmax(scores, with any sink as one more column).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.model.indexing import constant


@dataclass(frozen=True)
class ScoreBias:
    """What each head adds to a score for its distance, which is the key's position less the query's."""

    slopes: list[float] | None = None
    """[head]: the bias is slope × distance, as in ALiBi."""
    rounded_by_key: float | None = None
    """If given, it is this factor times slope × the key's own position, a product that is made in bfloat16."""
    edges: list[int] | None = None
    """Or distances fall in buckets, as in T5. This is where each bucket but the first begins."""
    table: list[list[float]] | None = None
    """[head][bucket]"""
    grid: list[int] | None = None
    """Or a bucket is a distance down and across, as in BEiT. These are the rows and columns after a class token."""

    @classmethod
    def from_row(cls, row: Tensor) -> ScoreBias:
        """From the biases [head, 2n + 1] at distances −n to n. Those at the ends are taken to go on."""
        changes = (row[:, 1:] != row[:, :-1]).any(0).nonzero()[:, 0] + 1
        table = torch.cat([row[:, :1], row[:, changes]], 1).tolist()
        return cls(edges=(changes - row.shape[1] // 2).tolist(), table=table)

    def between(self, queries: Tensor, keys: Tensor, heads: Sequence[int] | None = None) -> Tensor:
        """Positions [..., query] and [key] -> [..., head, query, key] in float32."""
        distance, device = keys - queries[..., None], keys.device
        chosen = range(len(self.slopes or self.table or ())) if heads is None else heads
        if self.slopes is not None:
            slopes = constant(tuple(self.slopes[head] for head in chosen), device, torch.float32)
            if self.rounded_by_key is None:
                return slopes[:, None, None] * distance[..., None, :, :]
            by_key = (slopes.bfloat16()[:, None, None] * keys).float() * self.rounded_by_key
            return by_key.expand(*distance.shape[:-2], -1, *distance.shape[-2:])
        rows, edges = self.table or [], tuple(self.edges or ())
        table = constant(tuple(x for head in chosen for x in rows[head]), device, torch.float32)
        if self.grid is None:
            buckets = torch.bucketize(distance, constant(edges, device), right=True)
        else:
            buckets = grid_buckets(queries, keys, *self.grid)
        return table.view(len(chosen), -1)[:, buckets].movedim(0, -3)


def grid_buckets(queries: Tensor, keys: Tensor, rows: int, columns: int) -> Tensor:
    """[..., query, key]. Buckets 0 to 2 are for the class token as the key, as the query, and as both."""
    asking, asked = (queries[..., None] - 1).clamp(max=rows * columns - 1), (keys - 1).clamp(max=rows * columns - 1)
    down, across = asked // columns - asking // columns + rows - 1, asked % columns - asking % columns + columns - 1
    of_the_class_token = (asked < 0).long() + 2 * (asking < 0).long()
    return torch.where(of_the_class_token > 0, of_the_class_token - 1, 3 + down * (2 * columns - 1) + across)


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


def scores(
    query: Tensor, key: Tensor, visible: Tensor, scale: float, softcap: float | None, bias: Tensor | None = None
) -> Tensor:
    """query [..., head, pos, d] and key [..., kv head, pos, d] -> [..., head, query, key]."""
    raw = grouped_product(widened(query), widened(key).transpose(-1, -2)) * scale
    if softcap is not None:
        raw = torch.tanh(raw / softcap) * softcap
    if bias is not None:
        raw = raw + bias
    return raw.masked_fill_(~visible, -torch.inf)


def pattern(masked_scores: Tensor, sinks: Sequence[float] | None) -> Tensor:
    """The softmax. A sink takes its share and is left out, so such rows sum to less than 1."""
    if sinks is None:
        return masked_scores.softmax(-1)
    by_head = constant(tuple(sinks), masked_scores.device, masked_scores.dtype)
    column = by_head[:, None, None].expand(*masked_scores.shape[:-1], 1)
    return torch.cat([masked_scores, column], -1).softmax(-1)[..., :-1]
