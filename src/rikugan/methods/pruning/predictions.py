"""A window's predictions, to be compared on the model's device. Logits are made a few positions at a time.

A classifier or an embedding model predicts no words, so its text has no right answers and no perplexity. Its damage is
how far its outputs move from the whole model's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.memory import halving, rows_at_once, slices
from rikugan.core.metrics import divergence
from rikugan.engine.capture import capture
from rikugan.engine.edits.placing import place_all
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.framing import class_id, closing
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.shape import ModelShape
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


def measure_of(shape: ModelShape) -> str:
    """The name under which the damage is reported."""
    if shape.traits.output == "embedding":
        return "cosine_distance"
    return "logit_change" if shape.separate_outputs else "kl"


def words_in(binding: Binding, ids: Sequence[int]) -> slice:
    """All but the opening and closing tokens."""
    return slice(int(ids[0] == class_id(binding)), len(ids) - len(closing(binding)))


def outputs_of(binding: Binding, ids: Sequence[int], cancel: Cancel, edits: Sequence[Edit] = ()) -> Tensor:
    """[row, output], on the CPU: one row for the text, or one for each of its tokens."""
    return _through_the_head(binding, ids, WindowPredictions.of(binding, ids, cancel, edits).normalized)


def outputs_from(binding: Binding, ids: Sequence[int], last: Tensor) -> Tensor:
    """The same, from the stream [pos, d_model] after the last block."""
    with binding.using():
        normalized = binding.call(binding.parts.final_norm, last.to(binding.dtype))
    return _through_the_head(binding, ids, normalized)


def _through_the_head(binding: Binding, ids: Sequence[int], normalized: Tensor) -> Tensor:
    if not binding.traits.pooled:
        normalized = normalized[words_in(binding, ids)]
    elif binding.shape.pooling is None:
        normalized = normalized[:1]
    with binding.using():
        return binding.outputs(normalized[None])[0].cpu().double()


def damage_of(shape: ModelShape, before: Tensor, after: Tensor) -> Tensor:
    """Summed over the rows."""
    if shape.traits.output == "embedding":
        return (1 - torch.cosine_similarity(before, after, -1)).clamp(min=0).sum()
    if shape.separate_outputs:
        return (after - before).abs().mean(-1).sum()
    return divergence(before.log_softmax(-1), after.log_softmax(-1)).clamp(min=0).sum()


def answer_text(binding: Binding, outputs: Tensor) -> str:
    """A classifier's top class: of each token, or of the text with its probability or its logit."""
    names = [binding.vocabulary.label(best) for best in outputs.argmax(-1).tolist()]
    if not binding.traits.pooled:
        return " → " + " ".join(names)
    if binding.shape.separate_outputs:
        return f" → {names[0]} (logit {outputs.max():.3g})"
    return f" → {names[0]} ({outputs.softmax(-1).max():.0%})"
