"""A plan as a real model, proved to compute what its preview does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.engine import runs
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model import surgery
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.whole import token_types
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.placement import execution_device

_TOKENS = 24
_STEPS = 3
_TOLERANCE = {"bfloat16": 0.1, "float16": 0.1, "float32": 1e-3, "float64": 1e-6}


def build(binding: Binding, plan: PrunePlan) -> Any:
    with binding.using():
        model = surgery.without_layers(binding, plan.kept(binding.shape), plan.corrections)
    verify(binding, plan, model)
    return model


@torch.no_grad()
def verify(binding: Binding, plan: PrunePlan, model: Any) -> float:
    """The logits' distance from the preview's, as a share of their spread: in one pass, and token by token."""
    shape = binding.shape
    length = min(_TOKENS, shape.context_length or _TOKENS)
    ids = torch.randint(
        shape.vocab_size // 4, shape.vocab_size // 2, (1, length), generator=torch.Generator().manual_seed(0)
    )
    expected = runs.run(binding, Encoded(tuple(ids[0].tolist())), plan.edits, None).logits()
    ids = ids.to(execution_device(model.get_input_embeddings()))

    def distance(logits: Tensor) -> float:
        wanted = expected[-len(logits) :]
        return float((logits.cpu().float() - wanted).norm() / (wanted - wanted.mean(-1, keepdim=True)).norm())

    try:
        if binding.traits.generates:
            gaps = [distance(model(ids, use_cache=False).logits[0])]
            cache, pieces = binding.new_cache(model), ids.split([length - _STEPS, *[1] * _STEPS], 1)
            gaps.append(distance(torch.cat([model(x, use_cache=True, cache=cache).logits[0] for x in pieces])))
        else:
            types = {} if binding.separator is None else {"token_type_ids": token_types(ids, binding.separator)}
            gaps = [distance(model(ids, **types).logits[0])]
    except Exception as error:  # a family may need one of the dropped layers in any number of ways
        raise_if_out_of_memory(error)
        raise UnsupportedModelError(
            f"{shape.name} doesn't run without the layers {list(plan.drop)}: {error}"
        ) from error
    if not all(gap <= _TOLERANCE[binding.rounding] for gap in gaps):
        cached = "".join(f" and {gap:.1%} with the cache" for gap in gaps[1:])
        raise UnsupportedModelError(
            f"Without the layers {list(plan.drop)}, {shape.name} doesn't compute what the preview does (off by "
            f"{gaps[0]:.1%} in one pass{cached}), so it can't be pruned safely."
        )
    return max(gaps)
