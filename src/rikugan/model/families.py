"""The family table. A family is a row of module paths; no algorithm tests a model's class."""

from __future__ import annotations

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.spec import ModelSpec

LLAMA = ModelSpec(name="Llama", model_types=("llama",))

GPT2 = ModelSpec(
    name="GPT-2",
    model_types=("gpt2",),
    embed="transformer.wte",
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attn_norm="ln_1",
    attn="attn",
    qkv_proj="attn.c_attn",
    o_proj="attn.c_proj",
    attn_out="attn",
    mlp_norm="ln_2",
    mlp_up="mlp.c_fc",
    mlp_down="mlp.c_proj",
)

FAMILIES: list[ModelSpec] = [GPT2, LLAMA]


def spec_for(model_type: str) -> ModelSpec:
    for spec in FAMILIES:
        if model_type in spec.model_types:
            return spec
    raise UnsupportedModelError(
        f"Rikugan has no layout for models of type {model_type!r}. It knows {', '.join(s.name for s in FAMILIES)}."
    )
