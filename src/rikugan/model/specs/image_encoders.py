"""The table of image encoders, with a row for each head. Of CLIP and SigLIP, the sites are the image side's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rikugan.model.specs.spec import ModelSpec

_DINO: dict[str, Any] = {
    "any_size": True,
    "attn_norm": "norm1",
    "attn": "attention",
    **{f"{name}_proj": f"attention.{name}_proj" for name in "qkvo"},
    "attn_out": "layer_scale1",
    "mlp_norm": "norm2",
    "mlp_up": ("mlp.up_proj", "mlp.fc1"),
    "mlp_down": ("mlp.down_proj", "mlp.fc2"),
    "mlp_out": "layer_scale2",
}
_CLIP: dict[str, Any] = {
    "attn_norm": "layer_norm1",
    "o_proj": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp_up": "mlp.fc1",
    "mlp_down": "mlp.fc2",
}
_EMBEDS: dict[str, Any] = {"task": "embed-image", "embed": None, "unembed": None, "output": "pooler_output"}
_CLASSIFIES: dict[str, Any] = {"task": "classify", "embed": None, "unembed": "classifier"}


def _dino(name: str, model_type: str) -> list[ModelSpec]:
    row = ModelSpec(name=name, model_types=(model_type,), **_DINO)
    under: dict[str, Any] = {"blocks": f"{model_type}.encoder.layer", "final_norm": f"{model_type}.layernorm"}
    return [
        replace(row, **_EMBEDS, blocks="encoder.layer", final_norm="layernorm"),
        replace(row, **_CLASSIFIES, **under, pooling="first_and_patch_mean"),
    ]


def _clip(model_type: str, under: str, **changes: Any) -> ModelSpec:
    """It normalises only its class token, so that norm is a step of the head."""
    own: dict[str, Any] = {"blocks": f"{under}encoder.layers", "final_norm": None, "head": (f"{under}post_layernorm",)}
    return ModelSpec(name="CLIP", model_types=(model_type,), **_CLIP, **_EMBEDS | own | changes)


def _siglip(model_type: str, under: str, **changes: Any) -> ModelSpec:
    own: dict[str, Any] = {
        "blocks": f"{under}encoder.layers",
        "final_norm": f"{under}post_layernorm",
        "pooling": f"{under}head",
    }
    return ModelSpec(name="SigLIP", model_types=(model_type,), **_CLIP, **_EMBEDS | own | changes)


_PROJECTING = _clip("clip_vision_model", "vision_model.", unembed="visual_projection", output="image_embeds")
IMAGE_ENCODERS: list[ModelSpec] = [
    *_dino("DINOv2", "dinov2"),
    *_dino("DINOv2 with registers", "dinov2_with_registers"),
    _clip("clip", "vision_model.", unembed="visual_projection", compares="tokens"),
    _clip("clip", "vision_model.", **_CLASSIFIES, head=(), pooling="patch_mean", output="logits"),
    _clip("clip_vision_model", ""),
    _siglip("siglip", "vision_model.", compares="padded"),
    _siglip("siglip", "vision_model.", **_CLASSIFIES, pooling="mean", output="logits"),
    _siglip("siglip_vision_model", ""),
]


def with_parts_of(spec: ModelSpec, model: Any) -> ModelSpec:
    """A tower that comes alone may bring its projection, or lack its head."""
    if spec.model_types == _PROJECTING.model_types and hasattr(model, "visual_projection"):
        return _PROJECTING
    if spec.pooling == "head" and not hasattr(model, "head"):
        return replace(spec, pooling="mean", output="last_hidden_state")
    return spec
