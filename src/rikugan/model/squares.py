"""Scores and patterns, for some heads and some queries at a time, with the edits that were made to them.

A whole one grows with the square of the length, so none is ever kept. The forward pass, a recording and the attention
methods all compute the rows that they need from Q and K here, in pieces that fit the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rikugan.core.edit import OPERATIONS
from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import halving, rows_at_once, slices
from rikugan.model import attention, sites
from rikugan.model.indexing import IndexList, as_tensor, compact, overlap, picked, put, rewritten, take
from rikugan.model.shape import LayerShape
from rikugan.model.sites import Site

Found = TypeVar("Found")
MASKED = {sites.SCORES: -torch.inf, sites.PATTERN: 0.0}
BYTES_PER_CELL = 40
"""Scores and weights, each before and after its edits, and what is computed from them."""
_CELLWISE = {name: OPERATIONS[name] for name in ("zero", "set", "add", "scale")}


@dataclass(frozen=True, eq=False)
class Rewrite:
    """What one edit does to scores or a pattern, in a form that can be carried out on any part of them.

    A function sees its whole selection at once, so it is kept as a "set" of the values that it returned.
    """

    site: Site
    op: str
    heads: IndexList
    queries: IndexList
    keys: IndexList
    value: Tensor | None
    """A number, or [head, query, key] with each axis as long as the selection, or 1."""

    def applied(self, x: Tensor, square: Square) -> Tensor:
        picks, value = [], self.value
        chosen, present = (self.heads, self.queries, self.keys), (square.heads, square.queries, square.keys)
        for axis, (here, rows) in enumerate(map(overlap, chosen, present)):
            if not here:
                return x
            picks.append((axis, here))
            if value is not None and value.ndim and value.shape[axis] > 1:
                value = take(value, axis, rows)
        tensors = {} if value is None else {"value": value.to(x.device, x.dtype)}
        return rewritten(x, picks, lambda selected: _CELLWISE[self.op](selected, {}, tensors))

    def to_dict(self) -> dict[str, Any]:
        """Without the value."""
        axes = {"heads": self.heads, "queries": self.queries, "keys": self.keys}
        ranges = {name: {"start": at.start, "stop": at.stop} for name, at in axes.items() if isinstance(at, range)}
        return {"site": self.site.name, "op": self.op} | axes | ranges

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], value: Tensor | None) -> Rewrite:
        if data["op"] not in _CELLWISE:
            raise ValueError(f"no edit of attention is called {data['op']!r}")
        heads, queries, keys = (
            range(at["start"], at["stop"]) if isinstance(at, Mapping) else compact(at)
            for at in (data["heads"], data["queries"], data["keys"])
        )
        return cls(sites.split(data["site"]), data["op"], heads, queries, keys, value)


class Stages(NamedTuple):
    """[head, query, key] each. Where nothing edits a stage, it is the very tensor before it."""

    raw: Tensor
    scores: Tensor
    weights: Tensor
    pattern: Tensor


@dataclass(frozen=True, eq=False)
class Square:
    """Some queries of some heads of one layer, on one sequence. Indices are absolute."""

    layer: LayerShape
    heads: IndexList
    queries: IndexList
    keys: range
    query: Tensor
    """[head, query, d]"""
    key: Tensor
    """[key head, key, d], of the heads that `key_heads` gives."""
    key_range: Tensor
    """[query, 2]"""

    def __post_init__(self) -> None:
        if self.layer.picks_keys and (unknown := (self.key_range[:, 0] == self.key_range[:, 1]).nonzero()).numel():
            raise UnsupportedModelError(
                f"At position {self.queries[int(unknown[0])]} this layer attends only to the keys that its indexer "
                "picks, which aren't recorded, so it has no pattern there. It has one at the first positions, until "
                "the keys outnumber the indexer's budget. Heads' outputs can be read and edited everywhere."
            )

    @cached_property
    def visible(self) -> Tensor:
        """[query, key], true where the query may attend."""
        return attention.visible_keys(self.key_range, self.keys.stop, self.keys.start)

    @property
    def bias(self) -> Tensor | None:
        """[head, query, key]: what the layer adds to each score for its distance."""
        if self.layer.bias is None:
            return None
        queries, keys = (as_tensor(positions, self.query.device) for positions in (self.queries, self.keys))
        return self.layer.bias.between(queries, keys, self.heads)

    def scores(self, rewrites: Sequence[Rewrite] = ()) -> tuple[Tensor, Tensor]:
        """Before and after their edits."""
        raw = attention.scores(self.query, self.key, self.visible, self.layer.scale, self.layer.softcap, self.bias)
        return raw, self._edited(sites.SCORES, raw, rewrites)

    def stages(self, rewrites: Sequence[Rewrite] = ()) -> Stages:
        raw, scores = self.scores(rewrites)
        weights = attention.pattern(scores, self.layer.sinks and [self.layer.sinks[head] for head in self.heads])
        if self.layer.role is not None:
            weights = weights.masked_fill(~self.visible, 0)  # an idle query's softmax is of nothing
        return Stages(raw, scores, weights, self._edited(sites.PATTERN, weights, rewrites))

    def _edited(self, kind: str, x: Tensor, rewrites: Sequence[Rewrite]) -> Tensor:
        """An edit never lifts the mask: a token that could see the future would not be the same with a cache."""
        edited = x
        for rewrite in rewrites:
            if rewrite.site.kind == kind:
                edited = rewrite.applied(edited, self)
        return x if edited is x else edited.masked_fill(~self.visible, MASKED[kind])

    def pieces(self, work: Callable[[Square], Found]) -> Iterator[tuple[Square, Found]]:
        """`work` on some of the queries at a time, in order. It may be called again, and so must change nothing.

        A piece leaves out the keys that none of its queries sees. Under autograd it is computed again in the backward
        pass, so that the graph holds no piece.
        """
        n_queries = len(self.queries)
        if n_queries == 1:
            return iter([(self, work(self))])
        square = replace(self, key=attention.widened(self.key))

        def on_rows(rows: range) -> tuple[Square, Found]:
            if len(rows) == n_queries:
                return square, work(square)
            piece = square._rows(rows)
            if torch.is_grad_enabled() and (self.query.requires_grad or self.key.requires_grad):
                return piece, checkpoint(lambda: work(replace(piece)), use_reentrant=False, preserve_rng_state=False)
            return piece, work(piece)

        size = rows_at_once(len(self.heads) * len(self.keys), self.query.device, BYTES_PER_CELL)
        return halving(on_rows, slices(range(n_queries), size))

    @cached_property
    def _ranges_on_host(self) -> Tensor:
        return self.key_range.cpu()

    def _rows(self, rows: range) -> Square:
        first, stop = take(self._ranges_on_host, 0, rows).unbind(1)
        keys = range(max(int(first.min()), self.keys.start), min(int(stop.max()), self.keys.stop))
        keys = keys if self.layer.role is None else self.keys  # a piece's keys must still hold its queries
        return replace(
            self,
            queries=picked(self.queries, rows),
            keys=keys,
            query=take(self.query, 1, rows),
            key=take(self.key, 1, overlap(keys, self.keys)[0]),
            key_range=take(self.key_range, 0, rows),
        )

    def cells(self, kind: str, rewrites: Sequence[Rewrite], keys: IndexList, out: Tensor | None = None) -> Tensor:
        """Scores or the pattern at `keys`: [head, query, key], in `out` if that is given."""

        def chosen(piece: Square) -> Tensor:
            found = piece.scores(rewrites)[1] if kind == sites.SCORES else piece.stages(rewrites).pattern
            return take(found, 2, overlap(keys, piece.keys)[0])

        if out is None:
            dtype = torch.promote_types(self.query.dtype, torch.float32)
            out = self.query.new_empty(len(self.heads), len(self.queries), len(keys), dtype=dtype)
        out.fill_(MASKED[kind])
        done = 0
        for piece, found in self.pieces(chosen):
            put(out.narrow(1, done, len(piece.queries)), 2, overlap(keys, piece.keys)[1], found)
            done += len(piece.queries)
        return out


def key_heads(layer: LayerShape, heads: IndexList) -> IndexList:
    """The K or V heads that serve `heads`: each of them once if whole groups are asked for, or else one a head."""
    group = layer.n_heads // layer.n_kv_heads
    if isinstance(heads, range) and heads.start % group == 0 == heads.stop % group:
        return range(heads.start // group, heads.stop // group)
    return compact(head // group for head in heads)
