"""Patchscope (Ghandeharioun et al., 2024): put the stream into a target prompt, and let the model say what it holds.

Each layer and position costs one forward pass of the target. The default target is a few examples of repeating
a token, which draw out the next token that the stream stands for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import index_in
from rikugan.core.memory import halving, slices
from rikugan.core.positions import PositionsLike, selector
from rikugan.core.progress import stop_if_cancelled
from rikugan.engine.edits.applying import appliers
from rikugan.engine.edits.placing import place_all
from rikugan.engine.forward import Pass, Row
from rikugan.engine.planning import rows_per_pass
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.methods.layers import Layers, chosen_positions, stream_site
from rikugan.methods.lenses.base import Lens, streams
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Input, encode
from rikugan.recording.recording import Recording

IDENTITY = "tree -> tree; 407 -> 407; quiet -> quiet; x"


class Patchscope(Lens):
    """Made by `p.lens.patchscope`. It reads a stream by putting it into a target prompt."""

    kind = "patchscope"

    def __init__(
        self,
        prober: Runner,
        layers: Layers,
        tokens: PositionsLike,
        top_k: int,
        target: Input,
        at: int | str,
        target_layer: int | None,
    ) -> None:
        super().__init__(prober, layers, tokens, top_k)
        self._target, self._prompt = target, encode(prober.binding, target)
        self._at = chosen_positions(selector(at, "at"), self._prompt)
        n_layers = prober.shape.n_layers
        self._layer = None if target_layer is None else index_in(target_layer, n_layers, "layer", negative=True)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"target_ids": list(self._prompt.ids), "at": self._at, "target_layer": self._layer}

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        if binding.stacks is not None:
            return "it runs the model on plain text, and an encoder-decoder's decoder needs a source too"
        return None if binding.traits.generates else f"{binding.traits.noun} writes no text to describe a stream with"

    def scores(self, stream: Tensor, layers: Sequence[int], cancel: Cancel = None) -> Tensor:
        binding, prompt = self.prober.binding, self._prompt
        edits = [self._edit(vector, layer) for rows, layer in zip(stream, layers, strict=True) for vector in rows]

        def probs(some: list[Edit]) -> Tensor:
            stop_if_cancelled(cancel)
            placed = (place_all(edit, binding.shape, prompt, len(prompt.ids)) for edit in some)
            rows = [Row(prompt.ids, appliers(one, binding.shape), prompt.media) for one in placed]
            return widened(Pass(binding, rows, ()).run_for_metric([-1])[:, 0]).softmax(-1)

        step = 1 if prompt.media else rows_per_pass(binding, len(prompt.ids), logits=1 / len(prompt.ids))
        return torch.cat(list(halving(probs, slices(edits, step)))).unflatten(0, stream.shape[:2])

    def _scores_at(self, rec: Recording, layers: Sequence[int], cancel: Cancel, positions: Sequence[int]) -> Tensor:
        return self.scores(streams(rec, layers, positions), layers, cancel)

    def decode(self, x: Input | Recording, position: int = -1, max_tokens: int = 12) -> dict[int, str]:
        """Put one position's stream into the target prompt, and let the model go on from there.

        Args:
            x: The prompt to read, or a recording.
            position: Whose stream to take.
            max_tokens: How many tokens to add at most.

        Returns:
            By layer, the target's greedy continuation.

        Example:
            >>> p.lens.patchscope(layers=[6]).decode("The Eiffel Tower is in", max_tokens=3)
        """
        rec: Any = self.prober.attach(x) if isinstance(x, Recording) else self.prober.run(x)
        vectors = streams(rec, self.layers, rec.positions(position))[:, 0]
        return {
            layer: self.prober.generate(self._target, max_tokens, edits=self._edit(vector, layer)).continuation
            for layer, vector in zip(self.layers, vectors, strict=True)
        }

    def _edit(self, vector: Tensor, layer: int) -> Edit:
        return Edit.set(stream_site(layer if self._layer is None else self._layer).name, vector, self._at)
