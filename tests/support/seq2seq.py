"""A tiny random model of every listed encoder-decoder, with more blocks in its encoder than in its decoder."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.tiny import DEVICE, VOCAB, randomized

BOS, PAD, EOS = 0, 1, 2
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": EOS, "d_model": 32}
_T5 = _TOKENS | {"d_kv": 12, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 8, "decoder_start_token_id": PAD}
_BART = _TOKENS | {"encoder_layers": 3, "encoder_attention_heads": 4, "encoder_ffn_dim": 48, "bos_token_id": BOS}
_BART |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 40, "max_position_embeddings": 64}
_BART |= {"forced_eos_token_id": None, "scale_embedding": True}
_GEMMA = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 12}
_GEMMA |= {"num_key_value_heads": 2, "sliding_window": 4, "query_pre_attn_scalar": 7, "final_logit_softcapping": 2.0}
_GEMMA |= {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS, "attn_logit_softcapping": 1.0}
SETTINGS = {
    "t5gemma": {"encoder": _GEMMA | {"num_hidden_layers": 3}, "decoder": _GEMMA | {"num_hidden_layers": 2}}
    | {"vocab_size": VOCAB},
    "t5": _T5,
    "mt5": _T5,
    "umt5": _T5,
    "bart": _BART | {"decoder_start_token_id": EOS},
    "marian": _BART | {"decoder_start_token_id": PAD, "decoder_vocab_size": VOCAB},
    "blenderbot-small": _BART | {"decoder_start_token_id": BOS},
    "mbart": _BART | {"decoder_start_token_id": EOS},
    "pegasus": _BART | {"decoder_start_token_id": PAD},
    "blenderbot": _BART | {"decoder_start_token_id": BOS, "encoder_no_repeat_ngram_size": 0},
    "m2m_100": _BART | {"decoder_start_token_id": EOS},
}


def tokenizer(opens, merges=()):
    pieces = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if opens else "$A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    names = {"bos_token": "<s>"} if opens else {}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", **names)


def build(name, attention=None, **changes):
    config = hf.AutoConfig.for_model(name, **SETTINGS[name] | changes)
    model = randomized(hf.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention))
    if name == "marian":
        model.final_logits_bias.copy_(torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)))
    return model, tokenizer(opens=name == "bart")


def inputs_of(ids, n_source):
    """For the model's own forward."""
    halves = {"input_ids": ids[:n_source], "decoder_input_ids": ids[n_source:]}
    return {name: torch.tensor([half], device=DEVICE) for name, half in halves.items()}


def with_hook(model, rec, path, change, *, before=False):
    """The model's last logits on a recording's tokens, with one plain hook on a module's input or output."""
    module = model.get_submodule(path)

    def on_output(module, args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    def on_input(module, args):
        return (change(args[0]), *args[1:])

    with (
        torch.no_grad(),
        module.register_forward_pre_hook(on_input) if before else module.register_forward_hook(on_output),
    ):
        return model(**inputs_of(rec.token_ids[: rec.n_positions], rec.source_length)).logits[0, -1].cpu()
