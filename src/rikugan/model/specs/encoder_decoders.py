"""The table of encoder-decoders. A row is the decoder's self-attention, with a spec for each of the other two kinds of
layer: see `model/seq2seq/stacks.py`.
"""

from __future__ import annotations

from typing import Any

from rikugan.model.specs.spec import ModelSpec

Fields = dict[str, Any]
_NO_MLP: Fields = {"mlp_out": None}


def _t5_attention(at: str, name: str) -> Fields:
    projections = {f"{letter}_proj": f"{at}.{name}.{letter}" for letter in "qkvo"}
    return {"attn_norm": f"{at}.layer_norm", "attn": f"{at}.{name}", "attn_out": f"{at}.{name}", **projections}


def _t5_mlp(at: str) -> Fields:
    mlp = f"{at}.DenseReluDense"
    inside = {"mlp_gate": f"{mlp}.wi_0", "mlp_up": (f"{mlp}.wi_1", f"{mlp}.wi"), "mlp_down": f"{mlp}.wo"}
    return {"mlp_norm": f"{at}.layer_norm", "mlp": mlp, "mlp_out": mlp, **inside}


def _t5_stack(at: str) -> Fields:
    return {"embed": f"{at}.embed_tokens", "blocks": f"{at}.block", "final_norm": f"{at}.final_layer_norm"}


def _like_t5(name: str, *model_types: str) -> ModelSpec:
    own, decoder = _t5_attention("layer.0", "SelfAttention"), _t5_stack("decoder")
    cross = _t5_attention("layer.1", "EncDecAttention") | _t5_mlp("layer.2")
    return _row(name, model_types, _t5_stack("encoder") | own | _t5_mlp("layer.1"), decoder | own, decoder | cross)


def _like_bart(
    name: str, *model_types: str, norms_first: bool, logit_bias: str | None = "final_logits_bias"
) -> ModelSpec:
    def stack(at: str) -> Fields:
        final_norm = f"model.{at}.layer_norm" if norms_first else None
        return {"embed": f"model.{at}.embed_tokens", "blocks": f"model.{at}.layers", "final_norm": final_norm}

    def norm(sublayer: str, path: str) -> Fields:
        return {f"{sublayer}_norm": None} | {f"{sublayer}_norm" if norms_first else f"{sublayer}_sum_norm": path}

    def attention(at: str) -> Fields:
        projections = {f"{letter}_proj": f"{at}.{letter}_proj" for letter in "qkv"} | {"o_proj": f"{at}.out_proj"}
        return {"attn": at, "attn_out": at, **projections, **norm("attn", f"{at}_layer_norm")}

    mlp = {"mlp": "fc1", "mlp_up": "fc1", "mlp_down": "fc2", "mlp_out": "fc2", **norm("mlp", "final_layer_norm")}
    own, decoder = attention("self_attn"), stack("decoder")
    cross = decoder | attention("encoder_attn") | mlp
    return _row(name, model_types, stack("encoder") | own | mlp, decoder | own | {"logit_bias": logit_bias}, cross)


def _t5gemma() -> ModelSpec:
    def stack(at: str) -> Fields:
        return {"embed": f"model.{at}.embed_tokens", "blocks": f"model.{at}.layers", "final_norm": f"model.{at}.norm"}

    def attention(at: str) -> Fields:
        projections = {f"{letter}_proj": f"{at}.{letter}_proj" for letter in "qkvo"}
        return {"attn_norm": f"pre_{at}_layernorm", "attn": at, "attn_out": f"post_{at}_layernorm", **projections}

    mlp = {"mlp_norm": "pre_feedforward_layernorm", "mlp_out": "post_feedforward_layernorm"}
    own, decoder = attention("self_attn"), stack("decoder") | {"unembed": "lm_head.out_proj"}
    encoder = decoder | stack("encoder") | own | mlp
    return _row("T5Gemma", ("t5gemma",), encoder, decoder | own, decoder | attention("cross_attn") | mlp)


def _row(name: str, model_types: tuple[str, ...], encoder: Fields, decoder: Fields, cross: Fields) -> ModelSpec:
    others: Fields = {"encoder": ModelSpec(name=name, **encoder), "cross": ModelSpec(name=name, **cross)}
    return ModelSpec(name=name, model_types=model_types, task="seq2seq", **others, **decoder | _NO_MLP)


ENCODER_DECODERS: list[ModelSpec] = [
    _like_t5("T5", "t5"),
    _like_t5("mT5", "mt5"),
    _like_t5("UMT5", "umt5"),
    _t5gemma(),
    _like_bart("BART", "bart", norms_first=False),
    _like_bart("Marian", "marian", norms_first=False),
    _like_bart("Blenderbot Small", "blenderbot-small", norms_first=False),
    _like_bart("mBART", "mbart", norms_first=True),
    _like_bart("Pegasus", "pegasus", norms_first=True),
    _like_bart("Blenderbot", "blenderbot", norms_first=True),
    _like_bart("M2M100 and NLLB", "m2m_100", norms_first=True, logit_bias=None),
]
