"""`ModelSpec`: where a family keeps its parts. Everything else is measured on the model itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Path = str | tuple[str, ...] | None
"""A dotted module path, or several of which the first that exists is taken. None: the family has no such part."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are Llama's layout. Paths after `unembed` are relative to a block."""

    name: str
    model_types: tuple[str, ...] = ()
    """The values of `config.model_type` that this row serves."""

    embed: Path = "model.embed_tokens"
    blocks: Path = "model.layers"
    final_norm: Path = "model.norm"
    unembed: Path = "lm_head"

    attn_norm: Path = "input_layernorm"
    attn: Path = "self_attn"
    q_proj: Path = "self_attn.q_proj"
    k_proj: Path = "self_attn.k_proj"
    v_proj: Path = "self_attn.v_proj"
    qkv_proj: Path = None
    qkv_layout: Literal["stacked", "per_head"] = "stacked"
    """How `qkv_proj` orders its outputs: all Q, all K, all V; or Q, K, V for one head after another."""
    o_proj: Path = "self_attn.o_proj"
    attn_out: Path = "self_attn"
    """The module whose output is added to the stream."""

    mlp_norm: Path = "post_attention_layernorm"
    """The norm between the stream and the MLP. Its input is `resid_mid`."""
    mlp: Path = "mlp"
    mlp_gate: Path = "mlp.gate_proj"
    mlp_up: Path = "mlp.up_proj"
    mlp_down: Path = "mlp.down_proj"
    mlp_out: Path = "mlp"
    """The module whose output is added to the stream."""
