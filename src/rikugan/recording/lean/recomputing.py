"""A layer's sites computed again by the model's own block, from the stored stream, keys and values.

In half precision a pass that is cut differently rounds differently, so the very passes that made the recording are
repeated, and give the same bits. In float32 the cuts are fixed by the segment alone, so a position always reads the
same, in a parent and in its branches. Every pass is checked against the stored lengths of what the block added.

A reader of one position in every layer may do without the same bits: `read_alone` costs it one token, not the run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rikugan.core.errors import OtherModelError
from rikugan.core.memory import slices
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.alone import BlockArguments, block_arguments, hooks_muted
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.feed import Feed
from rikugan.model.inputs.media import Media
from rikugan.model.sites import Site
from rikugan.recording.lean import cache
from rikugan.recording.lean.listener import Restoring
from rikugan.recording.segment import LeanPasses

_FLOAT32_SPAN = 256
_CHUNK = 32
"""Positions that are cached together."""
_TOLERANCE = {"float64": 1e-6, "float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}
"""Wide enough for another device's rounding."""
_image_arguments: WeakKeyDictionary[LeanPasses, tuple[torch.device, list[BlockArguments]]] = WeakKeyDictionary()
"""Of the last pass with an image, so that reading each layer in turn doesn't run the vision tower for each."""


class Recomputation:
    """For one read of one layer, in order of position.

    Args:
        model: Gives the present binding, if this block is as it was. It is called only when something must be computed.
        stored: Reads a stored site over [start, stop).
    """

    def __init__(
        self, layer: int, media: Media | None, model: Callable[[], Binding], stored: Callable[[Site, int, int], Tensor]
    ) -> None:
        self._layer, self._media, self._model, self._stored = layer, media, model, stored
        self._cache: Any = None
        self._n_cached = 0
        self._bound: Binding | None = None

    @property
    def _binding(self) -> Binding:
        """No `cached_property`: in Python 3.11 all instances share its lock, which would deadlock with the model's."""
        if self._bound is None:
            self._bound = self._model()
        return self._bound

    @cached_property
    def _budget(self) -> int:
        return cache.budget()

    def read(self, passes: LeanPasses, site: Site, start: int, stop: int) -> Tensor:
        """[pos, ...] on the CPU."""
        spans = [span for span in self._spans(passes) if span.start < stop and span.stop > start]
        return self._read_from(passes, spans, site, start, stop)

    def read_alone(self, passes: LeanPasses, site: Site, position: int) -> Tensor:
        """[1, ...] on the CPU, from a pass of that token alone, which differs from `read` by one block's rounding."""
        span = next(span for span in self._spans(passes) if position in span)
        whole = not self._binding.traits.causal or (self._media is not None and span.start == 0)
        rotates_alike = self._binding.stable_length(position + 1) == self._binding.stable_length(span.stop)
        if rotates_alike and not whole:
            span = range(position, position + 1)
        return self._read_from(passes, [span], site, position, position + 1)

    def _read_from(self, passes: LeanPasses, spans: Sequence[range], site: Site, start: int, stop: int) -> Tensor:
        chunks = {span: [c for c in slices(span, _CHUNK) if c.start < stop and c.stop > start] for span in spans}
        held = {chunk: cache.get(passes, (site, span, chunk.start)) for span in spans for chunk in chunks[span]}
        missing = [span for span in spans if any(held[chunk] is None for chunk in chunks[span])]
        for span, seen in self._computed(passes, missing, stop):
            near = range(chunks[span][0].start, chunks[span][-1].stop)
            values = self._keep(passes, span, seen, site, near, scanning=stop - start > 1)
            held.update(zip(chunks[span], values.split(_CHUNK), strict=True))
        first = next(iter(held)).start
        return torch.cat([values for values in held.values() if values is not None])[start - first : stop - first]

    def everything(self, passes: LeanPasses, stop: int) -> dict[Site, Tensor]:
        """Each site that the passes lack, up to `stop`, on the CPU. Nothing is cached."""
        pieces: dict[Site, list[Tensor]] = {}
        for span, seen in self._computed(passes, [span for span in self._spans(passes) if span.start < stop], stop):
            for site, values in seen.items():
                pieces.setdefault(site, []).append(values[: stop - span.start].cpu())
        return {site: torch.cat(found) for site, found in pieces.items()}

    def _spans(self, passes: LeanPasses) -> list[range]:
        """The positions that are computed together."""
        ends = passes.ends if passes.exact else (*range(passes.start, passes.stop, _FLOAT32_SPAN)[1:], passes.stop)
        return [range(start, stop) for start, stop in pairwise((passes.start, *ends))]

    def _keep(
        self, passes: LeanPasses, span: range, seen: dict[Site, Tensor], site: Site, near: range, *, scanning: bool
    ) -> Tensor:
        """Cache what is likely to be read next: the other sites `near`, and in a scan the rest of this one."""
        rows = slice(near.start - span.start, near.stop - span.start)
        kept = {each: (near, values[rows]) for each, values in seen.items()}
        if sum(values.nbytes for _, values in kept.values()) > self._budget / 8:
            kept = {site: kept[site]}
        if scanning and seen[site].nbytes <= self._budget * 7 / 8:
            kept[site] = (span, seen[site])
        kept = {each: (positions, values.cpu()) for each, (positions, values) in kept.items()}
        chunks = {
            (each, span, first): chunk.clone()
            for each, (positions, values) in kept.items()
            if values.nbytes <= self._budget
            for first, chunk in zip(positions[::_CHUNK], values.split(_CHUNK), strict=True)
        }
        cache.put(passes, chunks, self._budget)
        positions, values = kept[site]
        return values[near.start - positions.start : near.stop - positions.start]

    def _computed(
        self, passes: LeanPasses, spans: Sequence[range], stop: int
    ) -> Iterator[tuple[range, dict[Site, Tensor]]]:
        """The model is held for a pass of many tokens, or for some of one token each, so that others get their turn."""
        short = all(len(span) == 1 for span in spans)
        for batch in slices(spans, _CHUNK if short else 1):
            binding, found = self._binding, []
            listener = Restoring(binding.shape, self._layer, passes.columns)
            with binding.using(), hooks_muted(binding.model):
                arguments = self._arguments(passes, batch)
                with binding.observing(listener, listener.wanted):
                    for span, given in zip(batch, arguments, strict=True):
                        self._call(passes, span, given[self._layer], listener)
                        found.append(listener.seen)
            if self._n_cached > stop:  # past there, the keys and values may be a parent's and not this recording's
                self._n_cached = 0
            self._verify(passes, batch, found)
            for span, seen in zip(batch, found, strict=True):
                yield span, {site: values for site, values in seen.items() if site not in passes.columns}

    def _arguments(self, passes: LeanPasses, spans: Sequence[range]) -> list[list[BlockArguments]]:
        binding = self._binding
        ids = [passes.token_ids[span.start - passes.start : span.stop - passes.start] for span in spans]
        feeds = [Feed(torch.tensor([own]), span.start, self._media) for span, own in zip(spans, ids, strict=True)]
        if self._media is None or spans[0].start or len(spans) > 1:
            return block_arguments(binding, feeds)
        known = _image_arguments.get(passes)
        if known is None or known[0] != binding.device:
            _image_arguments.clear()
            known = _image_arguments[passes] = (binding.device, block_arguments(binding, feeds)[0])
        return [known[1]]

    def _call(self, passes: LeanPasses, span: range, arguments: BlockArguments, listener: Restoring) -> None:
        binding, layer, device = self._binding, self._layer, self._binding.layer_device(self._layer)
        if span.start and span.start != self._n_cached:
            self._cache = binding.new_cache()
            if layer in binding.cached_layers:
                earlier = (self._stored(Site(layer, kind), 0, span.start) for kind in (sites.ROT_K, sites.V))
                self._cache.update(*(x.to(device).transpose(0, 1)[None] for x in earlier), layer)
        listener.begin(rows := slice(span.start - passes.start, span.stop - passes.start))
        stream = passes.columns[Site(layer, sites.RESID_PRE)][rows].to(device, copy=True)
        arguments.call(binding.parts.blocks[layer].whole.module, stream, self._cache)
        self._n_cached = span.stop if span.start else 0

    def _verify(self, passes: LeanPasses, spans: Sequence[range], found: Sequence[dict[Site, Tensor]]) -> None:
        rows = [position - passes.start for span in spans for position in span]
        for kind in self._binding.shape.layers[self._layer].outputs:
            added = torch.cat([seen[Site(self._layer, kind)] for seen in found])
            stored = passes.columns[Site(self._layer, sites.LENGTHS[kind])][rows, 0]
            measured = widened(added).norm(dim=-1).cpu()
            if not torch.allclose(measured, stored, _TOLERANCE[self._binding.rounding], 1e-6, equal_nan=True):
                raise OtherModelError(
                    f"Block {self._layer} of {self._binding.shape.name} no longer computes what it did when this lean "
                    "recording was made, so only its stream, keys and values can be read. Record again."
                )
