"""The logit lens: softmax(head(final_norm(h))), each vector normed by its own statistics, with any scale or soft cap.

The tuned and Jacobian lenses are this lens after a linear map, so they share what follows from being linear: each word
has a direction in the stream, which can be pushed, removed or exchanged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, UnsupportedModelError, index_in
from rikugan.core.memory import require_memory
from rikugan.core.metrics import Answer
from rikugan.core.positions import PositionsLike
from rikugan.methods.layers import Layers
from rikugan.methods.lenses import live, thoughts
from rikugan.methods.lenses.base import Lens, at_depths, streams
from rikugan.methods.lenses.thoughts import Thought
from rikugan.methods.steering import Plan, Rethought
from rikugan.model.inputs.prompts import Input
from rikugan.model.weights import is_plain, parameter
from rikugan.recording.recording import Recording


class LogitLens(Lens):
    kind = "logit"

    def transport(self, stream: Tensor, layer: int) -> Tensor:
        """The stream [..., d_model] of `layer`, as the last block's."""
        return stream

    def pull_back(self, direction: Tensor, layer: int) -> Tensor:
        """The transpose of `transport`'s linear part."""
        return direction

    def scores(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        logits = self._decode(stream, layers)
        return torch.softmax(logits, -1, out=logits)

    def logits(self, rec: Recording, positions: PositionsLike = None) -> Tensor:
        """[layer, pos, vocab]"""
        self.require_current()
        chosen = self.prober.attach(rec).positions(positions)
        size = 8 * len(self.layers) * len(chosen) * rec.shape.vocab_size
        require_memory(size, "These logits", "Ask for fewer positions at a time.")
        return self._decode(streams(rec, self.layers, chosen), self.layers).cpu()

    def _decode(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        """One product for all layers and positions: the unembedding is bound by memory, not arithmetic."""
        stream = stream.to(self.prober.binding.device)
        moved = torch.stack([self.transport(rows, layer) for rows, layer in zip(stream, layers, strict=True)])
        return self.prober.binding.decode(moved.flatten(0, 1)).unflatten(0, moved.shape[:2])

    # Chat

    @property
    def live_layers(self) -> tuple[int, ...]:
        """The layers that were asked for, or else those nearest to the nine depths."""
        return self._asked or at_depths(self.layers, self.prober.shape.n_layers)

    def stream(self, x: Input, max_tokens: int = 200, *args: Any, **options: Any) -> Iterator[live.LensStep]:
        """Each position with its readouts: those of the prompt (of a chat, its last message), then one for each token
        written. It takes the options of `Prober.stream`."""
        self.require_current()
        return live.steps(self, self.prober.stream(x, max_tokens, *args, **options))

    # Changing a thought

    def direction(self, word: Answer, layer: int) -> Tensor:
        """The unit vector in `layer`'s stream that this lens reads as `word`: Jᵀ(w − the vocabulary's mean w)."""
        self.require_current()
        binding = self.prober.binding
        token = binding.vocabulary.word_id(word, binding.shape.vocab_size)
        if (mean := self._from_weights) is None:
            mean = self._from_weights = self._mean_row()
        row = parameter(binding.parts.unembed.module, "weight")[token].to("cpu", torch.float32)
        found = self.pull_back(row - mean, index_in(layer, binding.shape.n_layers, "layer", negative=True)).cpu()
        if not found.norm() > 0:
            raise ArgumentError(f"This lens gives {word!r} no direction at layer {layer}. Choose another word.")
        return found / found.norm()

    def _mean_row(self) -> Tensor:
        head = self.prober.binding.parts.unembed
        if not is_plain(head):
            raise UnsupportedModelError(f"{head.path} is quantised or adapted, so words' directions can't be read.")
        weight = parameter(head.module, "weight")
        return sum((rows.float().sum(0).cpu() for rows in weight.split(4096)), torch.zeros(())) / len(weight)

    def steer(
        self, x: Input | Recording, word: Answer, strength: float = thoughts.STRENGTH, **options: Any
    ) -> Rethought:
        """Add strength × the median residual norm along a word's direction. `options` are those of `rethink`."""
        return self.rethink(x, Thought("steer", word, strength=strength), **options)

    def ablate(self, x: Input | Recording, word: Answer, **options: Any) -> Rethought:
        """Project a word's direction out."""
        return self.rethink(x, Thought("ablate", word), **options)

    def swap(self, x: Input | Recording, word: Answer, to: Answer, **options: Any) -> Rethought:
        """Give each of two words the other's coordinate, as an unedited run of the same tokens has it."""
        return self.rethink(x, Thought("swap", word, to), **options)

    def rethink(
        self,
        x: Input | Recording,
        thought: Thought,
        *,
        position: int | None = None,
        layers: Layers = None,
        **options: Any,
    ) -> Rethought:
        """The reply again with the thought changed from `position` on, beside the original and a random control.

        `x` is a generation, or a prompt for one. `options` are `max_tokens`, `control`, `seed` and `cancel`, and for a
        prompt those of `generate`.
        """
        self.require_current()

        def plan(rec: Recording) -> Plan:
            with self.prober.binding.watch.alone():  # the weights were just read, and needn't be for each layer
                return thought.plan(self, rec, position, layers)

        return Rethought.of(self.prober, x, plan, **options)
