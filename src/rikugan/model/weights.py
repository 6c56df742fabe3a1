"""A layer's matrices in one orientation for every family: activations multiply from the left, as in TransformerLens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.specs.parts import Part

if TYPE_CHECKING:
    from rikugan.model.binding.binding import Binding

Linear = tuple[Tensor, Tensor | None]
"""A weight [in, out] and its bias."""


@dataclass(frozen=True, eq=False, repr=False)
class LayerWeights(Mapping[str, Tensor]):
    """Float32 copies on the CPU. A matrix or bias that the layer doesn't have is None, and no key of the mapping."""

    W_Q: Tensor | None = None  # head, d_model, d_head
    W_K: Tensor | None = None  # kv head, d_model, d_head
    W_V: Tensor | None = None  # kv head, d_model, d_head
    W_O: Tensor | None = None  # head, d_head, d_model
    W_in: Tensor | None = None  # d_model, d_mlp
    W_gate: Tensor | None = None  # d_model, d_mlp
    W_out: Tensor | None = None  # d_mlp, d_model
    b_Q: Tensor | None = None
    b_K: Tensor | None = None
    b_V: Tensor | None = None
    b_O: Tensor | None = None
    b_in: Tensor | None = None
    b_gate: Tensor | None = None
    b_out: Tensor | None = None

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self) if getattr(self, field.name) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Tensor:
        found = vars(self).get(name)
        if not isinstance(found, Tensor):
            raise KeyError(f"This layer has no {name}. It has {', '.join(self)}.")
        return found

    def __repr__(self) -> str:
        return "LayerWeights(" + ", ".join(f"{name} {list(value.shape)}" for name, value in self.items()) + ")"


def parameter(module: nn.Module, name: str) -> Tensor:
    """A weight's real values. An offloaded one is a `meta` tensor, with which arithmetic gives garbage and no error."""
    value: Tensor = getattr(module, name)
    if not value.is_meta:
        return value.detach()
    with align_module_device(module, "cpu"):
        value = getattr(module, name).detach().clone()
    if value.is_meta:
        raise UnsupportedModelError("This model's weights are on the `meta` device, so they have no values. Load them.")
    return value


def is_plain(part: Part) -> bool:
    """False for quantised layers and adapters, whose `weight` is not what they multiply by."""
    return type(part.module) in (nn.Linear, Conv1D) and parameter(part.module, "weight").element_size() >= 2


def linear(part: Part) -> Linear:
    """A projection in float32 on the CPU. It may share memory with the model, so never write to it."""
    module = part.module
    if not is_plain(part):
        raise UnsupportedModelError(
            f"{part.path} is a {type(module).__name__}, not a plain matrix, so its weights can't be read. "
            "Load the model unquantised, with any adapters merged. Activations and edits work as it is."
        )
    weight = parameter(module, "weight").to("cpu", torch.float32)
    bias = None if module.bias is None else parameter(module, "bias").to("cpu", torch.float32)
    return (weight if isinstance(module, Conv1D) else weight.T), bias


def attention_weights(binding: Binding, layer: int) -> dict[str, Tensor | None]:
    block, shape = binding.parts.blocks[layer], binding.shape.layers[layer]
    found: dict[str, Tensor | None] = {}
    heads = (shape.n_heads, shape.n_kv_heads, shape.n_kv_heads)
    for letter, n_heads, (weight, bias) in zip("QKV", heads, qkv(binding, layer), strict=False):
        size = shape.d_value if letter == "V" else shape.d_head
        gated = letter == "Q" and sites.GATE in shape.paths  # each head's Q, then its gate
        if weight.shape[1] == n_heads * size * (1 + gated):
            found[f"W_{letter}"] = weight.unflatten(1, (n_heads, -1))[..., :size].transpose(0, 1)
            found[f"b_{letter}"] = None if bias is None else bias.unflatten(0, (n_heads, -1))[..., :size]
    if block.o_proj and sites.Z in shape.paths:
        weight, found["b_O"] = linear(block.o_proj)
        found["W_O"] = weight.unflatten(0, (shape.n_heads, -1))
    return found


def mlp_weights(binding: Binding, layer: int) -> dict[str, Tensor | None]:
    block = binding.parts.blocks[layer]
    found: dict[str, Tensor | None] = {}
    if sites.MLP_POST not in binding.shape.layers[layer].paths:
        return found
    if block.mlp_gate_up:
        weight, bias = linear(block.mlp_gate_up)
        found["W_gate"], found["W_in"] = weight.chunk(2, 1)
        found["b_gate"], found["b_in"] = (None, None) if bias is None else bias.chunk(2)
    for name, part in (("in", block.mlp_up), ("gate", block.mlp_gate), ("out", block.mlp_down)):
        if part:
            found[f"W_{name}"], found[f"b_{name}"] = linear(part)
    return found


def layer_weights(binding: Binding, layer: int) -> LayerWeights:
    with binding.using():
        found = attention_weights(binding, layer) | mlp_weights(binding, layer)
        return LayerWeights(**{name: value.clone() for name, value in found.items() if value is not None})


def qkv(binding: Binding, layer: int) -> list[Linear]:
    block, shape = binding.parts.blocks[layer], binding.shape.layers[layer]
    if sites.V not in shape.paths:
        return []
    if block.q_proj and block.k_proj and block.v_proj:
        return [linear(block.q_proj), linear(block.k_proj), linear(block.v_proj)]
    if block.qkv_proj is None:
        return []

    def cut(fused: Tensor) -> list[Tensor]:
        if binding.spec.qkv_layout == "per_head":
            return [part.flatten(-2) for part in fused.unflatten(-1, (shape.n_heads, 3, -1)).unbind(-2)]
        sizes = [shape.n_heads * shape.d_head, shape.n_kv_heads * shape.d_head, shape.n_kv_heads * shape.d_value]
        return list(fused.split(sizes, -1))

    weight, bias = linear(block.qkv_proj)
    return list(zip(cut(weight), [None] * 3 if bias is None else cut(bias), strict=True))
