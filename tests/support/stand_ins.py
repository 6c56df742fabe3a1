"""Tiny stand-ins for chat models that are too large to test with.

Each has its checkpoint's settings, under the names that its config.json uses: the ratio of its heads, its rotation, its
kinds of layer, its tied weights and its ends of turn. Widths, depths and windows are shrunk. The templates are written
here, and behave as the real ones do in a chat without tools.
"""

from typing import NamedTuple

import torch
import transformers as hf
from tokenizers import processors

from support import families, streams, templates
from support.tiny import randomized

_QWEN25 = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nbe helpful<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""It brings a system prompt, and fails on content that is no string."""
_LLAMA3 = (
    "{{ bos_token }}{% set own = messages[0].role == 'system' %}<|header|>system\n{{ strftime_now('%Y') }}\n"
    "{{ messages[0].content | trim if own }}<|eot_id|>{% for m in messages[own | int:] %}"
    "<|header|>{{ m.role ~ '\n' ~ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant\n{% endif %}"
)
"""There is always a system turn, with the date in it."""
_TEXT = "(m.content if m.content is string else m.content | map(attribute='text') | join) | trim"
_ROLE = "{{ {'assistant': 'model'}.get(m.role, m.role) ~ '\n' }}"
_GEMMA3 = (
    "{{ bos_token }}{% set own = messages[0].role == 'system' %}{% for m in messages[own | int:] %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Turns must alternate.') }}{% endif %}"
    f"<start_of_turn>{_ROLE}{{{{ messages[0].content ~ '\n\n' if own and loop.first }}}}{{{{ {_TEXT} }}}}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
"""The system prompt joins the first question, and turns must alternate."""
_GEMMA4 = (
    "{{ bos_token }}{% set own = messages[0].role == 'system' %}{% if own or enable_thinking %}<|turn>system\n"
    "{{ '<|think|>' if enable_thinking }}{{ messages[0].content if own }}<turn|>\n{% endif %}"
    f"{{% for m in messages[own | int:] %}}<|turn>{_ROLE}{{{{ ({_TEXT}).split('<channel|>') | last }}}}"
    "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
"""Thinking is asked for in the system turn. Otherwise the prompt ends with an empty thought."""

_SPECIAL = [f"<|{name}|>" for name in ("im_start", "im_end", "endoftext", "header", "eot_id", "think")]
_SPECIAL += [f"<|{name}|>" for name in ("start", "message", "end", "channel", "return", "call")]
_SPECIAL += ["<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
_SMALL = {"vocab_size": templates.VOCAB, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
_SMALL |= {"head_dim": 16, "tie_word_embeddings": True, "rms_norm_eps": 1e-6, "pad_token_id": 0, "bos_token_id": 1}


class StandIn(NamedTuple):
    model_type: str
    settings: dict
    template: str
    declared_ends: list
    """What its config and generation config name, which need not be the end of a turn."""
    written: str
    """A reply as the model writes it, whose answer is "hi there" and whose reasoning, if any, is "a greeting"."""
    options: dict | None = None
    adds_bos: bool = False


def _heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


_LLAMA_ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
STAND_INS = {
    "Qwen3.5-4B": StandIn(
        "qwen3_5",
        {**families.LINEAR, **_heads(4, 1), "num_hidden_layers": 4, "head_dim": 32, "linear_conv_kernel_dim": 4}
        | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}, "max_position_embeddings": 262144}
        | {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"},
        templates.QWEN35,
        ["<|endoftext|>"],
        "a greeting\n</think>\n\nhi there<|im_end|>",
    ),
    "Qwen2.5-1.5B-Instruct": StandIn(
        "qwen2",
        {**_heads(6, 1), "head_dim": 8, "rope_theta": 1e6, "max_position_embeddings": 32768}
        | {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
        _QWEN25,
        ["<|im_end|>"],
        "hi there<|im_end|>",
    ),
    "Qwen3-0.6B": StandIn(
        "qwen3",
        {**_heads(4, 2), "rope_theta": 1e6, "max_position_embeddings": 40960},
        templates.QWEN3,
        ["<|im_end|>"],
        "<think>\na greeting\n</think>\n\nhi there<|im_end|>",
    ),
    "gemma-3-1b-it": StandIn(
        "gemma3_text",
        {**_heads(4, 1), "num_hidden_layers": 6, "sliding_window": 8, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 16}
        | {"max_position_embeddings": 32768},
        _GEMMA3,
        ["<|endoftext|>", "<end_of_turn>"],
        "hi there<end_of_turn>",
        adds_bos=True,
    ),
    "gemma-4-E2B-it": StandIn(
        "gemma4_text",
        {**_heads(8, 1), "num_hidden_layers": 10, "head_dim": 8, "global_head_dim": 16, "sliding_window": 8}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2, "num_kv_shared_layers": 5}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": templates.VOCAB}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 30.0, "max_position_embeddings": 131072},
        _GEMMA4,
        ["<|endoftext|>", "<turn|>"],
        "<|channel>thought\na greeting\n<channel|>hi there<turn|>",
        {"enable_thinking": True},
    ),
    "Llama-3.2-1B-Instruct": StandIn(
        "llama",
        {**_heads(4, 1), "rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131072}
        | {"rope_scaling": _LLAMA_ROPE | {"original_max_position_embeddings": 8192}},
        _LLAMA3,
        ["<|endoftext|>", "<|eot_id|>"],
        "hi there<|eot_id|>",
        adds_bos=True,
    ),
    "gpt-oss-20b": StandIn(
        "gpt_oss",
        {**_heads(8, 1), "num_local_experts": 8, "num_experts_per_tok": 4, "sliding_window": 8, "swiglu_limit": 7.0}
        | {"rope_theta": 1.5e5, "rope_scaling": _YARN | {"original_max_position_embeddings": 4096}}
        | {"rms_norm_eps": 1e-5, "tie_word_embeddings": False, "max_position_embeddings": 131072},
        templates.GPT_OSS,
        ["<|return|>"],
        "<|channel|>analysis<|message|>a greeting<|end|>"
        "<|start|>assistant<|channel|>final<|message|>hi there<|return|>",
    ),
}


def save(name, folder):
    """In bfloat16, as the real ones are."""
    stand_in, sees = STAND_INS[name], STAND_INS[name].model_type in families.VISION
    whole, processor = families.VISION[stand_in.model_type]() if sees else (None, families.tokenizer())
    words = getattr(processor, "tokenizer", processor)
    words.add_tokens(_SPECIAL, special_tokens=True)
    words.add_tokens(["<think>", "</think>"])
    if stand_in.adds_bos:
        words.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    processor.chat_template = words.chat_template = stand_in.template
    settings = _SMALL | stand_in.settings | {"eos_token_id": words.convert_tokens_to_ids(stand_in.declared_ends)}
    if sees:
        tower = whole.vision_config.to_dict() | {"out_hidden_size": settings["hidden_size"]}
        ids = {key: value for key, value in whole.to_dict().items() if key.endswith("_token_id")}
        config = type(whole)(text_config=settings, vision_config=tower, tie_word_embeddings=True, **ids)
    else:
        config = hf.AutoConfig.for_model(stand_in.model_type, **settings)
    auto = hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM
    streams.with_buffers(randomized(auto.from_config(config))).to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
