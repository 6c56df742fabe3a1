"""Many variants of one prompt through the model's own blocks, packed end to end as one sequence.

A variant joins at its first edited layer, with only the positions that can differ. A projection or an MLP computes a
token only if an edit came before it and something reads it afterwards; the rest are copied from the baseline. Attention
is the one step that mixes positions, so there each variant is unpacked beside the baseline's earlier keys and values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import CancelledError
from rikugan.engine.edits.applying import Applier
from rikugan.engine.edits.attending import softmax_of_edited
from rikugan.engine.sweep.baseline import Baseline
from rikugan.model import attention, sites
from rikugan.model.binding.blockcalls import local_parts
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.sites import Site

Moment = tuple[int, int]
"""A block, and a kind of site's place in the order of a pass."""
_ORDER = {kind: index for index, kind in enumerate(sites.AXES)}
_BEFORE_ATTENTION = (sites.Q, sites.K, sites.V, sites.ROT_Q, sites.ROT_K, *sites.SQUARE, sites.GATE)
_INSIDE_MLP = (sites.MLP_PRE, sites.MLP_POST, sites.ROUTER)
UNPACKABLE = (sites.EMBED, sites.DEEPSTACK)
"""These lie outside the blocks."""


def moment_of(site: Site, n_layers: int) -> Moment:
    """A block's output is seen where the next block receives it."""
    if site.layer is None:
        return (n_layers if site.kind == sites.FINAL_NORM else 0, _ORDER[site.kind])
    return (site.layer + 1, 0) if site.kind == sites.RESID_POST else (site.layer, _ORDER[site.kind])


@dataclass(frozen=True, eq=False)
class Fork:
    appliers: Sequence[Applier]
    moment: Moment
    """Of its first edit of its own."""
    start: int
    """Its first position that can differ from the baseline."""


class Pack:
    def __init__(
        self, base: Baseline, forks: Sequence[Fork], observed: Collection[Site], rows: range, frozen: bool
    ) -> None:
        """`forks` are in order of `moment`. Of `observed`, only positions in `rows` need be right.

        With `frozen`, every head's output is the baseline's, until an edit changes it.
        """
        assert base.calls is not None
        self._base, self._calls, self._shape = base, base.calls, base.binding.shape
        self._forks, self._observed, self._rows, self._frozen = forks, observed, rows, frozen
        lengths = [base.length - fork.start for fork in forks]
        self._offsets = [0, *accumulate(lengths)]
        self._owners = torch.repeat_interleave(torch.tensor(lengths))
        self._all_positions = torch.cat([torch.arange(fork.start, base.length) for fork in forks])
        self._edits: dict[Site, list[tuple[int, Applier]]] = {}
        for index, fork in enumerate(forks):
            for applier in fork.appliers:
                self._edits.setdefault(applier.site, []).append((index, applier))
        self._watched = {*observed, *self._edits}
        self._wanted = self._watched | {Site(layer, sites.Z) for layer in range(self._shape.n_layers) if frozen}
        self._joined = 0
        self._seen: dict[Site, Tensor] = {}

    def run(self) -> list[dict[Site, Tensor]]:
        """For each fork, the observed sites at `rows`."""
        binding, n_layers = self._base.binding, self._shape.n_layers
        last = max(moment_of(site, n_layers)[0] for site in self._observed)
        stream = self._calls.inputs[0][:0]
        with binding.observing(self, self._wanted):
            for layer in range(self._forks[0].moment[0], last + 1):
                stream = self._join(layer, stream)
                if layer == n_layers:
                    binding.parts.final_norm.module(stream[None])
                    break
                with self._sparing(layer):
                    stream = self._calls.call(layer, stream, self._positions)
        return [{site: self._of_fork(index, site) for site in self._observed} for index in range(len(self._forks))]

    @property
    def _positions(self) -> Tensor:
        return self._all_positions[: self._offsets[self._joined]]

    def _join(self, layer: int, stream: Tensor) -> Tensor:
        self._joined = sum(fork.moment[0] <= layer for fork in self._forks)
        known = self._calls.inputs[layer]
        new = self._positions[len(stream) :]
        return torch.cat([stream.to(known.device), known[new.to(known.device)]]) if len(new) else stream

    def _of_fork(self, index: int, site: Site) -> Tensor:
        seen, rows, start = self._seen.get(site), self._rows, self._forks[index].start
        if seen is None or len(seen) <= self._offsets[index]:  # it joined after this site
            return self._base.on(site, torch.device("cpu"))[rows.start : rows.stop]
        own = seen[self._offsets[index] : self._offsets[index + 1]][
            max(0, rows.start - start) : max(0, rows.stop - start)
        ]
        if start <= rows.start:
            return own
        return torch.cat([self._base.on(site, own.device)[rows.start : min(start, rows.stop)], own])

    @contextmanager
    def _sparing(self, layer: int) -> Iterator[None]:
        block, positions, n_layers = self._base.binding.parts.blocks[layer], self._positions, self._shape.n_layers
        inside = any(Site(layer, kind) in self._watched for kind in _INSIDE_MLP)
        read = (positions >= self._rows.start) & (positions < self._rows.stop)
        if not all(applier.edit.cellwise for fork in self._forks for applier in fork.appliers):
            read[:] = True  # an edit may look at the positions that nothing else reads
        with ExitStack() as hooks:
            for part, kind in local_parts(block):
                if kind == sites.MLP_IN and (part is block.mlp) == inside:
                    continue  # the MLP is spared as a whole, unless a site within it is watched
                edited = sum(fork.moment <= (layer, _ORDER[kind]) for fork in self._forks)
                needed = torch.arange(len(positions)) < self._offsets[edited]
                if kind == sites.RESID_PRE and self._skips_attention(layer):
                    needed[:] = False
                elif layer == n_layers - 1 and (kind != sites.RESID_PRE or part is block.q_proj):
                    needed &= read
                if not needed.all():
                    tokens = needed.nonzero()[:, 0] if needed.any() else torch.zeros(1, dtype=torch.long)
                    hooks.enter_context(self._calls.computing_only(part, tokens, positions))
            yield

    def _skips_attention(self, layer: int) -> bool:
        return self._frozen and not any(Site(layer, kind) in self._watched for kind in _BEFORE_ATTENTION)

    # The listener

    def visit(self, site: Site, value: Tensor) -> Tensor:
        if self._base.cancel is not None and self._base.cancel.is_set():
            raise CancelledError("The sweep was cancelled.")
        if site not in self._wanted:
            return value
        tokens = shaped = value.reshape(len(self._positions), *self._shape.widths[site])
        if self._frozen and site.kind == sites.Z:
            tokens = self._base.on(site, value.device)[self._positions.to(value.device)]
        for index, applier in self._edits_at(site):
            tokens = tokens.clone() if tokens is shaped else tokens
            own = tokens[self._offsets[index] : self._offsets[index + 1]]
            own.copy_(applier.apply(own, self._forks[index].start))
        if site in self._observed:
            self._seen[site] = tokens.clone() if self._base.binding.overwrites else tokens
        return value if tokens is shaped else tokens.reshape(value.shape)

    def _edits_at(self, site: Site) -> list[tuple[int, Applier]]:
        """Of the forks that have joined. The others get this site from the baseline, its edits included."""
        return [(index, applier) for index, applier in self._edits.get(site, ()) if index < self._joined]

    def rotate(self, layer: int, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._shape.layers[layer].rotary:
            pair = zip(args, (sites.Q, sites.K), strict=False)
            args = (*(self._visit_heads(layer, x, kind)[None].transpose(1, 2) for x, kind in pair), *args[2:])
        return rotation(*args, **kwargs)

    def _visit_heads(self, layer: int, heads_first: Tensor, *kinds: str) -> Tensor:
        """[1, head, token, d] -> [token, head, d]"""
        tokens = heads_first[0].transpose(0, 1)
        for kind in kinds:
            tokens = self.visit(Site(layer, kind), tokens)
        return tokens

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        shape, device = self._shape.layers[layer], call.query.device
        query = self._visit_heads(layer, call.query, *[sites.Q] * (not shape.rotary), sites.ROT_Q)
        key = self._visit_heads(layer, call.key, *[sites.K] * (not shape.rotary), sites.ROT_K)
        value = self._visit_heads(layer, call.value, sites.V)
        if self._skips_attention(layer):
            return query.new_zeros(1, len(query), shape.n_heads, shape.d_value), None
        positions, first = self._positions.to(device), min(fork.start for fork in self._forks[: self._joined])
        owners = self._owners[: len(positions)].to(device)

        def unpacked(tokens: Tensor, around: Tensor, start: int = 0) -> Tensor:
            """[fork, head, pos, d]"""
            if len(tokens) == self._joined * len(around):
                return tokens.unflatten(0, (self._joined, -1)).transpose(1, 2)
            return around.repeat(self._joined, 1, 1, 1).index_put_((owners, positions - start), tokens).transpose(1, 2)

        queries = unpacked(query, query.new_zeros(self._base.length - first, *query.shape[1:]), first)
        keys, values = (
            unpacked(x, self._base.on(Site(layer, k), device)) for x, k in ((key, sites.ROT_K), (value, sites.V))
        )
        visible = attention.visible_keys(self._base.on(Site(layer, sites.KEY_RANGE), device)[first:], self._base.length)
        mixed = self._mix(layer, queries, keys, values, visible, first)
        return mixed.transpose(1, 2)[owners, positions - first].to(query.dtype)[None], None

    def _mix(self, layer: int, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, first: int) -> Tensor:
        shape, squares = self._shape.layers[layer], [Site(layer, kind) for kind in sites.SQUARE]
        key, value = attention.spread(key, shape.n_heads), attention.spread(value, shape.n_heads)
        if not (shape.softcap or shape.sinks or any(map(self._edits_at, squares))):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, scale=shape.scale)

        def edited(site: Site, batch: Tensor, masked: float) -> Tensor:
            batch = batch.clone() if self._edits_at(site) else batch
            for index, applier in self._edits_at(site):
                start = self._forks[index].start
                own, seen = batch[index, :, start - first :], visible[start - first :]
                own.copy_(applier.apply(own, start, seen).masked_fill(~seen, masked))
            return batch

        raw = attention.scores(query, key, visible, shape.scale, shape.softcap)
        weights = softmax_of_edited(layer, raw, edited(squares[0], raw, -torch.inf), shape.sinks)
        return edited(squares[1], weights, 0.0) @ attention.widened(value)
