"""Layouts to try on an architecture that has no row. They are guesses, so one is used only if the self-check passes."""

from __future__ import annotations

from dataclasses import replace

from rikugan.model.specs.families import NORMS_AFTER
from rikugan.model.specs.spec import ModelSpec


def _under(parents: tuple[str, ...], *names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for parent in parents for name in names)


_ROOTS = ("model", "transformer", "model.decoder", "model.language_model", "gpt_neox", "biogpt", "backbone")
_ATTN = ("self_attn", "attn", "attention", "self_attention")
_MIXERS = ("linear_attn", "conv", "mamba", "temporal_block", "mixer")
_MLP = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block")
_FIRST_NORM = ("input_layernorm", "ln_1", "norm_1", "attention_layernorm", "operator_norm", "self_attn_layer_norm")
_SECOND_NORM = ("post_attention_layernorm", "ln_2", "norm_2", "feedforward_layernorm", "ffn_norm", "pre_ff_layernorm")

_BEFORE = ModelSpec(
    name="unlisted, with norms before",
    embed=_under(_ROOTS, "embed_tokens", "wte", "word_embeddings", "embed_in", "embeddings", "w"),
    blocks=_under(_ROOTS, "layers", "h", "blocks"),
    final_norm=_under(
        _ROOTS,
        "norm",
        "ln_f",
        "final_layernorm",
        "final_layer_norm",
        "layer_norm",
        "norm_f",
        "embedding_norm",
        "final_norm",
        "layernorm",
    ),
    unembed=("lm_head", "embed_out", "output_projection"),
    attn_norm=_FIRST_NORM,
    attn=_ATTN,
    linear_attn=_MIXERS,
    own_attention=True,
    q_proj=_under(_ATTN, "q_proj"),
    k_proj=_under(_ATTN, "k_proj"),
    v_proj=_under(_ATTN, "v_proj"),
    o_proj=_under(_ATTN, "o_proj", "out_proj", "c_proj", "dense"),
    attn_out=(*_ATTN, *_MIXERS),
    multiplier="residual_multiplier",
    mlp_norm=(*_SECOND_NORM, *_FIRST_NORM),  # a parallel block has one norm for both
    mlp=_MLP,
    mlp_gate=_under(_MLP, "gate_proj", "w1"),
    mlp_up=_under(_MLP, "up_proj", "w3", "c_fc", "fc1", "fc_in", "dense_h_to_4h"),
    mlp_gate_up=_under(_MLP, "gate_up_proj"),
    mlp_down=_under(_MLP, "down_proj", "w2", "c_proj", "fc2", "fc_out", "dense_4h_to_h"),
    experts=_under(_MLP, "experts"),
    mlp_out=_MLP,
)

LAYOUTS = (
    _BEFORE,
    replace(_BEFORE, name="unlisted, with norms before and after", mlp_norm="pre_feedforward_layernorm", **NORMS_AFTER),
    replace(_BEFORE, name="unlisted, with norms after", attn_norm=None, mlp_norm=None, **NORMS_AFTER),
    replace(_BEFORE, name="unlisted, like GLM-4", attn_out="post_self_attn_layernorm", mlp_out="post_mlp_layernorm"),
    replace(
        _BEFORE,
        name="unlisted, like OPT",
        mlp_norm="final_layer_norm",
        mlp="fc1",
        mlp_up="fc1",
        mlp_down="fc2",
        mlp_out="fc2",
    ),
)
