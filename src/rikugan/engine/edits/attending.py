"""Attention in a layer whose scores or pattern are edited or differentiated. The model's kernel shows neither.

The kernel runs as always. Only the heads and query rows that an edit touches are computed again, in pieces, and those
that it changed take the place of the kernel's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rikugan.core.errors import Advice, EditError
from rikugan.core.memory import require_memory
from rikugan.engine.edits.applying import Applier
from rikugan.model import attention, sites
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.indexing import EVERY, IndexList, compact, overlap, picked, rewritten, take
from rikugan.model.shape import LayerShape, ModelShape
from rikugan.model.sites import Site
from rikugan.model.squares import Rewrite, Square, key_heads

_COPIES_OF_A_SELECTION = 4


@dataclass(frozen=True, eq=False)
class Operands:
    """What attention is given for one sequence, with no padding."""

    query: Tensor
    """[head, query, d]"""
    key: Tensor
    """[key head, key, d]. The last key is at the last query's position, and a window may have dropped the first."""
    value: Tensor
    key_range: Tensor
    """[query, 2], on the same device."""
    start: int
    """The first query's position."""

    @property
    def queries(self) -> range:
        return range(self.start, self.start + self.query.shape[1])

    @property
    def keys(self) -> range:
        return range(self.queries.stop - self.key.shape[1], self.queries.stop)

    def square(self, layer: LayerShape, heads: IndexList | None = None, rows: IndexList | None = None) -> Square:
        """`rows` count from the first query. By default it has every head and row."""
        heads = range(layer.n_heads) if heads is None else heads
        rows = range(len(self.queries)) if rows is None else rows
        query, key = take(take(self.query, 1, rows), 0, heads), take(self.key, 0, key_heads(layer, heads))
        return Square(layer, heads, picked(self.queries, rows), self.keys, query, key, take(self.key_range, 0, rows))

    def values_for(self, square: Square) -> Tensor:
        """[key head, key, d]"""
        values = take(self.value, 1, overlap(square.keys, self.keys)[0])
        return take(values, 0, key_heads(square.layer, square.heads))


class EditedAttention:
    """One layer's attention on one sequence. Making it calls the functions among the edits."""

    def __init__(
        self, layer: LayerShape, appliers: Sequence[Applier], operands: Operands, nudge: Rewrite | None = None
    ) -> None:
        """`appliers` are of the layer's scores and pattern. `nudge` is added to the scores after their edits."""
        self._layer, self._operands = layer, operands
        self._rewrites: list[Rewrite] = []
        self.made: list[Rewrite] = []
        """What the edits did, for a recording to keep."""
        self._may_empty_rows: Site | None = None
        for kind in sites.SQUARE:
            for applier in appliers:
                if applier.site.kind == kind:
                    self._add(applier)
            if kind == sites.SCORES and nudge is not None:
                self._rewrites.append(nudge)

    def _add(self, applier: Applier) -> None:
        operands, positions = self._operands, range(self._operands.queries.stop)
        whole = applier.rewrite
        rows, keys = overlap(whole.queries, operands.queries)[0], overlap(whole.keys, positions)[0]
        if not rows or not keys:
            return
        applier.note_mask(operands.key_range, rows, keys)
        queries = picked(operands.queries, rows)
        if (
            applier.site.kind == sites.SCORES
            and applier.may_mask
            and (self._layer.role == "cross" or overlap(keys, queries)[0])
        ):
            self._may_empty_rows = applier.site  # otherwise each query still has itself to attend to
        if applier.edit.cellwise:
            dtype = torch.promote_types(operands.query.dtype, torch.float32)
            self._rewrites.append(applier.rewrite_on(operands.query.device, dtype))
            self.made.append(whole)
            return
        heads = overlap(whole.heads, range(self._layer.n_heads))[0]
        require_memory(
            4 * _COPIES_OF_A_SELECTION * len(heads) * len(rows) * len(keys),
            f"The values for {applier.edit}",
            "It gets all that it selects at once. Select fewer heads, positions or keys"
            + Advice(", or use Edit.zero, set, add or scale, which work in pieces")
            + ".",
            operands.query.device,
        )
        selected = operands.square(self._layer, heads, rows).cells(applier.site.kind, self._rewrites, keys)
        value = applier.change(selected, {1: operands.queries, 2: positions})
        self._rewrites.append(Rewrite(applier.site, "set", heads, queries, keys, value))
        self.made.append(self._rewrites[-1])

    def fill(self, kind: str, out: Tensor) -> None:
        """Write all of the scores or of the pattern, after their edits, to `out` [head, query, key]."""
        with torch.no_grad():
            self._operands.square(self._layer).cells(kind, self._rewrites, range(out.shape[2]), out)

    def output(self, unedited: Tensor) -> Tensor:
        """The kernel's output [query, head, d] -> what the edits make of it."""
        output = unedited
        for rows, heads in self._touched():
            # Made first: small results left between ever larger pieces would keep the host's freed memory from reuse.
            own, done = output.new_empty(len(rows), len(heads), output.shape[2]), 0
            changed = output.new_empty(len(rows), len(heads), 1, dtype=torch.bool)
            for piece, found in self._operands.square(self._layer, heads, rows).pieces(self._mixed):
                for whole, part in zip((own, changed), found, strict=True):
                    whole[done : done + len(piece.queries)] = part.transpose(0, 1)
                done += len(piece.queries)
            output = rewritten(output, [(0, rows), (1, heads)], partial(own.where, changed))
        return output

    def _touched(self) -> Iterator[tuple[IndexList, IndexList]]:
        """Rows of the pass, each with the heads in which just those rows are touched."""
        by_head: dict[int, list[IndexList]] = {}
        for rewrite in self._rewrites:
            rows = overlap(rewrite.queries, self._operands.queries)[0]
            for head in overlap(rewrite.heads, range(self._layer.n_heads))[0]:
                by_head.setdefault(head, []).append(rows)
        alike: dict[frozenset[IndexList], list[int]] = {}
        for head in sorted(by_head):
            alike.setdefault(frozenset(by_head[head]), []).append(head)
        for parts, heads in alike.items():
            yield compact(sorted(set[int]().union(*parts))), compact(heads)

    def _mixed(self, piece: Square) -> tuple[Tensor, Tensor]:
        """Its output [head, query, d], and which rows are to be used [head, query, 1]."""
        raw, scores, weights, pattern = piece.stages(self._rewrites)
        if self._may_empty_rows is not None:
            _require_a_key(self._may_empty_rows, raw, scores)
        own = attention.grouped_product(pattern, attention.widened(self._operands.values_for(piece)))
        # Rows that no edit changed keep the kernel's own bits, so a difference from the baseline is the edit's.
        # But an edit that changes no value may still change a gradient.
        changed = torch.full_like(own[..., :1], torch.is_grad_enabled(), dtype=torch.bool)
        for before, after in ((raw, scores), (weights, pattern)):
            if after is not before:
                changed = changed | (after != before).any(-1, keepdim=True)
        return own, changed


def _require_a_key(site: Site, raw: Tensor, edited: Tensor) -> None:
    """A key at the lowest finite score, which is how masks are often written, counts as none."""
    if ((edited.amax(-1) <= torch.finfo(edited.dtype).min) & raw.amax(-1).isfinite()).any():
        raise EditError(f"The edits of {site.name} leave a query with no key to attend to.")


def edited_output(layer: LayerShape, appliers: Sequence[Applier], operands: Operands, unedited: Tensor) -> Tensor:
    """Unedited attention's output [query, head, d] -> what the edits of its scores and pattern make of it."""
    return EditedAttention(layer, appliers, operands).output(unedited)


class Attending:
    """The edits and the probes of scores and patterns in one pass.

    A probe is one zero that is seen at every cell, so a differentiated site costs only its value and its gradient.
    """

    def __init__(
        self,
        shape: ModelShape,
        places: Sequence[tuple[int, int, int]],
        edits: Mapping[Site, Sequence[tuple[int, Applier]]],
        differentiate: Collection[Site],
        probes: dict[Site, Tensor],
        live: dict[Site, Tensor],
    ) -> None:
        """`places` has each row's first position, and where its tokens start and stop in the pass. Each of `edits`
        comes with its row. Differentiated sites are added to `probes` and `live`, as [row, head, query, key].
        """
        self._shape, self._places, self._edits, self._differentiate = shape, places, edits, differentiate
        self._probes, self._live = probes, live
        self._made: dict[int, list[Rewrite]] = {}
        self.layers = {site.layer for site in (*edits, *differentiate) if site.kind in sites.SQUARE}

    def rewrites(self, row: int) -> tuple[Rewrite, ...]:
        """For a recording, which rebuilds the edited rows from them. They are on the CPU."""
        return tuple(map(_on_host, self._made.get(row, ())))

    def output(self, layer: int, call: AttentionCall, key_ranges: Tensor) -> Tensor:
        """[row, pos, head, d], as the kernel would give it. `key_ranges` [row, query, 2] may have one row for all."""
        unedited, squares = call.run()[0], [Site(layer, kind) for kind in sites.SQUARE]
        probed = [site for site in squares if site in self._differentiate]
        n_keys = max(start + stop - first for start, first, stop in self._places)
        for site in probed:
            zero = attention.widened(call.query.new_zeros(()))
            self._live[site] = zero.new_zeros(*call.query.shape[:3], n_keys)
            self._probes[site] = zero.expand_as(self._live[site]).requires_grad_()
        by_row: dict[int, list[Applier]] = {row: [] for row in range(len(self._places)) if probed}
        for row, applier in (pair for site in squares for pair in self._edits.get(site, ())):
            by_row.setdefault(row, []).append(applier)
        outputs = list(unedited.unbind())
        for row, appliers in by_row.items():
            start, first, stop = self._places[row]
            end = call.key.shape[2] - (call.query.shape[2] - stop)
            key, value = (x[row, :, max(0, end - (start + stop - first)) : end] for x in (call.key, call.value))
            key_range = key_ranges[row % len(key_ranges), first:stop]
            operands = Operands(call.query[row, :, first:stop], key, value, key_range, start)
            of_row = partial(self._of_row, layer, row, appliers, operands)
            outputs[row] = rewritten(outputs[row], [(0, range(first, stop))], of_row)
        return torch.stack(outputs)

    def _of_row(self, layer: int, row: int, appliers: Sequence[Applier], operands: Operands, kernel: Tensor) -> Tensor:
        (_, first, stop), queries = self._places[row], operands.queries
        scores, pattern = (Site(layer, kind) for kind in sites.SQUARE)
        own = (row, slice(None), slice(first, stop), slice(queries.stop))
        probes = {site: self._probes[site][own] for site in (scores, pattern) if site in self._differentiate}
        nudge = Rewrite(scores, "add", EVERY, queries, EVERY, probes[scores]) if scores in probes else None
        edited = EditedAttention(self._shape.layers[layer], appliers, operands, nudge)
        self._made.setdefault(row, []).extend(edited.made)
        for site in probes:
            edited.fill(site.kind, self._live[site][own])
        output = edited.output(kernel)
        if pattern not in probes:
            return output
        # The output is linear in the pattern, so the pattern's gradient needs only V.
        value = attention.widened(operands.value.detach())
        added = attention.grouped_product(take(probes[pattern], 2, operands.keys), value)
        return output + added.transpose(0, 1).to(output.dtype)


def _on_host(rewrite: Rewrite) -> Rewrite:
    value = rewrite.value
    if value is None or (value.is_cpu and not value.requires_grad):
        return rewrite
    return replace(rewrite, value=value.detach().cpu())
