"""What a survey's pass shows of a layer's streams, its own embedding, and keys that aren't plainly its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.model import sites
from rikugan.model.shape import LayerShape
from rikugan.model.specs.parts import Block
from rikugan.model.weights import parameter

_BORROWED = "It attends with layer {0}'s K and V, so K before its rotation is blocks.{0}.attn.hook_k."
_HAS_HEADS = "What each head gives is attn.hook_z."
_COMPRESSED = (
    "Its heads use one vector as both K and V, and may attend to summaries of many tokens, so it has no pattern over "
    f"tokens. {_HAS_HEADS}"
)
_BESIDE = "Its router, its experts and its dense MLP each read hook_resid_mid through a norm of their own."
_BEFORE_Z = (sites.Q, sites.K, sites.V, sites.ROT_Q, sites.ROT_K, *sites.SQUARE)


def lender(handed: Mapping[int, tuple[Tensor, Tensor]], key: Tensor, value: Tensor) -> int | None:
    """The layer whose kernel was handed this very K and V. The model may have copied them to another device."""

    def same(theirs: Tensor, ours: Tensor) -> bool:
        return theirs.shape == ours.shape and torch.equal(theirs.to(ours), ours)

    return next((layer for layer, (k, v) in reversed(list(handed.items())) if same(k, key) and same(v, value)), None)


def completed(shape: LayerShape, block: Block, seen: Mapping[str, Tensor]) -> LayerShape:
    """`seen` has the layer's sites, by kind."""
    found: dict[str, Any] = {}
    scale = float(parameter(block.whole.module, block.layer_scale)) if block.layer_scale else 1.0
    if sites.LAYER_EMBED in seen:
        found["d_layer_embed"] = seen[sites.LAYER_EMBED].shape[-1]
    if sites.ATTN_IN in seen:
        _require_no_other_writer(block)
        found |= {"additive": False, "rescaled": True}
    elif found or scale != 1:
        found |= {"additive": False, "stream_scale": scale}
    if shape.kv_from is not None and shape.rotary:
        shape = _without(shape, sites.K, _BORROWED.format(shape.kv_from))
    if (block.compressed_keys or block.head_count) and block.attn and block.o_proj and not shape.n_heads:
        n_heads = getattr(block.attn.module, block.head_count or "num_heads", 1)
        found["paths"] = shape.paths | {sites.Z: block.o_proj.path}
        found["missing"] = {kind: why for kind, why in shape.missing.items() if kind != sites.Z}
        found["missing"] |= {
            kind: _COMPRESSED if block.compressed_keys else f"{shape.missing[kind]} {_HAS_HEADS}" for kind in _BEFORE_Z
        }
        found |= {"n_heads": n_heads, "n_kv_heads": 1 if block.compressed_keys else n_heads}
        found |= dict.fromkeys(("d_head", "d_value"), seen[sites.Z].shape[2:].numel() // n_heads)
    shape = replace(shape, **found)
    return _without(shape, sites.MLP_IN, _BESIDE) if block.experts_norm else shape


def _require_no_other_writer(block: Block) -> None:
    parts = (block.attn, block.mlp, block.attn_norm, block.mlp_norm)
    known = {own.module for part in parts if part for own in part.in_the_model}
    for name, module in block.whole.module.named_children():
        if module not in known and next(module.parameters(), None) is not None:
            raise UnsupportedModelError(
                f"{block.whole.path}.{name} writes to the streams beside attention and the MLP, and has no site."
            )


def _without(shape: LayerShape, kind: str, reason: str) -> LayerShape:
    paths = {each: path for each, path in shape.paths.items() if each != kind}
    return replace(shape, paths=paths, missing=shape.missing | {kind: reason})
