"""Settings of tiny mixtures of experts, and one whose experts are a list of modules."""

import torch
from torch import nn

_LATENT = {
    **{"num_key_value_heads": 4, "head_dim": None, "kv_lora_rank": 12, "q_lora_rank": 10},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8},
    **{"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_shared_experts": 2},
    **{"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
}
LANGUAGE = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 64},
    "llama4_text": {
        **{"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20, "intermediate_size_mlp": 48},
        **{"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 5},
        **{"floor_scale": 4, "attn_scale": 0.5},
    },
}


class ListedMixture(nn.Module):
    """As code from the hub writes it: the block itself sends each expert its tokens."""

    def __init__(self, fused):
        super().__init__()
        self.gate, self.shared_experts = fused.gate, fused.shared_experts
        self.experts = nn.ModuleList()
        for gate_up, down in zip(fused.experts.gate_up_proj, fused.experts.down_proj, strict=True):
            expert = type(fused.shared_experts)(fused.config, down.shape[1])
            expert.gate_proj.weight.data, expert.up_proj.weight.data = gate_up.detach().clone().chunk(2)
            expert.down_proj.weight.data = down.detach().clone()
            self.experts.append(expert)

    def forward(self, x):
        _, weights, chosen = self.gate(x)
        tokens = x.flatten(0, 1)
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            total = total.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None].to(x.dtype))
        return total.view_as(x) + self.shared_experts(x)


def unfused(model):
    """A DeepSeek V3 that computes the same."""
    for block in model.model.layers[1:]:
        block.mlp = ListedMixture(block.mlp).eval()
    return model
