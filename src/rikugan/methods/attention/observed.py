"""One plain pass, from which patterns are rebuilt some rows at a time; and the attention sinks that it shows.

A sink is a token whose stream is far longer than the others', and on which most queries put far more than an even
share. Attention alone would also flag punctuation and the last few tokens, which only their neighbours can see.
A vision-language model also parks attention on patches of ordinary length (SmolVLM: the last, whatever the picture).
So a patch counts too if most of the later text, in most layers, gives it far more than the others of its crop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import CancelledError, NumericalError
from rikugan.core.memory import free_memory, require_memory
from rikugan.engine import storage
from rikugan.engine.forward import Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.engine.sinks import SINK_NORM
from rikugan.methods.attention.layout import image_facts
from rikugan.model import attention, sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.recording.reader import Reader

SINK_SHARE = 2
PATCH_SHARE = 5
_FEWEST_WORDS = 4
_CELLS_AT_ONCE = 4_000_000
_BYTES_PER_CELL = 32


class Observed:
    def __init__(self, binding: Binding, prompt: Encoded, cancel: Cancel, also: Sequence[Site] = ()) -> None:
        shape = binding.shape
        self.prompt, self.length, self._shape, self._cancel = prompt, len(prompt.ids), shape, cancel
        self._layers = [layer for layer, own in enumerate(shape.layers) if sites.PATTERN in own.paths]
        wanted = [Site(layer, kind) for layer in self._layers for kind in (sites.PATTERN, sites.RESID_PRE)]
        kept = storage.columns_for([*wanted, *also])
        require_memory(self.length * storage.bytes_per_position(shape, kept), "This run", "Use fewer tokens.")
        forward = Pass(binding, [Row(prompt.ids, media=prompt.media)], kept, cancel=cancel)
        self.logits = attention.widened(forward.run()[0, -1]).cpu()
        self._reader = Reader(shape, [forward.segment()], prompt.ids, lambda _: binding)
        if self.logits.isnan().any():
            broken = [layer for layer in self._layers if not self.read(layer, sites.RESID_PRE).isfinite().all()]
            raise NumericalError(
                f"The model gives NaN on this input, from before {f'layer {broken[0]}' if broken else 'its logits'}. "
                "Check its weights, or load it in float32 or bfloat16."
            )

    def read(self, layer: int | None, kind: str) -> Tensor:
        self._check_cancel()
        return attention.widened(self._reader.read(Site(layer, kind), 0, self.length))

    def rows(self, layer: int, queries: Sequence[int] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """(queries, their rows [head, query, key]), in order and in pieces of bounded size."""
        cells = min(_CELLS_AT_ONCE, free_memory() // _BYTES_PER_CELL)
        step = max(1, cells // (self._shape.layers[layer].n_heads * self.length))
        chosen = torch.arange(self.length) if queries is None else torch.tensor(sorted(queries))
        for piece in chosen.split((chosen // step).unique(return_counts=True)[1].tolist()):
            self._check_cancel()
            start, stop = int(piece[0]), int(piece[-1]) + 1
            found = self._reader.read(Site(layer, sites.PATTERN), start, stop)
            yield piece, found if len(piece) == stop - start else found[:, piece - start]

    @cached_property
    def sinks(self) -> list[int]:
        found = torch.zeros(self.length, dtype=torch.bool)
        for layer in self._layers:
            norms = self.read(layer, sites.RESID_PRE).norm(dim=1)
            if len(suspects := ((norms > SINK_NORM * norms.median()) & ~found).nonzero().flatten()):
                found[suspects] = self._draw_attention(layer, suspects)
        return sorted({*found.nonzero().flatten().tolist(), *self._parked_patches()})

    def facts(self, read: Sequence[int]) -> dict[str, Any]:
        """What a map needs beside its values."""
        return {"read": list(read), "sinks": self.sinks, "image": image_facts(self.prompt.media, self.sinks)}

    def _draw_attention(self, layer: int, keys: Tensor) -> Tensor:
        first, stop = self._reader.read(Site(layer, sites.KEY_RANGE), 0, self.length).T[..., None]
        sees = (first <= keys) & (keys < stop) & (torch.arange(self.length)[:, None] != keys)
        shares = torch.cat([rows[..., keys].mean(0) for _, rows in self.rows(layer)]) * (stop - first)
        return 2 * ((shares > SINK_SHARE) & sees).sum(0) > sees.sum(0)

    def _parked_patches(self) -> list[int]:
        media = self.prompt.media
        if media is None or self.length - media.end < _FEWEST_WORDS:
            return []
        visual, words = torch.tensor(media.layout.visual), range(media.end, self.length)
        crops = torch.nn.functional.one_hot(torch.tensor(media.layout.tiles or [0] * len(visual))).float()
        votes = torch.zeros(len(visual))
        for layer in self._layers:
            weights = torch.cat([rows[..., visual].mean(0) for _, rows in self.rows(layer, words)]).float()
            even = (weights @ crops / crops.sum(0)) @ crops.T
            votes += 2 * (weights > PATCH_SHARE * even).sum(0) > len(words)
        return visual[2 * votes > len(self._layers)].tolist()

    def _check_cancel(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise CancelledError("The run was cancelled.")
