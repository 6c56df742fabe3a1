"""What the survey's pass of an encoder-decoder shows, beyond what that of any model does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import Advice, UnsupportedModelError
from rikugan.model import sites
from rikugan.model.readout import Readout
from rikugan.model.seq2seq.stacks import Stacks
from rikugan.model.shape import ModelShape
from rikugan.model.specs.parts import Parts


def stacks_of(model: Any, parts: Parts) -> Stacks | None:
    if (seam := parts.seam) is None:
        return None
    settings = (getattr(model, "generation_config", None), model.config)
    named = (getattr(each, name, None) for name in ("decoder_start_token_id", "bos_token_id") for each in settings)
    if (start := next((token for token in named if isinstance(token, int)), None)) is None:
        raise UnsupportedModelError("Its config has no decoder_start_token_id, so its decoder has no first token.")
    ours, theirs = (getattr(part and part.module, "weight", None) for part in (parts.embed, seam.decoder_embed))
    if ours is not None and theirs is not None and not _same(ours, theirs):
        raise UnsupportedModelError("Its encoder and its decoder have embeddings of their own, and Rikugan reads one.")
    return Stacks(seam.n_encoder, start, doubled=start == getattr(model.config, "eos_token_id", None))


def _same(one: Tensor, other: Tensor) -> bool:
    unread = one is other or one.is_meta or other.is_meta
    return one.shape == other.shape and (unread or torch.equal(one, other.to(one.device)))


def trial_ids(stacks: Stacks) -> list[int]:
    words = [token for token in range(3, 10) if token != stacks.start_id]
    return [*words[:3], *[stacks.start_id] * (1 + stacks.doubled), *words[3:5]]


def with_input_scale(readout: Readout, normalized: Tensor, given: Tensor) -> Readout:
    """T5 divides the final norm's output by √d_model before a tied unembedding, which is a factor on the logits."""
    normalized, factor = normalized[:, -given.shape[1] :].to(given), given.shape[-1] ** -0.5
    if torch.equal(normalized, given):
        return readout
    if torch.equal(normalized * factor, given):
        return replace(readout, times=readout.times * factor)
    raise UnsupportedModelError("The model changes its last stream before the unembedding in a way of its own.")


def completed(shape: ModelShape, stacks: Stacks, parts: Parts, first: torch.dtype) -> ModelShape:
    """With each layer's role, and the modules at which a decoder's block is cut in two."""
    if shape.dtype != str(first).removeprefix("torch."):
        raise UnsupportedModelError(
            f"{shape.name} turns its stream from {first} to {shape.dtype} on the way, since float16 would overflow. "
            + Advice("Load it with dtype='bfloat16' or 'float32'.", page="Load it in bfloat16 or float32.")
        )
    layers = []
    for index, layer in enumerate(shape.layers):
        role = stacks.role(index)
        leaves = parts.blocks[index + {"encoder": 0, "decoder": 1, "cross": -1}[role]].whole.path
        missing = dict.fromkeys(layer.missing, _WITH_CROSS_ATTENTION) if role == "decoder" else layer.missing
        layers.append(replace(layer, role=role, paths=layer.paths | {sites.RESID_POST: leaves}, missing=missing))
    return replace(shape, layers=tuple(layers), stacks=stacks)


_WITH_CROSS_ATTENTION = "It is a decoder block's self-attention. The block's MLP is in the next layer."
