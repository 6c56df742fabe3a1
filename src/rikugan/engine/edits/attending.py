"""Attention in a layer whose scores or pattern are edited or differentiated. The model's kernel shows neither."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.errors import EditError
from rikugan.engine.edits.applying import Applier
from rikugan.model import attention, sites
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site


def softmax_of_edited(layer: int, raw: Tensor, edited: Tensor, sinks: Sequence[float] | None) -> Tensor:
    """A key at the lowest finite score, which is how masks are often written, counts as none."""
    if edited is not raw and (edited.amax(-1) <= torch.finfo(edited.dtype).min).any() and raw.amax(-1).isfinite().all():
        raise EditError(f"The edits of blocks.{layer}.{sites.SCORES} leave a query with no key to attend to.")
    return attention.pattern(edited, sinks)


@dataclass(frozen=True)
class Attending:
    """What one pass asks of attention."""

    shape: ModelShape
    start: int
    lengths: Sequence[int]
    """Of each row of the batch, without its padding."""
    edits: Mapping[Site, Sequence[tuple[int, Applier]]]
    """Each with the row that it belongs to."""
    differentiate: Collection[Site]
    probe: Callable[[Site, Tensor], Tensor]
    store: Callable[[Site, Tensor], None] | None

    def output(self, layer: int, call: AttentionCall, key_range: Tensor) -> Tensor:
        """[row, pos, head, d], as the kernel would give it. `key_range` [query, 2] is on the layer's device."""
        shape, end = self.shape.layers[layer], self.start + max(self.lengths)
        visible = attention.visible_keys(key_range, end)

        def from_position_zero(windowed: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(windowed, (0, 0, end - windowed.shape[2], 0))
            return attention.widened(attention.spread(padded, shape.n_heads))

        raw = attention.scores(call.query, from_position_zero(call.key), visible, shape.scale, shape.softcap)
        scores = self._visit(Site(layer, sites.SCORES), raw, visible, -torch.inf)
        weights = softmax_of_edited(layer, raw, scores, shape.sinks)
        edited = self._visit(Site(layer, sites.PATTERN), weights, visible, 0.0)
        output = (edited @ from_position_zero(call.value)).transpose(1, 2).to(call.query.dtype)
        if not self.differentiate:
            # Rows that no edit changed keep the kernel's own bits, so a difference from the baseline is the edit's.
            changed = ((scores != raw) | (edited != weights)).any(-1).transpose(1, 2)
            output = torch.where(changed[..., None], output, call.run()[0])
        return output.contiguous()

    def _visit(self, site: Site, value: Tensor, visible: Tensor, masked: float) -> Tensor:
        """An edit never lifts the mask: a token that could see the future would not be the same with a cache."""
        if site in self.edits:
            rows = list(value.unbind())
            for index, applier in self.edits[site]:
                length = self.lengths[index]
                edited = applier.apply(rows[index][:, :length], self.start, visible[:length])
                rows[index] = torch.cat([edited, rows[index][:, length:]], 1)
            value = torch.stack(rows).masked_fill(~visible, masked)
            if self.store is not None:
                self.store(site, value)
        return self.probe(site, value)
