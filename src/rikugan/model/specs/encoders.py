"""The table of text encoders. A family is one layout of blocks, and gives a row for each head that it can have."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.specs.spec import ModelSpec
from rikugan.model.specs.tasks import Task

Steps = tuple[str, ...]
"""A head's steps, of which the last is its matrix."""

_BERT: dict[str, Any] = {
    "embed": "embeddings.word_embeddings",
    "blocks": "encoder.layer",
    "final_norm": None,
    "attn_norm": None,
    "attn": "attention.self",
    "q_proj": "attention.self.query",
    "k_proj": "attention.self.key",
    "v_proj": "attention.self.value",
    "o_proj": "attention.output.dense",
    "attn_out": "attention.output.dense",
    "attn_sum_norm": "attention.output.LayerNorm",
    "mlp_norm": None,
    "mlp": "intermediate.dense",
    "mlp_up": "intermediate.dense",
    "mlp_down": "output.dense",
    "mlp_out": "output.dense",
    "mlp_sum_norm": "output.LayerNorm",
}
_NORMS_FIRST = _BERT | {"attn_sum_norm": None, "mlp_sum_norm": None}
_DISTILBERT = _BERT | {
    "blocks": "transformer.layer",
    "attn": "attention",
    **{f"{name}_proj": f"attention.{name}_lin" for name in "qkv"},
    "o_proj": "attention.out_lin",
    "attn_out": "attention",
    "attn_sum_norm": "sa_layer_norm",
    "mlp": "ffn",
    "mlp_up": "ffn.lin1",
    "mlp_down": "ffn.lin2",
    "mlp_out": "ffn",
    "mlp_sum_norm": "output_layer_norm",
}
_NO_PATTERN: dict[str, Any] = {"own_attention": True, "head_count": "num_attention_heads"}
_DEBERTA = _BERT | _NO_PATTERN | {"stack": ""}
_ESM = _NORMS_FIRST | {
    "final_norm": "encoder.emb_layer_norm_after",
    "attn_norm": "attention.LayerNorm",
    "q_proj": None,  # Q is scaled after it, so that its matrix isn't the one that gives `hook_q`
    "mlp_norm": "LayerNorm",
}
_MPNET = _BERT | {
    "attn": "attention.attn",
    **_NO_PATTERN,
    **{f"{name}_proj": f"attention.attn.{name}" for name in "qkvo"},
    "attn_out": "attention.attn",
    "attn_sum_norm": "attention.LayerNorm",
}
_MODERNBERT: dict[str, Any] = {
    "embed": "embeddings.tok_embeddings",
    "blocks": "layers",
    "final_norm": "final_norm",
    "attn_norm": "attn_norm",
    "attn": "attn",
    "qkv_proj": "attn.Wqkv",
    "o_proj": "attn.Wo",
    "attn_out": "attn",
    "mlp_norm": "mlp_norm",
    "mlp_gate_up": "mlp.Wi",
    "mlp_down": "mlp.Wo",
}
_NOMIC: dict[str, Any] = {
    **{name: _BERT[name] for name in ("embed", "final_norm", "attn_norm", "mlp_norm")},
    "blocks": "layers",
    "attn_sum_norm": "post_attention_layernorm",
    "mlp_sum_norm": "post_mlp_layernorm",
}

_BERT_WORDS = ("cls.predictions.transform", "cls.predictions.decoder")
_DEBERTA_CLASSES = ("pooler.dense", "gelu", "classifier")
_ROBERTA_HEADS: tuple[Steps, Steps] = (
    ("lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.decoder"),
    ("classifier.dense", "tanh", "classifier.out_proj"),
)


def _family(
    name: str,
    model_types: tuple[str, ...],
    under: str,
    layout: dict[str, Any],
    words: Steps,
    classes: Steps,
    tags: Steps = ("classifier",),
) -> list[ModelSpec]:
    """`under` is where a model with a head keeps the encoder. A bare one is an embedding model."""
    bare = ModelSpec(name=name, model_types=model_types, **layout)
    paths: dict[str, Any] = {
        role: f"{under}.{layout[role]}".rstrip(".")
        for role in ("embed", "blocks", "stack", "final_norm")
        if layout.get(role) is not None
    }
    heads: dict[Task, Steps] = {"fill-mask": words, "classify-text": classes, "classify-tokens": tags}
    return [
        *(replace(bare, task=task, head=steps[:-1], unembed=steps[-1], **paths) for task, steps in heads.items()),
        replace(bare, task="embed", pooling="mean", unembed=None, output="last_hidden_state"),
    ]


def _like_bert(name: str, model_type: str, under: str, layout: dict[str, Any] = _BERT) -> list[ModelSpec]:
    return _family(name, (model_type,), under, layout, _BERT_WORDS, (f"{under}.pooler.dense", "tanh", "classifier"))


def _like_roberta(
    name: str, model_type: str, under: str = "roberta", layout: dict[str, Any] = _BERT
) -> list[ModelSpec]:
    return _family(name, (model_type,), under, layout, *_ROBERTA_HEADS)


ENCODERS: list[ModelSpec] = [
    *_like_bert("BERT", "bert", "bert"),
    *_like_bert("ERNIE", "ernie", "ernie"),
    *_like_bert("Nomic BERT", "nomic_bert", "nomic_bert", _NOMIC),
    *_like_bert(
        "Megatron-BERT",
        "megatron-bert",
        "bert",
        _NORMS_FIRST | {"attn_norm": "attention.ln", "mlp_norm": "ln", "final_norm": "encoder.ln", **_NO_PATTERN},
    ),
    *_like_roberta("RoBERTa", "roberta"),
    *_like_roberta("XLM-RoBERTa", "xlm-roberta"),
    *_like_roberta("CamemBERT", "camembert"),
    *_like_roberta("data2vec (text)", "data2vec-text", "data2vec_text"),
    *_like_roberta("MPNet", "mpnet", "mpnet", _MPNET),
    *_like_roberta(
        "RoBERTa-PreLayerNorm",
        "roberta-prelayernorm",
        "roberta_prelayernorm",
        _NORMS_FIRST
        | {"attn_norm": "attention.LayerNorm", "mlp_norm": "intermediate.LayerNorm", "final_norm": "LayerNorm"},
    ),
    *_like_roberta(
        "XLM-RoBERTa-XL",
        "xlm-roberta-xl",
        "roberta",
        _NORMS_FIRST
        | {"attn_norm": "attention.self_attn_layer_norm", "mlp_norm": "LayerNorm", "final_norm": "encoder.LayerNorm"},
    ),
    *_family(
        "Jina Embeddings 3",
        ("jina_embeddings_v3",),
        "roberta",
        _NOMIC | {"mlp_up": "mlp.fc1", "mlp_down": "mlp.fc2"},
        *_ROBERTA_HEADS,
    ),
    *_family("GTE", ("gte",), "gte", _NOMIC, _ROBERTA_HEADS[0], ("gte.pooler.dense", "tanh", "classifier")),
    *_family("DeBERTa", ("deberta",), "deberta", _DEBERTA, _BERT_WORDS, _DEBERTA_CLASSES),
    *_family("DeBERTa v2 and v3", ("deberta-v2",), "deberta", _DEBERTA, _BERT_WORDS, _DEBERTA_CLASSES),
    *(
        replace(row, logit_bias="lm_head.bias") if row.task == "fill-mask" else row
        for row in _like_roberta("ESM", "esm", "esm", _ESM)
    ),
    *_family(
        "EuroBERT",
        ("eurobert",),
        "model",
        {"embed": "embed_tokens", "blocks": "layers", "final_norm": "norm"},
        ("lm_head",),
        ("dense", "activation", "classifier"),
    ),
    *_family(
        "ELECTRA",
        ("electra",),
        "electra",
        _BERT,
        (*(f"generator_predictions.{step}" for step in ("dense", "activation", "LayerNorm")), "generator_lm_head"),
        ("classifier.dense", "classifier.activation", "classifier.out_proj"),
    ),
    *_family(
        "DistilBERT",
        ("distilbert",),
        "distilbert",
        _DISTILBERT,
        ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
        ("pre_classifier", "relu", "classifier"),
    ),
    *_family(
        "ModernBERT",
        ("modernbert",),
        "model",
        _MODERNBERT,
        ("head", "decoder"),
        ("head", "classifier"),
        ("head", "classifier"),
    ),
]

EMBEDDING_HEAD = "embedding_head"
"""The config's setting that says how a bare encoder pools, and what follows: `{"pooling": …, "steps": […]}`."""


def with_settings(spec: ModelSpec, config: Any) -> ModelSpec:
    """Some heads pool as their config says, and some settings add work that no row describes."""
    if reason := _unread_setting(spec, config):
        raise UnsupportedModelError(f"This {spec.name} is refused. {reason}")
    if spec.task == "classify-text" and getattr(config, "classifier_pooling", None) == "mean":
        return replace(spec, pooling="mean")
    if spec.task == "embed" and (own := getattr(config, EMBEDDING_HEAD, None)):
        return replace(spec, pooling=own["pooling"], head=tuple(own["steps"]))
    return spec


def _unread_setting(spec: ModelSpec, config: Any) -> str | None:
    if spec.head_count and getattr(config, "conv_kernel_size", None):
        return "A convolution adds to its stream after the first block (conv_kernel_size), and that has no site."
    if spec.task == "fill-mask" and getattr(config, "legacy", None) is False:
        return "Its head for masked words has no matrix of its own (legacy=False). Its other tasks can be read."
    if spec.task == "classify-text" and getattr(config, "classifier_pooling", None) == "late":
        return "It classifies each token and then takes the mean (classifier_pooling), and Rikugan pools first."
    if spec.head == _DEBERTA_CLASSES[:-1] and config.pooler_hidden_act != "gelu":
        return f"Its pooler_hidden_act is {config.pooler_hidden_act!r}, and its family's row has 'gelu'."
    return None
