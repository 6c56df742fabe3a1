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
_VIT: dict[str, Any] = {
    "attn_norm": "layernorm_before",
    "attn": "attention",
    **{f"{name}_proj": f"attention.{name}_proj" for name in "qkvo"},
    "attn_out": "attention",
    "mlp_norm": "layernorm_after",
    "mlp_up": "mlp.fc1",
    "mlp_down": "mlp.fc2",
}
_BEIT = _VIT | {"gains": ("lambda_1", "lambda_2"), "gains_into": "drop_path"}
_DATA2VEC = _BEIT | {
    "attn": "attention.attention",
    "own_attention": True,
    "head_count": "num_attention_heads",
    **dict.fromkeys(("o_proj", "attn_out"), "attention.output.dense"),
    **dict.fromkeys(("mlp", "mlp_up"), "intermediate.dense"),
    **dict.fromkeys(("mlp_down", "mlp_out"), "output.dense"),
}
_CLIP: dict[str, Any] = {
    "attn_norm": "layer_norm1",
    "o_proj": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp_up": "mlp.fc1",
    "mlp_down": "mlp.fc2",
}
_MEANS_NORM = "pooler.layernorm"
_EMBEDS: dict[str, Any] = {"task": "embed-image", "embed": None, "unembed": None, "output": "pooler_output"}
_CLASSIFIES: dict[str, Any] = {"task": "classify", "embed": None, "unembed": "classifier"}


_STREAM: dict[str, Any] = _EMBEDS | {"output": "last_hidden_state"}


def _like_vit(name: str, model_type: str, under: str, blocks: str = "layers", **changes: Any) -> ModelSpec:
    paths: dict[str, Any] = {"blocks": f"{under}{blocks}", "final_norm": f"{under}layernorm"}
    return ModelSpec(name=name, model_types=(model_type,), **_VIT | _CLASSIFIES | paths | changes)


def _like_beit(name: str, model_type: str, under: str, blocks: str, layout: dict[str, Any]) -> list[ModelSpec]:
    """It normalises the mean of its patches, and has an identity in the final norm's place."""
    return [
        _like_vit(name, model_type, at, blocks, pooling="patch_mean", head=(f"{at}{_MEANS_NORM}",), **layout | task)
        for at, task in ((under, _CLASSIFIES), ("", _EMBEDS))
    ]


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
VIT = _like_vit("ViT", "vit", "vit.")
IMAGE_ENCODERS: list[ModelSpec] = [
    _like_vit("DeiT", "deit", "deit.", leading=("[CLS]", "[DIST]")),
    *_like_beit("BEiT", "beit", "beit.", "layers", _BEIT),
    *_like_beit("data2vec (vision)", "data2vec-vision", "data2vec_vision.", "encoder.layer", _DATA2VEC),
    _like_vit("ViT-MSN", "vit_msn", "", **_STREAM),
    _like_vit("ViT-MSN", "vit_msn", "vit."),
    _like_vit("I-JEPA", "ijepa", "", pooling="mean", **_STREAM),
    _like_vit("I-JEPA", "ijepa", "ijepa.", pooling="mean"),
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
    """A tower may bring its projection, or lack its head. A classifier may have two heads, or pool otherwise."""
    if hasattr(model, "distillation_classifier"):
        return replace(spec, pooling="first_two", unembed="cls_classifier", second_unembed="distillation_classifier")
    if any(step.endswith(_MEANS_NORM) for step in spec.head) and not model.config.use_mean_pooling:
        return replace(spec, pooling=None, head=())
    if spec.model_types == _PROJECTING.model_types and hasattr(model, "visual_projection"):
        return _PROJECTING
    if spec.pooling == "head" and not hasattr(model, "head"):
        return replace(spec, pooling="mean", output="last_hidden_state")
    return spec
