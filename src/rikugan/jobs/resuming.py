"""Saved work goes on only if the model still computes what it did. A hook changes that, and no digest shows it."""

from __future__ import annotations

from dataclasses import replace

import torch

from rikugan.core.errors import OtherModelError
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, encode
from rikugan.model.precision import HALVES
from rikugan.model.stamp import ModelStamp

_TOKENS = 32
_NUMBERS = 16


def job_stamp(binding: Binding) -> ModelStamp:
    """The model's stamp, with a few numbers from its final stream on fixed tokens. It costs one short pass."""
    shape = binding.shape
    if not binding.traits.reads_text:
        return ModelStamp.of(shape)
    ids = [(3 + 7 * position) % min(shape.n_tokens, 256) for position in range(_TOKENS)][: shape.context_length]
    final = capture(binding, [encode(binding, ids[:-2]) if shape.stacks else Encoded(tuple(ids))], [FINAL]).values[
        FINAL
    ]
    outputs = final.float().mean(0)[:_NUMBERS].nan_to_num(0, 0, 0)
    return replace(ModelStamp.of(shape), outputs=outputs.tolist())


def require_same_outputs(saved: ModelStamp, now: ModelStamp, binding: Binding, advice: str) -> None:
    if saved.outputs is None or now.outputs is None:
        return
    then, present = torch.tensor(saved.outputs), torch.tensor(now.outputs)
    if (then - present).norm() > (5e-2 if binding.rounding in HALVES else 3e-3) * then.norm():
        raise OtherModelError(
            f"{now.name} has changed since this work was saved: with the same weights it computes something else, as "
            "when a hook is added or removed. " + advice
        )
