"""Proof that a plain transformers model computes what it should: in one pass, and token by token with its cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.whole import STREAM, token_types
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.placement import execution_device
from rikugan.model.specs.parts import find_parts

_TOKENS = 24
_STEPS = 3
_TOLERANCE = {"bfloat16": 0.1, "float16": 0.1, "float32": 1e-3, "float64": 1e-6}


def trial_prompt(binding: Binding) -> Encoded:
    """Random tokens, always the same."""
    shape, generator = binding.shape, torch.Generator().manual_seed(0)
    length = min(_TOKENS, shape.context_length or _TOKENS)
    n_tokens = shape.vocab_size if binding.traits.gives_words else shape.n_tokens
    ids = torch.randint(n_tokens // 4, n_tokens // 2, (length,), generator=generator)
    if (stacks := binding.stacks) is not None:  # the first half is the source
        ids[ids == stacks.start_id] += 1
        ids[length // 2 - stacks.doubled : length // 2 + 1] = stacks.start_id
    return Encoded(tuple(ids.tolist()))


@torch.no_grad()
def plain_logits(binding: Binding, model: Any, prompt: Encoded) -> Tensor:
    """[pos, vocab], by the model's own forward: of an encoder-decoder, the decoder's positions. A pooled head gives
    [output].

    `binding` is of the model that it was made from.
    """
    ids = torch.tensor([prompt.ids]).to(execution_device(model.get_input_embeddings()))
    if binding.stacks is not None:
        source, written = ids.tensor_split([binding.stacks.source_length(prompt.ids)], 1)
        halves = {"input_ids": source.contiguous(), "decoder_input_ids": written.contiguous()}
        return model(**halves, use_cache=False).logits[0].cpu().float()
    if binding.traits.generates:
        return model(ids, use_cache=False).logits[0].cpu().float()
    types = {} if binding.separator is None else {"token_type_ids": token_types(ids, binding.separator)}
    if binding.spec.output != STREAM:
        return model(ids, **types).logits[0].cpu().float()
    parts, stream = find_parts(model, binding.spec), model(ids, **types)[STREAM]
    pooled = stream[:, 0] if parts.pooling is None else parts.pooling.module(stream)
    return parts.unembed.module(pooled)[0].cpu().float()


@torch.no_grad()
def verify(
    binding: Binding,
    model: Any,
    reference: Callable[[Encoded], Tensor],
    subject: str,
    against: str,
    verb: str = "exported",
) -> float:
    """The logits' distance from the reference's [pos, vocab], as a share of their spread. Too far is refused.

    The refusal reads "`subject` doesn't compute what `against` does".
    """
    prompt = trial_prompt(binding)
    expected, length = reference(prompt).cpu().float(), len(prompt.ids)

    def distance(logits: Tensor) -> float:
        wanted = expected[-len(logits) :]
        if not binding.traits.gives_words:  # a few outputs, or only one, may have no spread
            least = 1e-12 if binding.traits.output == "embedding" else 1.0
            return float((logits - wanted).norm() / wanted.norm().clamp(min=least))
        return float((logits.cpu().float() - wanted).norm() / (wanted - wanted.mean(-1, keepdim=True)).norm())

    try:
        gaps = [distance(plain_logits(binding, model, prompt))]
        ids = torch.tensor([prompt.ids]).to(execution_device(model.get_input_embeddings()))
        if binding.stacks is not None:
            halves = ids.tensor_split([length // 2], 1)
            gaps.append(distance(_decoded_in_steps(model, binding.new_cache(model), *halves)))
        elif binding.traits.generates and binding.cache_fault is None:
            cache, pieces = binding.new_cache(model), ids.split([length - _STEPS, *[1] * _STEPS], 1)
            gaps.append(distance(torch.cat([model(x, use_cache=True, cache=cache).logits[0] for x in pieces])))
    except Exception as error:  # a family may need what was changed in any number of ways
        raise_if_out_of_memory(error)
        raise UnsupportedModelError(f"{subject} doesn't run: {error}") from error
    if not all(gap <= _TOLERANCE[binding.rounding] for gap in gaps):
        cached = "".join(f" and {gap:.1%} with the cache" for gap in gaps[1:])
        raise UnsupportedModelError(
            f"{subject} doesn't compute what {against} does (off by {gaps[0]:.1%} in one pass{cached}), so it can't "
            f"be {verb} safely."
        )
    return max(gaps)


def _decoded_in_steps(model: Any, cache: Any, source: Tensor, written: Tensor) -> Tensor:
    pieces = written.split([written.shape[1] - _STEPS, *[1] * _STEPS], 1)
    steps = (model(source.contiguous(), decoder_input_ids=x.contiguous(), use_cache=True, cache=cache) for x in pieces)
    return torch.cat([step.logits[0] for step in steps])
