"""Where each token of a pack comes from, and attention over such tokens.

Attention is the one step that mixes positions, so there each variant is unpacked beside its baseline's earlier keys and
values. Queries are taken in pieces, so that no mask or pattern grows with the square of a long prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once, slices
from rikugan.engine.sweep.forks import Fork
from rikugan.model import attention
from rikugan.model.shape import LayerShape


class TokenIndex(NamedTuple):
    owner: Tensor
    """[token]: its fork."""
    step: Tensor
    """[token]: how many of its fork's tokens come before it."""
    position: Tensor
    kept: Tensor
    """[token]: its place among the baselines' tokens."""
    keys: Tensor
    """[fork, pos]: `kept` for each position of its prompt. Past the end, the last is repeated."""
    queries: Tensor
    """[fork, step]: its own positions, and again the last."""


class PackLayout:
    """Forks join in order, so those that have joined are the first of every index."""

    def __init__(self, forks: Sequence[Fork]) -> None:
        self._sizes = [fork.size for fork in forks]
        self.offsets = list(accumulate(self._sizes, initial=0))
        start, last, kept = torch.tensor([(x.start, x.base.length - 1, x.base.first) for x in forks]).T
        owner = torch.repeat_interleave(torch.tensor(self._sizes))
        step = torch.arange(len(owner)) - torch.tensor(self.offsets)[owner]
        position = start[owner] + step
        keys = kept[:, None] + torch.arange(int(last.max()) + 1).minimum(last[:, None])
        queries = (start[:, None] + torch.arange(max(self._sizes))).minimum(last[:, None])
        self.host = TokenIndex(owner, step, position, kept[owner] + position, keys, queries)
        self._copies = {torch.device("cpu"): self.host}
        self._steps: dict[tuple[torch.device, int], int] = {}

    def on(self, device: torch.device) -> TokenIndex:
        """It goes to each device in one copy."""
        if device not in self._copies:
            moved = torch.cat([x.flatten() for x in self.host]).to(device).split([x.numel() for x in self.host])
            self._copies[device] = TokenIndex(*(x.view(like.shape) for x, like in zip(moved, self.host, strict=True)))
        return self._copies[device]

    def beside(self, own: Tensor, kept: Tensor, joined: int) -> Tensor:
        """K or V [fork, kv head, pos, d]: the baselines' `kept` [token, kv head, d], under the forks' `own`."""
        index, n = self.on(own.device), len(own)
        if n == joined * index.keys.shape[1]:
            return own.unflatten(0, (joined, -1)).transpose(1, 2)
        around = kept.index_select(0, self.on(kept.device).keys[:joined].flatten()).unflatten(0, (joined, -1))
        return around.to(own.device).index_put_((index.owner[:n], index.position[:n]), own).transpose(1, 2)

    def attend(self, shape: LayerShape, query: Tensor, keys: Tensor, values: Tensor, key_range: Tensor) -> Tensor:
        """query [token, head, d] -> [token, head, d], with `keys` and `values` from `beside`."""
        index, joined, n = self.on(query.device), len(keys), len(query)
        longest, places = max(self._sizes[:joined]), (index.owner[:n], index.step[:n])
        if even := n == joined * longest:
            queries = query.unflatten(0, (joined, longest))
        else:
            queries = query.new_zeros(joined, longest, *query.shape[1:]).index_put_(places, query)
        ranges = key_range[index.queries[:joined, :longest]]
        step, pieces = self._queries_together(query.device, shape.n_heads), []
        for some in slices(range(longest), step):
            own = ranges[:, some.start : some.stop]
            stop = keys.shape[2] if step >= longest else int(own[..., 1].max())
            visible = attention.visible_keys(own.flatten(0, 1), stop).unflatten(0, (joined, -1))
            asking = queries[:, some.start : some.stop].transpose(1, 2)
            at = index.queries[:joined, some.start : some.stop]
            bias = shape.bias.between(at, torch.arange(stop, device=at.device)) if shape.bias else None
            pieces.append(_mixed(shape, asking, keys[:, :, :stop], values[:, :, :stop], visible, bias).transpose(1, 2))
        mixed = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
        return mixed.flatten(0, 1) if even else mixed[places]

    def _queries_together(self, device: torch.device, n_heads: int) -> int:
        if (device, n_heads) not in self._steps:
            self._steps[device, n_heads] = rows_at_once(n_heads * self.host.keys.numel(), device)
        return self._steps[device, n_heads]


def _mixed(
    shape: LayerShape, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, bias: Tensor | None
) -> Tensor:
    """[fork, head, query, d]. The heads that share K and V count as more queries of one head, so neither is copied."""
    heads_first, group = query.shape[:3], query.shape[1] // key.shape[1]
    query, visible = query.reshape(*key.shape[:2], -1, query.shape[-1]), visible.repeat(1, group, 1)[:, None]
    if not (shape.softcap or shape.sinks or shape.bias):
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, scale=shape.scale)
    else:
        bias = None if bias is None else bias.reshape(*query.shape[:3], -1)
        raw = attention.scores(query, key, visible, shape.scale, shape.softcap, bias)
        weights = attention.pattern(raw.reshape(*heads_first, -1), shape.sinks).reshape(raw.shape)
        mixed = (weights @ attention.widened(value)).to(query.dtype)
    return mixed.reshape(*heads_first, -1)
