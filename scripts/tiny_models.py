"""Any class of transformers as a tiny model with random weights, for the survey of architectures."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers

LAYERS = 4
IMAGE_SIZE = 32
_MOST_PARAMETERS = 20_000_000
_SIZES = {
    300: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
    "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim lru_width dim emb_dim embedding_size "
    "embedding_dim hidden_size_global pooler_hidden_size audio_hidden_size out_hidden_size",
    48: "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_ff d_inner "
    "intermediate_size_mlp hidden_dim mlp_only_intermediate_size dense_intermediate_size feed_forward_size dim_ff",
    32: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size image_size projection_dim",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head d_kv "
    "linear_head_dim index_head_dim router_hidden_size global_head_dim hidden_size_per_layer_input d_head dim_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_d_state mamba_chunk_size patch_size "
    "state_size ssm_state_size chunk_size mamba_head_dim mamba_num_heads hc_lowrank laurel_rank",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_value_heads linear_num_heads sliding_window index_n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads encoder_layers decoder_layers "
    "depth index_num_heads num_encoder_layers num_decoder_layers hc_sinkhorn_iters num_filters",
    1: "n_group topk_group first_k_dense_replace n_groups",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = (
    "vocab_size",
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
)
"""Some classes have None for these by default, and can't be built so."""
_HYBRID = ["linear_attention", "full_attention"] * 2
_SLIDING_LATENT = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), LAYERS) | {"qk_nope_head_dim": 8}
_SLIDING_LATENT |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "head_dim", "v_head_dim"), 16)
_KINDS = ("full_attention", "sliding_attention")
_MAMBA = {"mamba_d_head": 16}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_INDEXED = {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 128}
_EXPERIMENTAL = _INDEXED | {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
_DISENTANGLED = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False}
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(_KINDS, _SECTIONS["rope_parameters"])},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64, "pyramid_num_routed": [-1, 4]},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    "dots3_note_text": {f"swa_{name}": size for name, size in _SLIDING_LATENT.items()},
    "blt": {"num_hidden_layers": LAYERS},
    "dory": {"sliding_window": 64},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2},
    "levit": {"patch_size": 16, "hidden_sizes": [16, 16, 16], "depths": [1, 1, 1]},
    "hiera": {"embed_dim": 16, "num_query_pool": 1, "patch_size": [7, 7], "image_size": [IMAGE_SIZE] * 2},
    "esm": {"pad_token_id": 1, "mask_token_id": 2, "position_embedding_type": "rotary"},
    **{name: {"use_relative_position_bias": True} for name in ("beit", "data2vec-vision")},
    **dict.fromkeys(("deberta", "deberta-v2"), _DISENTANGLED),
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"num_global_layers": 1, "attention_heads": 4, "intermediate_layers_indices": [0]},
    "esmc": {"num_key_value_heads": LAYERS},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 8},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 48, "activation_sparsity_pattern": [0.0] * 4},
    "granitemoehybrid": {**_MAMBA, "layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _EXPERIMENTAL,
    "reformer": {"axial_pos_embds": False, "attention_head_size": 16, "attn_layers": ["local"] * 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"), _SECTIONS),
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text"), _INDEXED),
}
_WRITING_PART = {name: f"{name}_decoder" for name in ("musicgen", "musicgen_melody")}
"""Their class for writing takes this part of the config, which the Auto class doesn't know."""


class TooLargeError(Exception):
    pass


def _settings(config: Any, *, generous: bool) -> dict[str, Any]:
    """`generous` also fills in the sizes that the class leaves as None."""
    own = {field.name for field in dataclasses.fields(config)} | set(config.to_dict())
    known = {name: vars(config).get(name) for name in own}
    found: dict[str, Any] = {name: size for name, size in _SMALL.items() if type(known.get(name)) is int}
    if generous:
        found |= {name: _SMALL[name] for name in _NEEDED if name in known}
    if "kv_lora_rank" in found:  # latent attention has a key for every head, and only part of it is rotated
        found |= {"num_key_value_heads": LAYERS, "head_dim": 8}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in known.items():
        if name in config.sub_configs and isinstance(value, transformers.PreTrainedConfig):
            found[name] = {"model_type": value.model_type} | _settings(value, generous=generous)
        elif isinstance(value, list) and len(value) == depth and value:  # one entry per layer: keep every kind
            found[name] = (list({repr(kind): kind for kind in value}.values()) * LAYERS)[:LAYERS]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            found[name] = {"pad": 0, "image": 2, "video": 2, "audio": 2}.get(name.partition("_")[0], 1)
    if isinstance(known.get("num_heads"), list | tuple) and "depths" in known:  # stages, as in Swin
        found |= {"depths": [1, 1], "num_heads": [2, 2], "patch_size": 4, "window_size": 4}
    return found | _PARTICULAR.get(config.model_type, {})


def tiny_config(model_type: str, auto: Any, *, generous: bool) -> Any:
    if model_type in _WRITING_PART:
        return tiny_config(_WRITING_PART[model_type], auto, generous=generous)
    if model_type.endswith("_assistant"):
        return _drafting(model_type)
    default = transformers.AutoConfig.for_model(model_type)
    settings = _settings(default, generous=generous)
    if auto is transformers.AutoModelForCausalLM and hasattr(default, "is_decoder"):
        settings["is_decoder"] = True
    if default.is_encoder_decoder:
        settings["decoder_start_token_id"] = 2
    config = transformers.AutoConfig.for_model(model_type, architectures=[], **settings)
    if model_type == "gemma3n":  # its own tower needs timm, and text never reaches it
        own = {name: getattr(config.vision_config, name) for name in ("vocab_size", "vocab_offset", "rms_norm_eps")}
        vars(config)["vision_config"] = tiny_config("siglip_vision_model", None, generous=False)
        config.vision_config.update(own)
    return config


def _drafting(model_type: str) -> Any:
    """A model that drafts for another, whose K and V all its layers borrow."""
    text = tiny_config(model_type.replace("_assistant", "_text"), None, generous=False).to_dict()
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": LAYERS}
    return transformers.AutoConfig.for_model(model_type, text_config=text, backbone_hidden_size=64)


def _built(auto: Any, config: Any, **options: Any) -> Any:
    if config.model_type in _WRITING_PART.values():
        kind = getattr(transformers, type(config).__name__.replace("DecoderConfig", "ForCausalLM"))
        return kind._from_config(config, **options)
    return auto.from_config(config, **options)


def tiny_model(model_type: str, auto: Any, *, generous: bool = False, attention: str | None = None) -> Any:
    """The same weights whenever it is asked. `auto` is the Auto class of transformers that picks the head."""
    with torch.device("meta"):
        model = _built(auto, tiny_config(model_type, auto, generous=generous))
    if model.num_parameters() > _MOST_PARAMETERS:
        name, _ = max(model.named_parameters(), key=lambda each: each[1].numel())
        raise TooLargeError(f"It has {model.num_parameters():,} parameters at its smallest, most in {name}")
    torch.manual_seed(0)
    config = tiny_config(model_type, auto, generous=generous)
    model = _built(auto, config, dtype=torch.float32, attn_implementation=attention).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            if weight.is_floating_point():
                weight.normal_(*((1, 0.2) if is_gain else (0, 0.15)), generator=generator)
    return model
