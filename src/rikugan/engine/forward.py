"""One forward pass with edits applied and sites kept. Every run, token, batch and gradient goes through here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, CancelledError, EditError, UnsupportedModelError
from rikugan.engine.edits.applying import Applier
from rikugan.engine.edits.attending import Attending
from rikugan.model import sites
from rikugan.model.binding.binding import Binding, Feed
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.inputs.media import Media
from rikugan.model.sites import Site
from rikugan.recording.segment import Segment

FINAL = Site(None, sites.FINAL_NORM)
_MEASURES = {length: kind for kind, length in sites.LENGTHS.items()}


@dataclass(frozen=True)
class Row:
    """One sequence of a batch: the tokens of this pass, and its own edits."""

    ids: Sequence[int]
    appliers: Sequence[Applier] = ()
    media: Media | None = None
    """A row with an image is alone in its batch."""


class Pass:
    """Shorter rows are padded on the right, which no real position of a causal model can see."""

    def __init__(
        self,
        binding: Binding,
        rows: Sequence[Row],
        keep: Collection[Site],
        *,
        start: int = 0,
        cache: Any = None,
        differentiate: Collection[Site] = (),
        cancel: threading.Event | None = None,
        keep_edited: bool = True,
    ) -> None:
        self._binding = binding
        self._keep_edited = keep_edited
        self._rows = rows
        self._keep = keep
        self._start = start
        self._length = max(len(row.ids) for row in rows)
        self._cache = cache
        self._differentiate = differentiate
        if cancel is not None and not hasattr(cancel, "is_set"):
            raise ArgumentError(
                f"cancel= takes a threading.Event, to be set when the work should stop, not {cancel!r}."
            )
        self._cancel = cancel
        self._edits: dict[Site, list[tuple[int, Applier]]] = {}
        for index, row in enumerate(rows):
            for applier in row.appliers:
                if applier.reaches(start, start + len(row.ids)):
                    self._edits.setdefault(applier.site, []).append((index, applier))
        self._measured = {site.sibling(_MEASURES[site.kind]): site for site in keep if site.kind in _MEASURES}
        self._wanted = {*keep, *self._edits, *differentiate, *self._measured}
        self._attends = {site.layer for site in (*self._edits, *differentiate) if site.kind in sites.SQUARE}
        self._columns: dict[Site, Tensor] = {}
        self._newest: tuple[Tensor, Tensor] | None = None
        self._key_ranges: dict[tuple[Any, ...], tuple[Any, Tensor, Tensor]] = {}
        self._normalized: Tensor | None = None
        self._tapped: set[int] = set()
        self._copying_from: set[torch.device] = set()
        self.probes: dict[Site, Tensor] = {}
        """A zero added at each differentiated site. Its gradient is the site's, even in a frozen model."""
        self.live: dict[Site, Tensor] = {}
        """The value of each differentiated site, as a node of the graph."""

    def run(self, *, inference: bool = False) -> Tensor:
        """The model's own logits at the last position, [row, 1, vocab]."""
        ids = torch.tensor([[*row.ids, *[row.ids[-1]] * (self._length - len(row.ids))] for row in self._rows])
        feed, grad = (
            Feed(ids, self._start, self._rows[0].media, self._cache, inference),
            bool(self._differentiate),
        )
        logits = self._binding.forward(feed, self, self._wanted, grad=grad)
        for device in self._copying_from:
            torch.cuda.synchronize(device)
        for layer, shape in enumerate(self._binding.shape.layers):
            if sites.PATTERN in shape.paths and layer not in self._tapped:
                raise UnsupportedModelError(
                    f"Layer {layer}'s attention went round the tap, so its edits and recordings would be wrong. "
                    "Was the model changed after it was bound? Bind it again with rk.Prober(model, tokenizer)."
                )
        return logits

    def run_for_metric(self, positions: Sequence[int]) -> Tensor:
        """Logits [row, pos, vocab] at some positions of this pass, unembedded in float32."""
        self._wanted.add(FINAL)
        with self._binding.using(grad=bool(self._differentiate)):
            self.run()
            assert self._normalized is not None
            chosen = self._normalized[:, list(positions)]
            return self._binding.head(chosen.flatten(0, 1)).unflatten(0, chosen.shape[:2])

    def segment(self, row: int = 0) -> Segment:
        distinct = {id(column): column for column in self._columns.values()}
        views = {key: column[row and row % column.shape[0]] for key, column in distinct.items()}  # a mask has one row
        columns = {site: views[id(column)] for site, column in self._columns.items()}
        whole = Segment(self._start, self._start + self._length, columns)
        return whole.until(self._start + len(self._rows[row].ids))

    # The listener

    def visit(self, site: Site, value: Tensor) -> Tensor:
        if self._cancel is not None and self._cancel.is_set():
            raise CancelledError("The run was cancelled.")
        if site not in self._wanted:
            return value
        shaped = value
        if site.kind == sites.Z or value.ndim == 2:  # heads side by side, or tokens of all rows in one list
            shaped = value.reshape(len(self._rows), self._length, *self._binding.shape.widths[site])
        result = self._probe(site, self._edit(site, shaped)) if self._edits or self._differentiate else shaped
        if site.kind == sites.FINAL_NORM:
            self._normalized = result
        if site in self._keep or (self._keep_edited and site in self._edits):
            self._store(site, result)
        if site in self._measured:
            wide = torch.promote_types(result.dtype, torch.float32)
            self._store(self._measured[site], torch.linalg.vector_norm(result, dim=-1, keepdim=True, dtype=wide))
        return value if result is shaped else result if shaped is value else result.reshape(value.shape)

    def rotate(self, layer: int, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._binding.shape.layers[layer].rotary:
            query, key = (self._visit_heads(layer, x, kind) for x, kind in zip(args, (sites.Q, sites.K), strict=False))
            args = (query, key, *args[2:])
        return rotation(*args, **kwargs)

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        self._tapped.add(layer)
        rotary = self._binding.shape.layers[layer].rotary
        call.query = self._visit_heads(layer, call.query, *([] if rotary else [sites.Q]), sites.ROT_Q)
        call.key = self._visit_cached(layer, call.key, *([] if rotary else [sites.K]), sites.ROT_K)
        call.value = self._visit_cached(layer, call.value, sites.V)
        if (mask := Site(layer, sites.KEY_RANGE)) in self._keep:
            self._columns[mask] = self._key_range(call)[1]
        if layer not in self._attends:
            return call.run()
        lengths, store = [len(row.ids) for row in self._rows], self._store if self._keep_edited else None
        shape = self._binding.shape
        attending = Attending(shape, self._start, lengths, self._edits, self._differentiate, self._probe, store)
        return attending.output(layer, call, self._key_range(call)[0]), None

    # Attention

    def _visit_heads(self, layer: int, heads_first: Tensor, *kinds: str) -> Tensor:
        before = after = heads_first.transpose(1, 2)
        for kind in kinds:
            after = self.visit(Site(layer, kind), after)
        return heads_first if after is before else after.transpose(1, 2)

    def _visit_cached(self, layer: int, whole: Tensor, *kinds: str) -> Tensor:
        """K or V. The kernel is handed the cache's own tensor, so an edit in place is kept for later tokens."""
        if self._cache is None:
            return self._visit_heads(layer, whole, *kinds)
        new = whole.narrow(2, -self._length, self._length)
        if self._edits and any(Site(layer, kind) in self._edits for kind in kinds):
            if layer not in self._binding.cached_layers:
                raise EditError(
                    f"Layer {layer} doesn't cache the K and V that it attends with, so they can't be edited in a "
                    "generation. Edit them in a run, or edit attn.hook_pattern."
                )
            new.copy_(self._visit_heads(layer, new.clone(), *kinds))
        else:
            self._visit_heads(layer, new, *kinds)
        return whole

    def _key_range(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """On the layer's device, and as stored. Layers that share a mask share the work."""
        identity = call.mask_identity
        if identity not in self._key_ranges:
            found = call.key_range(self._start + self._length)
            self._key_ranges[identity] = (call.mask, found, found[None].cpu())  # holding the mask keeps its id unique
        return self._key_ranges[identity][1:]

    # Edits and storage

    def _edit(self, site: Site, batch: Tensor) -> Tensor:
        if site not in self._edits:
            return batch
        rows, axis = list(batch.unbind()), site.position_axis
        for index, applier in self._edits[site]:
            length = len(self._rows[index].ids)
            real, padding = rows[index].split([length, self._length - length], axis)
            edited = applier.apply(real, self._start)
            rows[index] = edited if length == self._length else torch.cat([edited, padding], axis)
        return torch.stack(rows)

    def _probe(self, site: Site, value: Tensor) -> Tensor:
        if site not in self._differentiate:
            return value
        self.probes[site] = torch.zeros_like(value, requires_grad=True)
        self.live[site] = value + self.probes[site]
        return self.live[site]

    def _store(self, site: Site, value: Tensor) -> None:
        """Keep the tensor itself where that is safe and wastes nothing; a slice would keep its whole buffer alive."""
        if self._newest is None or self._newest[0] is not value:
            kept = value.detach() if value.requires_grad else value
            if not kept.is_cpu:
                self._copying_from |= {kept.device} if kept.is_cuda else set()
                kept = kept.to("cpu", non_blocking=kept.is_cuda)
            elif self._binding.overwrites or kept.untyped_storage().nbytes() != kept.nbytes:
                kept = kept.clone(memory_format=torch.contiguous_format)
            self._newest = (value, kept)
        self._columns[site] = self._newest[1]
