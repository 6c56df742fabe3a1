"""The family table. A family is a row of module paths; no algorithm tests a model's class."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rikugan.core.errors import ArgumentError
from rikugan.model.specs.encoder_decoders import ENCODER_DECODERS
from rikugan.model.specs.encoders import ENCODERS
from rikugan.model.specs.image_encoders import IMAGE_ENCODERS, VIT
from rikugan.model.specs.mixers import LFM2, MAMBA, NEMOTRON_H, OLMO_HYBRID
from rikugan.model.specs.spec import BLOCK_FIELDS, ModelSpec
from rikugan.model.specs.tasks import LOADERS, Task

LLAMA = ModelSpec(name="Llama", model_types=("llama",))

GPT2 = ModelSpec(
    name="GPT-2",
    model_types=("gpt2",),
    embed="transformer.wte",
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attn_norm="ln_1",
    attn="attn",
    qkv_proj="attn.c_attn",
    o_proj="attn.c_proj",
    attn_out="attn",
    mlp_norm="ln_2",
    mlp_up="mlp.c_fc",
    mlp_down="mlp.c_proj",
)

NEOX = ModelSpec(
    name="GPT-NeoX",
    model_types=("gpt_neox",),
    embed="gpt_neox.embed_in",
    blocks="gpt_neox.layers",
    final_norm="gpt_neox.final_layer_norm",
    unembed=("embed_out", "lm_head"),
    attn="attention",
    qkv_proj="attention.query_key_value",
    qkv_layout="per_head",
    o_proj="attention.dense",
    attn_out="attention",
    mlp_up="mlp.dense_h_to_4h",
    mlp_down="mlp.dense_4h_to_h",
)

MLLAMA = ModelSpec(
    name="Llama 3.2 Vision (text)",
    model_types=("mllama", "mllama_text_model"),
    embed=("model.embed_tokens", "model.language_model.embed_tokens"),
    blocks=("model.layers", "model.language_model.layers"),
    skipped="cross_attn",
    final_norm=("model.norm", "model.language_model.norm"),
)

NORMS_AFTER: dict[str, Any] = {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
NORMS_LIKE_GLM4: dict[str, Any] = {"attn_out": "post_self_attn_layernorm", "mlp_out": "post_mlp_layernorm"}
_HYBRID: dict[str, Any] = {"linear_attn": "linear_attn", "attn_out": ("self_attn", "linear_attn")}


def _like_llama(name: str, *model_types: str, **changes: Any) -> ModelSpec:
    return ModelSpec(name=name, model_types=model_types, **changes)


def _seeing(name: str, *model_types: str, under: str = "model.language_model", **changes: Any) -> ModelSpec:
    paths = {"embed": f"{under}.embed_tokens", "blocks": f"{under}.layers", "final_norm": f"{under}.norm"}
    return _like_llama(name, *model_types, task="vision-language", **paths | changes)


_QWEN_IMAGES: dict[str, Any] = {"image_tokens": "merged", "rope_index": "model"}
_GEMMA4: dict[str, Any] = NORMS_AFTER | {
    "mlp_norm": "pre_feedforward_layernorm",
    "v_proj": ("self_attn.v_proj", "self_attn.k_proj"),
    "v_norm": "self_attn.v_norm",
    "rotates_each": True,
    "experts": "experts",
    "experts_norm": "pre_feedforward_layernorm_2",
    "layer_embed_out": "post_per_layer_input_norm",
    "layer_scale": "layer_scalar",
}
_QWEN4: dict[str, Any] = _HYBRID | {
    "streams": "hc_count",
    "attn_mixer": "attn_hyper_connection",
    "mlp_mixer": "mlp_hyper_connection",
    **dict.fromkeys(("collapse", "final_norm"), "model.hyper_connection_mixer"),
    **dict.fromkeys(("attn_norm", "mlp_norm")),
}
_QWEN4_END: dict[str, Any] = dict.fromkeys(("collapse", "final_norm"), "model.language_model.hyper_connection_mixer")
HYPER_CONNECTED: dict[str, Any] = {
    "streams": "hc_mult",
    "stream_layout": "stacked",
    "attn_mixer": "attn_hc",
    "mlp_mixer": "ffn_hc",
    "collapse": ("model.hc_head", "model.language_model.hc_head"),
}
_DEEPSEEK4: dict[str, Any] = {"compressed_keys": True, "o_groups": "self_attn.o_a_proj", "o_proj": "self_attn.o_b_proj"}
_LLAMA4: dict[str, Any] = {
    **dict.fromkeys(("mlp", "mlp_out"), "feed_forward"),
    **{f"mlp_{name}": f"feed_forward.{name}_proj" for name in ("gate", "up", "down")},
    "experts": "feed_forward.experts",
    "router": "feed_forward.router",
    "weighs_input": True,
    "shared_down": "feed_forward.shared_expert.down_proj",
    "counts_tokens": True,
}

FAMILIES: list[ModelSpec] = [
    GPT2,
    NEOX,
    LLAMA,
    MLLAMA,
    _like_llama("Mistral", "mistral"),
    _like_llama("Mixtral", "mixtral"),
    _like_llama("Qwen2", "qwen2", "qwen2_vl_text", "qwen2_5_vl_text"),
    _like_llama("Qwen3", "qwen3", "qwen3_vl_text"),
    _like_llama("Qwen3-MoE", "qwen3_moe"),
    _like_llama("Qwen3.5", "qwen3_5_text", **_HYBRID),
    _like_llama("Qwen4", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text", **_QWEN4),
    _like_llama("Llama 4", "llama4_text", **_LLAMA4),
    _like_llama("DeepSeek V2", "deepseek_v2"),
    _like_llama("DeepSeek V3", "deepseek_v3", "deepseek_v32"),
    _like_llama("DeepSeek V4", "deepseek_v4", **HYPER_CONNECTED, **_DEEPSEEK4),
    _like_llama("Gemma 2", "gemma2", mlp_norm="pre_feedforward_layernorm", **NORMS_AFTER),
    _like_llama("Gemma 3", "gemma3_text", mlp_norm="pre_feedforward_layernorm", **NORMS_AFTER),
    _like_llama("Gemma 4", "gemma4_text", "gemma4_unified_text", **_GEMMA4),
    _like_llama("Phi-3", "phi3", qkv_proj="self_attn.qkv_proj", mlp_gate_up="mlp.gate_up_proj"),
    _like_llama("OLMo 2", "olmo2", attn_norm=None, mlp_norm=None, **NORMS_AFTER),
    _like_llama("OLMo 3", "olmo3", attn_norm=None, mlp_norm=None, **NORMS_AFTER),
    OLMO_HYBRID,
    _like_llama("GLM", "glm", mlp_gate_up="mlp.gate_up_proj"),
    _like_llama("GLM-4", "glm4", mlp_gate_up="mlp.gate_up_proj", **NORMS_LIKE_GLM4),
    _like_llama("GLM-4 MoE", "glm4_moe"),
    NEMOTRON_H,
    LFM2,
    MAMBA,
    _like_llama("Granite", "granite", multiplier="residual_multiplier"),
    _like_llama("SmolLM3", "smollm3"),
    _like_llama("gpt-oss", "gpt_oss"),
    _seeing("Qwen2-VL", "qwen2_vl", **_QWEN_IMAGES),
    _seeing("Qwen2.5-VL", "qwen2_5_vl", **_QWEN_IMAGES),
    _seeing("Qwen3-VL", "qwen3_vl", deepstack="deepstack_visual_indexes", **_QWEN_IMAGES),
    _seeing("Qwen3.5 (vision)", "qwen3_5", **_QWEN_IMAGES),
    _seeing("Qwen4 (vision)", "qwen4", "qwen4_moe", "qwen4_exp", **_QWEN_IMAGES, **_QWEN4_END),
    _seeing("Llama 4 (vision)", "llama4", under="language_model.model", unembed="language_model.lm_head"),
    _seeing("InternVL", "internvl", tiling="crop_to_patches"),
    _seeing("LLaVA", "llava"),
    _seeing("Pixtral", "mistral3"),
    _seeing("SmolVLM", "idefics3", "smolvlm", under="model.text_model", tiling="do_image_splitting"),
    _seeing("Gemma 3 (vision)", "gemma3", tiling="do_pan_and_scan"),
    _seeing("Gemma 4 (vision)", "gemma4", "gemma4_unified", image_tokens="positioned"),
    VIT,
]

_registered: list[ModelSpec] = []


def register_spec(spec: ModelSpec) -> None:
    """Use a spec for its `model_types` from now on. Each model is still checked against it before use.

    Args:
        spec: Where the family keeps its parts.

    Raises:
        ArgumentError: It names no `model_types`.

    Example:
        >>> rk.register_spec(rk.ModelSpec(name="Mine", model_types=("mine",), final_norm="model.final_layernorm"))
    """
    if not isinstance(spec, ModelSpec) or not spec.model_types or isinstance(spec.model_types, str):
        raise ArgumentError("register_spec takes a ModelSpec with a tuple of model_types, as in config.model_type.")
    _registered.insert(0, spec)


def registered(model_type: str) -> ModelSpec | None:
    return next((spec for spec in _registered if model_type in spec.model_types), None)


def rows_of(model_type: str) -> list[ModelSpec]:
    """One for each task that the family can have, the usual one first."""
    rows = (*FAMILIES, *ENCODER_DECODERS, *ENCODERS, *IMAGE_ENCODERS)
    return [spec for spec in rows if model_type in spec.model_types]


def listed(model_type: str, task: Task | None = None) -> ModelSpec | None:
    return next((spec for spec in rows_of(model_type) if task in (None, spec.task)), None)


def row_of_class(model_type: str, class_names: Iterable[str]) -> ModelSpec | None:
    """Of a family's rows, the one whose head a model of these classes has. A family with one row has no choice."""
    rows, names = rows_of(model_type), list(class_names)
    if len(rows) == 1:
        return rows[0]
    return next((row for name in names for row in rows if name.endswith(LOADERS[row.task].ending)), None)


def with_blocks_of(outer: ModelSpec, inner: ModelSpec) -> ModelSpec:
    """A vision-language wrapper can hold any language model, whose blocks are laid out as its own family's are."""
    return replace(outer, **{name: getattr(inner, name) for name in BLOCK_FIELDS})
