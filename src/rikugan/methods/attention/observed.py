"""One plain pass, from which patterns are rebuilt some rows at a time; and the attention sinks that it shows.

A sink is a token whose stream is far longer than the others', and on which most queries put far more than an even
share. Attention alone would also flag punctuation and the last few tokens, which only their neighbours can see.
A vision-language model also parks attention on patches of ordinary length (SmolVLM: the last, whatever the picture).
So a patch counts too if most of the later text, in most layers, gives it far more than the others of its crop.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import CancelledError, NumericalError
from rikugan.core.memory import fitting, require_memory
from rikugan.engine import planning
from rikugan.engine.edits.attending import Operands
from rikugan.engine.forward import Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.engine.sinks import SINK_NORM
from rikugan.methods.attention.layout import image_facts
from rikugan.model import attention, sites
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.indexing import IndexList, as_tensor, compact, constant, overlap, put, take
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.model.squares import Found, Square

SINK_SHARE = 2
PATCH_SHARE = 5
_FEWEST_WORDS = 4


class TappedPass(Pass):
    """A pass that hands over each layer's stream and attention as it reaches them, on their own device.

    `on_stream` gets the stream that enters each of `layers`, [row, pos, d_model]. `on_attention` gets the first row's
    operands and the kernel's output [row, pos, head, d]. The pass goes on with what they return.
    """

    def __init__(
        self,
        binding: Binding,
        rows: Sequence[Row],
        layers: Collection[int],
        on_stream: Callable[[int, Tensor], Tensor],
        on_attention: Callable[[int, Operands, Tensor], Tensor],
        *,
        differentiate: Collection[Site] = (),
        cancel: Cancel = None,
    ) -> None:
        self._streams = {Site(layer, sites.RESID_PRE) for layer in layers}
        super().__init__(binding, rows, self._streams, differentiate=differentiate, cancel=cancel)
        self._on_stream, self._on_attention = on_stream, on_attention

    def visit(self, site: Site, value: Tensor) -> Tensor:
        if site.layer is not None and site in self._streams:
            return self._on_stream(site.layer, value)
        return super().visit(site, value)

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        output, rest = super().attend(layer, call)
        query, key, value = (x[0].detach() for x in (call.query, call.key, call.value))
        return self._on_attention(layer, Operands(query, key, value, self._key_ranges_of(call)[0], 0), output), rest


def check_cancel(cancel: Cancel) -> None:
    if cancel is not None and cancel.is_set():
        raise CancelledError("The run was cancelled.")


class Observed:
    """Each layer's Q and K stay on its device. If all of them wouldn't fit there, they wait on the host."""

    def __init__(self, binding: Binding, prompt: Encoded, cancel: Cancel) -> None:
        shape = binding.shape
        self.prompt, self.length, self._shape, self._cancel = prompt, len(prompt.ids), shape, cancel
        self._layers = [layer for layer, own in enumerate(shape.layers) if sites.PATTERN in own.paths]
        self._devices: dict[int, torch.device] = {}
        self._held: dict[int, list[Tensor]] = {}
        self._on_host = self._must_wait_on_host(binding)
        norms: list[Tensor] = []

        def measure(layer: int, stream: Tensor) -> Tensor:
            norms.append(attention.widened(stream[0]).norm(dim=1).to(binding.device))
            return stream

        row = Row(prompt.ids, media=prompt.media)
        forward = TappedPass(binding, [row], self._layers, measure, self._hold, cancel=cancel)
        by_token = not (binding.traits.generates or binding.traits.pooled)
        logits = (
            forward.run_for_metric([shape.answer_position(prompt.ids, prompt.spans)]) if by_token else forward.run()
        )
        self.logits = attention.widened(logits[0, -1]).cpu()
        self._norms = dict(zip(self._layers, torch.stack(norms).cpu() if norms else (), strict=True))
        if self.logits.isnan().any():
            broken = [layer for layer, own in self._norms.items() if not own.isfinite().all()]
            raise NumericalError(
                f"The model gives NaN on this input, from before {f'layer {broken[0]}' if broken else 'its logits'}. "
                "Check its weights, or load it in float32 or bfloat16."
            )

    def _must_wait_on_host(self, binding: Binding) -> bool:
        planning.require_pass(binding, self.length, "This run", "Use fewer tokens.")
        sizes: dict[torch.device, int] = {}
        for index in self._layers:
            layer, device = self._shape.layers[index], binding.layer_device(index)
            cells = self.length * (layer.n_heads + layer.n_kv_heads) * layer.d_head
            sizes[device] = sizes.get(device, 0) + cells * binding.dtype.itemsize
        if all(fitting(size, device) > 1 for device, size in sizes.items()):
            return False
        require_memory(sum(sizes.values()), "This run", "Use fewer tokens.")
        return True

    def _hold(self, layer: int, operands: Operands, output: Tensor) -> Tensor:
        self._devices[layer] = device = operands.query.device
        place = "cpu" if self._on_host else device
        kept = (x.to(place, copy=True, memory_format=torch.contiguous_format) for x in (operands.query, operands.key))
        self._held[layer] = [*kept, operands.key_range]
        return output

    def device(self, layer: int) -> torch.device:
        return self._devices[layer]

    def pieces(
        self, layer: int, work: Callable[[Square], Found], queries: Sequence[int] | None = None
    ) -> Iterator[Found]:
        """`work` on all heads and some of the queries at a time, in rising order, as in `Square.pieces`."""

        def checked(piece: Square) -> Found:
            check_cancel(self._cancel)
            return work(piece)

        query, key, key_range = (x.to(self.device(layer)) for x in self._held[layer])
        rows = None if queries is None else compact(sorted(queries))
        square = Operands(query, key, key[..., :0], key_range, 0).square(self._shape.layers[layer], rows=rows)
        return (found for _, found in square.pieces(checked))

    @cached_property
    def sinks(self) -> list[int]:
        found = torch.zeros(self.length, dtype=torch.bool)
        for layer, every in self._norms.items():
            own = self._shape.working(Site(layer, sites.K), self.prompt.ids)
            norms = torch.nn.functional.pad(
                every[own.start : own.stop], (own.start, self.length - own.stop), value=torch.nan
            )
            if len(suspects := ((norms > SINK_NORM * norms.nanmedian()) & ~found).nonzero().flatten()):
                drawn, seen = sum(
                    self.pieces(layer, partial(_votes, compact(suspects.tolist()))), torch.zeros(())
                ).cpu()
                found[suspects] = 2 * drawn > seen
        return sorted({*found.nonzero().flatten().tolist(), *self._parked_patches()})

    def facts(self, read: Sequence[int]) -> dict[str, Any]:
        """What a map needs beside its values."""
        return {"read": list(read), "sinks": self.sinks, "image": image_facts(self.prompt.media, self.sinks)}

    def _parked_patches(self) -> list[int]:
        media = self.prompt.media
        if media is None or self.length - media.end < _FEWEST_WORDS:
            return []
        visual, words = media.layout.visual, range(media.end, self.length)
        tiles = tuple(media.layout.tiles or [0] * len(visual))

        def favoured(piece: Square) -> Tensor:
            weights = _mean_weights(compact(visual), piece)
            crop = constant(tiles, weights.device)
            crops = (crop[:, None] == torch.arange(max(tiles) + 1, device=crop.device)).to(weights.dtype)
            even = (weights @ crops / crops.sum(0)) @ crops.T
            return (weights > PATCH_SHARE * even).sum(0)

        device = self.device(self._layers[0])
        counts = [reduce(torch.add, self.pieces(layer, favoured, words)).to(device) for layer in self._layers]
        votes = (2 * torch.stack(counts).cpu() > len(words)).sum(0)
        return torch.tensor(visual)[2 * votes > len(self._layers)].tolist()


def _mean_weights(keys: IndexList, piece: Square) -> Tensor:
    """[query, key] at `keys`, averaged over the heads."""
    here, places = overlap(keys, piece.keys)
    found = take(piece.stages().pattern, 2, here).mean(0)
    weights = found.new_zeros(len(piece.queries), len(keys))
    put(weights, 1, places, found)
    return weights


def _votes(keys: IndexList, piece: Square) -> Tensor:
    """[2, key]: how many other queries give the key far more than an even share, and how many see it."""
    first, stop = piece.key_range.T[..., None]
    at, queries = as_tensor(keys, first.device), as_tensor(piece.queries, first.device)
    sees = (first <= at) & (at < stop) & (queries[:, None] != at)
    drawn = (_mean_weights(keys, piece) * (stop - first) > SINK_SHARE) & sees
    return torch.stack([drawn.sum(0), sees.sum(0)])
