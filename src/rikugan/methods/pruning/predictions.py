"""A window's predictions, to be compared on the model's device. Logits are made a few positions at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.memory import halving, rows_at_once, slices
from rikugan.engine.capture import capture
from rikugan.engine.edits.placing import place_all
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

_FINAL = Site(None, sites.FINAL_NORM)


@dataclass(frozen=True)
class WindowPredictions:
    binding: Binding
    normalized: Tensor
    """[pos, d_model]: the final norm's output."""

    @classmethod
    def of(cls, binding: Binding, ids: Sequence[int], cancel: Cancel, edits: Sequence[Edit] = ()) -> WindowPredictions:
        prompt = Encoded(tuple(ids))
        placed = place_all(edits, binding.shape, prompt, len(ids))
        return cls(binding, capture(binding, [prompt], [_FINAL], edits=[placed], cancel=cancel).values[_FINAL])

    def log_probs(self, positions: range) -> Tensor:
        """[pos, vocab]"""
        with self.binding.using():
            return self.binding.head(self.normalized[positions.start : positions.stop : positions.step]).log_softmax(-1)

    def summed(self, measure: Callable[[range], Tensor], positions: range) -> Tensor:
        """The sum of `measure` over runs of the positions that are short enough for their logits to fit."""
        size = rows_at_once(self.binding.shape.vocab_size, self.normalized.device, bytes_per_cell=24)
        return torch.stack(list(halving(measure, slices(positions, size)))).sum(0)
