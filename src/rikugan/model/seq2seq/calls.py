"""An encoder-decoder's attention calls and its cache, in the positions and layers of the one stack."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, EncoderDecoderCache

from rikugan.model.binding.tap import AttentionCall, require_no_gaps
from rikugan.model.indexing import constant
from rikugan.model.seq2seq.stacks import Role, Stacks


class JointCache(EncoderDecoderCache):  # type: ignore[misc]
    """The model's own cache, and the length of the source that it is of."""

    def __init__(self) -> None:
        super().__init__(DynamicCache(), DynamicCache())
        self.n_source = 0

    def restore(self, stacks: Stacks, ids: Sequence[int], layer: int, key: Tensor, value: Tensor) -> None:
        """Put back a layer's K and V [row, head, pos, d], as a recording of `ids` has them."""
        role, block, n = stacks.role(layer), stacks.block(layer), stacks.source_length(ids)
        self.n_source = n
        if role == "decoder":
            self.self_attention_cache.update(key[:, :, n:], value[:, :, n:], block)
        elif role == "cross":
            self.cross_attention_cache.update(key[:, :, :n], value[:, :, :n], block)
            self.is_updated[block] = True


class JointCall(AttentionCall):
    """The model's own call, with zeros for the queries and keys that are idle. An idle query sees no key."""

    def __init__(self, own: AttentionCall, role: Role, n_source: int, fed: range, *, caches: bool) -> None:
        """`fed` are the positions of the pass. `caches` says that the call's K and V are the cache's own."""
        self._own, self._role, self._n_source = own, role, n_source
        first, n_queries = fed.start == 0, own.query.shape[2]
        self._rows = (0, len(fed) - n_queries) if role == "encoder" else (len(fed) - n_queries, 0)
        self._keys = (n_source * first, 0) if role == "decoder" else (0, fed.stop - n_source)
        self._writes_back = caches and first
        self._given = (_padded(own.query, self._rows), _padded(own.key, self._keys), _padded(own.value, self._keys))
        super().__init__(own.kernel, own.module, *self._given, own.args, own.kwargs)

    def run(self) -> tuple[Tensor, Any]:
        own = self._own
        query = own.query if self.query is self._given[0] else _unpadded(self.query, self._rows)
        key, value = self._cached(self.key, 1, own.key), self._cached(self.value, 2, own.value)
        output, rest = replace(own, query=query, key=key, value=value).run()
        return (pad(output, (0, 0, 0, 0, *self._rows)) if any(self._rows) else output), rest

    def _cached(self, joint: Tensor, place: int, own: Tensor) -> Tensor:
        """With a cache, an edit is written in place, and must reach the cache's own tensor."""
        if self._writes_back:
            return own.copy_(_unpadded(joint, self._keys))
        return own if joint is self._given[place] else _unpadded(joint, self._keys)

    def own_rows(self, output: Tensor) -> Tensor:
        """Attention's output [row, pos, head, d], as the model's kernel would give it."""
        return output.narrow(1, self._rows[0], self._own.query.shape[2]).contiguous()

    @property
    def mask(self) -> Any:
        return None

    @property
    def mask_identity(self) -> tuple[Any, ...]:
        return (self._role, *self._own.mask_identity)

    def key_range(self, end: int) -> Tensor:
        found = self.key_ranges(end)[0]
        require_no_gaps(found.narrow(0, self._rows[0], self._own.query.shape[2]))
        return found

    def key_ranges(self, end: int, *, padded: bool = False) -> Tensor:
        """Rows never differ in padding on the left, so one serves all."""
        own, n = self._own, self._n_source
        if self._role == "cross":
            found = constant((0, n), own.query.device, torch.int32).expand(1, own.query.shape[2], 2)
        else:
            found = own.key_ranges(own.key.shape[2]) + (n if self._role == "decoder" else 0)
        found = pad(found, (0, 0, *self._rows))
        return found.expand(len(self.query), -1, -1) if padded else found


class IdleCall(AttentionCall):
    """An encoder's layer, in a pass that feeds only the decoder."""

    def run(self) -> tuple[Tensor, Any]:
        return self.query.transpose(1, 2), None

    @property
    def mask_identity(self) -> tuple[Any, ...]:
        return ("idle", self.query.device)

    def key_ranges(self, end: int, *, padded: bool = False) -> Tensor:
        return self.query.new_zeros(len(self.query) if padded else 1, self.query.shape[2], 2, dtype=torch.int32)


def _padded(heads_first: Tensor, ends: tuple[int, int]) -> Tensor:
    return pad(heads_first, (0, 0, *ends)) if any(ends) else heads_first


def _unpadded(heads_first: Tensor, ends: tuple[int, int]) -> Tensor:
    return heads_first[:, :, ends[0] : heads_first.shape[2] - ends[1]]
