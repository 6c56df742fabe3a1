"""The table of vision towers, by the `model_type` of a vision config. The defaults are CLIP's layout."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rikugan.model.specs.spec import Path
from rikugan.model.towers.patches import Arrangement

HOMES = ("model.vision_tower", "model.vision_model", "model.visual", "vision_model")
BLOCKS = (
    "encoder.layers",
    "vision_model.encoder.layers",
    "encoder.layer",
    "transformer.layers",
    "model.layers",
    "blocks",
)


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """Paths are relative to a block. `q`, `k` and `v` are the last modules before the rotation."""

    arrangement: Arrangement = "crops"
    leading: int = 0
    trailing: int = 0
    attn: Path = "self_attn"
    q: Path = "self_attn.q_proj"
    k: Path = "self_attn.k_proj"
    v: Path = "self_attn.v_proj"
    qkv: Path = None
    o_proj: Path = ("self_attn.out_proj", "self_attn.o_proj")
    attn_out: Path = "self_attn"
    mlp_norm: Path = "layer_norm2"
    mlp: Path = "mlp"
    mlp_pre: Path = ("mlp.gate_proj", "mlp.fc1", "mlp.linear_fc1")
    mlp_down: Path = ("mlp.down_proj", "mlp.fc2", "mlp.linear_fc2")
    mlp_out: Path = "mlp"
    gains: tuple[str, str] | None = None
    """The block's own parameters that multiply what attention and the MLP add."""


WITHOUT_BLOCKS = ("gemma4_unified_vision",)
_PLAIN = TowerSpec()
_QWEN = TowerSpec(
    arrangement="merged",
    attn="attn",
    q=None,
    k=None,
    v=None,
    qkv="attn.qkv",
    o_proj="attn.proj",
    attn_out="attn",
    mlp_norm="norm2",
)
TOWERS: dict[str, TowerSpec] = {
    "clip_vision_model": replace(_PLAIN, leading=1),
    **dict.fromkeys(("siglip_vision_model", "idefics3_vision", "smolvlm_vision"), _PLAIN),
    **{
        f"{name}_vision": _QWEN
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4")
    },
    "internvl_vision": TowerSpec(
        leading=1,
        attn="attention",
        q="attention.q_norm",
        k="attention.k_norm",
        v="attention.v_proj",
        o_proj="attention.projection_layer",
        attn_out="attention",
        mlp_norm="layernorm_after",
        gains=("lambda_1", "lambda_2"),
    ),
    "pixtral": TowerSpec(
        arrangement="sized",
        attn="attention",
        q="attention.q_proj",
        k="attention.k_proj",
        v="attention.v_proj",
        o_proj="attention.o_proj",
        attn_out="attention",
        mlp_norm="ffn_norm",
        mlp="feed_forward",
        mlp_pre="feed_forward.gate_proj",
        mlp_down="feed_forward.down_proj",
        mlp_out="feed_forward",
    ),
    "llama4_vision_model": replace(_PLAIN, trailing=1, mlp_norm="post_attention_layernorm"),
    "gemma4_vision": TowerSpec(
        arrangement="listed",
        q="self_attn.q_norm",
        k="self_attn.k_norm",
        v="self_attn.v_norm",
        attn_out="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_out="post_feedforward_layernorm",
    ),
}
