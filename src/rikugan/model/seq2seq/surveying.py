"""What the survey's pass of an encoder-decoder shows, beyond what that of any model does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import Advice, UnsupportedModelError
from rikugan.model import sites
from rikugan.model.adapted.effective import innermost
from rikugan.model.readout import Readout
from rikugan.model.seq2seq.stacks import Stacks
from rikugan.model.shape import ModelShape
from rikugan.model.specs.parts import Part, Parts
from rikugan.model.weights import parameter


def stacks_of(model: Any, parts: Parts) -> Stacks | None:
    if (seam := parts.seam) is None:
        return None
    settings = (getattr(model, "generation_config", None), model.config)
    named = (getattr(each, name, None) for name in ("decoder_start_token_id", "bos_token_id") for each in settings)
    if (start := next((token for token in named if isinstance(token, int)), None)) is None:
        raise UnsupportedModelError("Its config has no decoder_start_token_id, so its decoder has no first token.")
    doubled = start == getattr(model.config, "eos_token_id", None)
    return Stacks(seam.n_encoder, start, doubled, _embed_apart(parts.embed or seam.decoder_embed, seam.decoder_embed))


def _embed_apart(encoder: Part, decoder: Part) -> bool:
    tables = [innermost(part.module) for part in (encoder, decoder)]
    if getattr(tables[0], "weight", None) is getattr(tables[1], "weight", None):
        return False
    one, other = (parameter(table, "weight") for table in tables)
    if one.shape != other.shape:
        raise UnsupportedModelError(
            f"Its encoder's embeddings have the shape {list(one.shape)} and its decoder's {list(other.shape)}, and "
            "Rikugan shows both stacks as one stream, of one width and one vocabulary."
        )
    return not torch.equal(one, other.to(one.device))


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
        lacking = (kind for kind in layer.missing if role == "decoder" and not kind.startswith("attn."))
        missing = layer.missing | dict.fromkeys(lacking, _WITH_CROSS_ATTENTION)
        layers.append(replace(layer, role=role, paths=layer.paths | {sites.RESID_POST: leaves}, missing=missing))
    return replace(shape, layers=tuple(layers), stacks=stacks)


_WITH_CROSS_ATTENTION = "It is a decoder block's self-attention. The block's MLP is in the next layer."
