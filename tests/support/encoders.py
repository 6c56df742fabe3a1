"""Tiny random text encoders of every listed family and head, with a WordPiece tokenizer."""

import string

import torch
import transformers as hf

from rikugan.model.specs.tasks import LOADERS
from support.tiny import randomized

WORDS = ["the", "a", "cat", "dog", "bird", "sat", "flew", "ran", "on", "mat", "red", "big", "is", "very", "good", "bad"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys([*WORDS, *string.ascii_lowercase, *".,!?'-"])]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
TASKS = ("fill-mask", "classify-text", "classify-tokens", "embed")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
_DISENTANGLED = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False}
OWN = {
    "deberta": _DISENTANGLED,
    "deberta-v2": _DISENTANGLED | {"position_buckets": 4, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4},
    "eurobert": {"classifier_pooling": "mean", "bos_token_id": 2, "eos_token_id": 3, "mask_token_id": 4},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "modernbert": {
        **{"local_attention": 4, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
        **{"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3},
    },
}


def tokenizer():
    return hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(PIECES)})


def build(model_type="bert", task="fill-mask", attention=None, **changes):
    """(model, tokenizer)"""
    labels = {"id2label": dict(enumerate(["bad", "fair", "good"]))} if task.startswith("classify") else {}
    settings = {"vocab_size": len(PIECES), "max_position_embeddings": 64, "pad_token_id": 0} | SIZES | labels
    config = hf.AutoConfig.for_model(model_type, **settings | OWN.get(model_type, {}) | changes)
    return randomized(getattr(hf, LOADERS[task].name).from_config(config, attn_implementation=attention)), tokenizer()


def plain(model, ids, **inputs):
    """What transformers gives for one sequence: logits, or the mean of a bare encoder's last stream."""
    with torch.no_grad():
        found = model(input_ids=torch.tensor([ids], device=model.device), **inputs)
    return (found.logits[0] if "logits" in found else found.last_hidden_state[0].mean(0)).cpu()
