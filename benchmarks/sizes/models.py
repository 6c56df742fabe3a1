"""Random models in bfloat16 with the sizes of published ones. Token n is the word "wn"."""

from __future__ import annotations

import random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "head_dim": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.2-3B": _LLAMA
    | {"num_hidden_layers": 28, "hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24}
    | {"tie_word_embeddings": True},
    "Llama-3.1-8B": _LLAMA
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32},
    "Qwen3.5-4B": {"model_type": "qwen3_5_text", "vocab_size": 248_320, "num_key_value_heads": 4, "head_dim": 256}
    | {"num_hidden_layers": 32, "hidden_size": 2560, "intermediate_size": 9216, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
}
_TINY = {
    **{"vocab_size": 500, "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 96},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}
_WORDS_IN_TEXT = 400


def build(shape: str, device: str, *, tiny: bool = False) -> tuple[Any, Any]:
    """The model, made on `device`, and its tokenizer. `tiny` keeps only the architecture."""
    settings = SHAPES[shape] | (_TINY if tiny else {}) | {"max_position_embeddings": 131_072, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model.eval(), transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def text(n_tokens: int, seed: int = 0) -> str:
    return " ".join(f"w{token}" for token in random.Random(seed).choices(range(3, _WORDS_IN_TEXT), k=n_tokens))


def weight_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())
