"""Plain weights for a layer that is adapted or quantised, so that a model built from the config can stand in for it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import rows_at_once
from rikugan.model.adapted.effective import innermost, is_packed, widths, wrapped_layers
from rikugan.model.identity.inventory import copy_in_use
from rikugan.model.placement import execution_device
from rikugan.model.specs.parts import Part
from rikugan.model.weights import is_projection, stored


def in_effect(module: Any) -> nn.Module:
    """The module, less the wrappers that only pass a call on: to the original, or to an adapter's whole copy of it."""
    inner = next((layer for layer in wrapped_layers(module) if layer is not module), None)
    if inner is None or not hasattr(module, "disable_adapters"):
        return module
    if "modules_to_save" in module._modules:
        return in_effect(copy_in_use(module))
    merged = bool(getattr(module, "merged", False))
    return in_effect(inner) if module.disable_adapters != merged else module


def needs_merging(module: nn.Module) -> bool:
    """Whether what it computes is not in weights of its own."""
    module = in_effect(module)
    packed = any(map(is_packed, module.parameters(recurse=False))) or hasattr(module, "qweight")
    return packed or innermost(module) is not module


def is_replaced(module: nn.Module) -> bool:
    """Whether it is no longer the layer that transformers builds."""
    return innermost(module) is not module or needs_merging(module)


def n_weights(layer: nn.Module) -> int:
    """Of a projection or an embedding, by its settings."""
    return math.prod(widths(layer) or (layer.num_embeddings, layer.embedding_dim))  # type: ignore[arg-type]


def can_merge(module: nn.Module) -> bool:
    return is_projection(Part("", module)) or isinstance(innermost(module), nn.Embedding)


def merged_weights(old: Part, new: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Values for the parameters of `new`, which make it compute what `old` does."""
    if isinstance(new, nn.Embedding):
        return {"weight": _table(old.module, new, dtype)}
    weight, bias = stored(old)
    if bias is not None and new.bias is None:
        raise UnsupportedModelError(f"An adapter gives {old.path} a bias, which this model's config has no place for.")
    found = {"weight": weight.T if isinstance(new, nn.Linear) else weight} | ({} if bias is None else {"bias": bias})
    return {name: value.to(dtype).contiguous() for name, value in found.items()}


@torch.no_grad()
def _table(old: nn.Module, new: nn.Embedding, dtype: torch.dtype) -> Tensor:
    """Some embeddings multiply their rows by a constant, and the new one will do so again."""
    device = execution_device(old)
    scale = torch.as_tensor(getattr(innermost(old), "embed_scale", 1.0)).to(device, dtype).float()
    pieces = torch.arange(new.num_embeddings, device=device).split(rows_at_once(new.embedding_dim, device))
    return torch.cat([(old.forward(ids[None])[0] / scale).to(device, dtype) for ids in pieces])
