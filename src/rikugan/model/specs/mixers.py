"""Rows of the family table whose blocks hold a recurrent mixer or a convolution in some layers, or in all."""

from __future__ import annotations

from rikugan.model.specs.spec import ModelSpec

MAMBA = ModelSpec(
    name="Mamba",
    model_types=("mamba", "mamba2", "falcon_mamba"),
    embed="backbone.embeddings",
    blocks="backbone.layers",
    final_norm="backbone.norm_f",
    attn_norm="norm",
    linear_attn="mixer",
    head_count="num_heads",
    o_proj="mixer.out_proj",
    attn_out="mixer",
    mlp_out=None,
)

NEMOTRON_H = ModelSpec(
    name="Nemotron-H",
    model_types=("nemotron_h",),
    embed="model.embeddings",
    final_norm="model.norm_f",
    one_sublayer=True,
    attn_norm="norm",
    attn="mixer",
    q_proj="mixer.q_proj",
    k_proj="mixer.k_proj",
    v_proj="mixer.v_proj",
    o_proj="mixer.o_proj",
    attn_out="mixer",
    mlp_norm="norm",
    mlp="mixer",
    mlp_up="mixer.up_proj",
    mlp_down="mixer.down_proj",
    experts="mixer.experts",
    experts_in="mixer.fc1_latent_proj",
    experts_out="mixer.fc2_latent_proj",
    shared_down="mixer.shared_experts.down_proj",
    mlp_out="mixer",
)

LFM2 = ModelSpec(
    name="LFM2",
    model_types=("lfm2", "lfm2_moe"),
    final_norm="model.embedding_norm",
    attn_norm="operator_norm",
    linear_attn="conv",
    o_proj="self_attn.out_proj",
    attn_out=("self_attn", "conv"),
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    mlp_gate="feed_forward.w1",
    mlp_up="feed_forward.w3",
    mlp_down="feed_forward.w2",
    experts="feed_forward.experts",
    mlp_out="feed_forward",
)

OLMO_HYBRID = ModelSpec(
    name="OLMo Hybrid",
    model_types=("olmo_hybrid",),
    attn_norm=None,
    attn_out="post_attention_layernorm",
    mlp_norm=None,
    mlp_out="post_feedforward_layernorm",
    linear_blocks=ModelSpec(name="OLMo Hybrid", linear_attn="linear_attn", attn_out="linear_attn"),
)
