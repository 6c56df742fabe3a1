"""Settings of tiny models whose stream is no plain sum: several streams, per-layer embeddings, shared K and V."""

import torch

_LOCAL = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = {**_LOCAL, "global_head_dim": 24, "final_logit_softcapping": 1.0}
_SMALL_GEMMA4 = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 300}
_LARGE_GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"hc_count": 3, "hc_lowrank": 5, "indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_budget": 128},
    **{"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_QWEN4_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

LANGUAGE = {
    "gemma4_text": _GEMMA4 | _SMALL_GEMMA4,
    "gemma4_text, experts": _GEMMA4
    | _LARGE_GEMMA4
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 5, "top_k_experts": 4, "moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4 | _LARGE_GEMMA4,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | _QWEN4_EXPERTS | {"intermediate_size": None, "shared_expert_intermediate_size": 12},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", "heavily_compressed_attention", *["compressed_sparse_attention"] * 2],
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        **{"num_key_value_heads": 1, "intermediate_size": None, "moe_intermediate_size": 16, "sliding_window": 4},
        **{"n_routed_experts": 5, "num_experts_per_tok": 2, "hc_mult": 3, "hc_sinkhorn_iters": 3, "q_lora_rank": 12},
        **{"o_groups": 2, "o_lora_rank": 10, "index_n_heads": 8, "index_head_dim": 8, "index_topk": 16},
        "partial_rotary_factor": 0.5,
    },
}
WITH_IMAGES = ("gemma4", "gemma4_unified", "qwen4")


def with_buffers(model):
    """The tables that a real checkpoint fills, and whose first values would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "gemma4" in model.config.model_type and name.endswith("q_norm.weight"):
            weight.data *= 0.25  # its scores have no other scale
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(0.5 + 0.4 * torch.rand(1, generator=generator))
        elif name.endswith("tid2eid"):
            buffer.copy_(torch.rand(len(buffer), 5, generator=generator).argsort()[:, : buffer.shape[1]])
    return model
