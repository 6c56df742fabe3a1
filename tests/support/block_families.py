"""Settings of tiny models whose blocks aren't attention and then an MLP, and of their relatives."""

HYBRID = ["linear_attention"] * 3 + ["full_attention"]
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2, "head_dim": None}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
UNATTENDING = dict.fromkeys(
    ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size", "max_position_embeddings")
)

LISTED = {
    "nemotron_h": {
        **ROUTED,
        "num_hidden_layers": None,
        "layers_block_type": ["linear_attention", "mlp", "moe", "full_attention"],
        **{"ssm_state_size": 8, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "chunk_size": 8},
        **{"n_routed_experts": 5, "moe_shared_expert_intermediate_size": 16},
    },
    "mamba": {**UNATTENDING, "state_size": 4},
    "mamba2": {**UNATTENDING, "state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "lfm2": {**CONVOLVING, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {**CONVOLVING, **ROUTED, "num_experts": 5, "num_dense_layers": 1},
    "olmo3": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "olmo_hybrid": {
        "layer_types": HYBRID,
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8},
        "linear_value_head_dim": 8,
    },
    "glm": {},
    "glm4": {},
    "glm4_moe": {**ROUTED, "n_routed_experts": 5, "use_qk_norm": True},
}

_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_OWN_HEADS = {"num_key_value_heads": None, "head_dim": None, "intermediate_size": None}
UNLISTED = {
    "bloom": _OWN_HEADS,
    "mpt": {**_OWN_HEADS, "max_seq_len": 512},
    "falcon": {**_OWN_HEADS, "alibi": True, "multi_query": False, "parallel_attn": False, "num_attention_heads": 16},
    "gpt_neo": {**_OWN_HEADS, "num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 4},
    "afmoe": {**ROUTED, "num_experts": 5, "sliding_window": 4},
    "nanochat": {},
    "bamba": {**_MAMBA2, "attn_layer_indices": [1, 3], "head_dim": None},
    "bitnet": {"head_dim": None},
    "granitemoehybrid": {
        **_MAMBA2,
        **{"layer_types": HYBRID, "num_local_experts": 5, "num_experts_per_tok": 2, "shared_intermediate_size": 16},
        **{"residual_multiplier": 0.3, "head_dim": None},
    },
    "falcon_h1": {
        **_MAMBA2,
        **{"mamba_d_ssm": 64, "attention_in_multiplier": 0.7, "attention_out_multiplier": 0.4},
        **{"ssm_out_multiplier": 0.6, "mlp_multipliers": [0.8, 0.3], "lm_head_multiplier": 0.5},
    },
}
SKIPPING = {"mllama_text_model": {"num_hidden_layers": 5, "cross_attention_layers": [2], "head_dim": None}}
"""Its blocks that run are Llama's, so it has one test of its own."""
SETTINGS = LISTED | UNLISTED | SKIPPING
