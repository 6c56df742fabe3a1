"""Layouts to try on an architecture that has no row. They are guesses, so one is used only if the self-check passes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rikugan.model.specs.families import HYPER_CONNECTED, NORMS_AFTER, NORMS_LIKE_GLM4
from rikugan.model.specs.spec import ModelSpec


def _under(parents: tuple[str, ...], *names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for parent in parents for name in names)


def _names(words: str) -> tuple[str, ...]:
    return tuple(words.split())


_ROOTS = _names("model transformer model.decoder model.language_model gpt_neox gpt_neox_japanese biogpt backbone")
_ATTN = _names("self_attn attn.attention attn attention self_attention multi_head_attention norm_attn_norm.attn")
_MIXERS = _names("linear_attn conv mamba temporal_block mixer")
_MLP = _names("mlp feed_forward ffn block_sparse_moe mlp_block shared_mlp")
_FIRST_NORM = _names(
    "input_layernorm ln_1 norm_1 attention_layernorm operator_norm self_attn_layer_norm ln_attn attn_norm layernorm1 "
    "temporal_pre_norm norm_attn_norm.norm_1"
)
_SECOND_NORM = _names(
    "post_attention_layernorm ln_2 norm_2 feedforward_layernorm ffn_norm pre_ff_layernorm pre_feedforward_layernorm "
    "ln_mlp mlp_norm layernorm2 channel_pre_norm norm_attn_norm.norm_2"
)
_FINAL_NORM = _names("norm ln_f final_layernorm final_layer_norm layer_norm norm_f embedding_norm final_norm layernorm")
_OUTPUT = _under(_ATTN, "o_proj", "out_proj", "c_proj", "dense", "Wo")
_DOWN = _under(_MLP, "down_proj", "w2", "c_proj", "fc2", "fc_out", "dense_4h_to_h", "Wo") + _names(
    "shared_mlp.output_linear ffn.2"
)
_UP = _under(_MLP, "up_proj", "w3", "c_fc", "fc1", "fc_in", "dense_h_to_4h") + _names("ffn.0")
_GATE_UP = _under(_MLP, "gate_up_proj", "Wi") + _names("shared_mlp.input_linear")

_BEFORE = ModelSpec(
    name="unlisted, with norms before",
    embed=_under(_ROOTS, "embed_tokens", "wte", "word_embeddings", "embed_in", "embeddings", "w", "tokens_embed"),
    blocks=_under(_ROOTS, "layers", "h", "blocks"),
    final_norm=_under(_ROOTS, *_FINAL_NORM),
    unembed=("lm_head", "embed_out", "output_projection", "proj_out"),
    attn_norm=_FIRST_NORM,
    attn=_ATTN,
    linear_attn=_MIXERS,
    own_attention=True,
    q_proj=_under(_ATTN, "q_proj", "Wq"),
    k_proj=_under(_ATTN, "k_proj", "Wk"),
    v_proj=_under(_ATTN, "v_proj", "Wv"),
    attn_gate=_under(_ATTN, "gate_proj", "g_proj", "q_gate_proj"),
    o_proj=_OUTPUT,
    attn_out=(*_ATTN, *_MIXERS),
    multiplier=("residual_multiplier", "residual_scale"),
    mlp_norm=(*_SECOND_NORM, *_FIRST_NORM),  # a parallel block has one norm for both
    mlp=_MLP,
    mlp_gate=_under(_MLP, "gate_proj", "w1"),
    mlp_up=_UP,
    mlp_gate_up=_GATE_UP,
    mlp_activation="mlp.gelu_impl",
    mlp_down=_DOWN,
    experts=_under(_MLP, "experts"),
    router=_under(_MLP, "gate", "router"),
    shared_down=_under(_under(_MLP, "shared_experts", "shared_expert", "shared_mlp"), "down_proj"),
    mlp_out=_MLP,
)
_SANDWICHED: dict[str, Any] = {
    "attn_out": ("post_norm1", "post_operator_norm", "post_attention_layernorm"),
    "mlp_norm": ("pre_feedforward_layernorm", "pre_mlp_layernorm", *_SECOND_NORM),
    "mlp_out": ("post_norm2", "post_ffn_norm", "post_feedforward_layernorm", "post_mlp_layernorm"),
}
_FLAT_MLP: dict[str, Any] = {"mlp": "fc1", "mlp_up": "fc1", "mlp_down": "fc2", "mlp_out": "fc2"}
_MAMBA = ("mamba", "mamba_decoder.mamba")
_OPT = replace(_BEFORE, name="unlisted, like OPT", mlp_norm="final_layer_norm", **_FLAT_MLP)
_SUMS_NORMED: dict[str, Any] = {
    "attn_norm": None,
    "mlp_norm": None,
    "attn_sum_norm": ("self_attn_layer_norm", "ln_1"),
    "mlp_sum_norm": ("final_layer_norm", "ln_2"),
    "final_norm": None,
}

LAYOUTS = (
    _BEFORE,
    replace(_BEFORE, name="unlisted, with norms before and after", **_SANDWICHED),
    replace(_BEFORE, name="unlisted, with norms after", attn_norm=None, mlp_norm=None, **NORMS_AFTER),
    replace(_BEFORE, name="unlisted, like GLM-4", **NORMS_LIKE_GLM4),
    _OPT,
    replace(_OPT, name="unlisted, like BART", **_SUMS_NORMED),
    replace(_BEFORE, name="unlisted, like the first GPT", **_SUMS_NORMED),
    replace(_OPT, name="unlisted, like BigBird-Pegasus", final_norm="model.decoder.layernorm_embedding"),
    replace(_BEFORE, name="unlisted, adding inside its sublayers", attn_out=_OUTPUT, mlp=_UP, mlp_out=_DOWN),
    replace(
        _BEFORE,
        name="unlisted, with a head before its unembedding",
        embed="model.embeddings",
        head=("lm_head",),
        unembed="decoder",
    ),
    replace(
        _BEFORE,
        name="unlisted, with sites for its Mamba mixers alone",
        linear_attn=_MAMBA,
        attn_out=_MAMBA,
        mlp_out=None,
    ),
    replace(_BEFORE, name="unlisted, with hyper-connections", **HYPER_CONNECTED),
)

# What `check/fitting.py` may change in a layout.
BY_DIFFERENCE = tuple({"by_difference": ends} for ends in (("mlp_out",), ("attn_out",), ("attn_out", "mlp_out")))
GATES: tuple[dict[str, Any], ...] = (
    {"gate_function": "softplus"},
    {"gate_function": "rms_norm", "attn_gate": _under(_ATTN, "attn_sub_norm")},
)
SPELLED_OUT: tuple[dict[str, Any], ...] = tuple(
    {"spelled_out": True, "qkv_proj": _under(_ATTN, "query_key_value", "Wqkv", "c_attn"), "qkv_layout": layout}
    for layout in ("stacked", "per_head")
)
FUSED_MLP = {"mlp_up": None, "mlp_gate_up": (*_GATE_UP, *_UP)}
NO_HEADS = {"o_proj": None}
NO_VALUE_WEIGHTS = {"v_proj": None}
NO_NEURONS = {"mlp_down": None}
