"""`ModelSpec`: where a family keeps its parts. Everything else is measured on the model itself."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

Path = str | tuple[str, ...] | None
"""A dotted module path, or several of which the first that exists is taken. None: the family has no such part."""

Task = Literal["text", "vision-language", "classify"]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are Llama's layout. Paths after `unembed` are relative to a block."""

    name: str
    model_types: tuple[str, ...] = ()
    """The values of `config.model_type` that this row serves."""
    task: Task = "text"
    image_tokens: Literal["crops", "merged"] = "crops"
    """Whether the processor returns pictures, or flat patches with an `image_grid_thw`."""
    tiling: str | None = None
    """The processor's switch for cutting an image into tiles."""
    rope_index: Path = None
    """The module whose `get_rope_index` gives image tokens positions in two dimensions."""
    deepstack: str | None = None
    """The vision config's list that has an entry for each block after which image features are added."""

    embed: Path = "model.embed_tokens"
    blocks: Path = "model.layers"
    final_norm: Path = "model.norm"
    unembed: Path = "lm_head"

    attn_norm: Path = "input_layernorm"
    attn: Path = "self_attn"
    linear_attn: Path = None
    """What stands in for attention in layers that have no pattern."""
    own_attention: bool = False
    """Whether a layer may go round transformers' attention interface, and so have no head sites."""
    q_proj: Path = "self_attn.q_proj"
    k_proj: Path = "self_attn.k_proj"
    v_proj: Path = "self_attn.v_proj"
    qkv_proj: Path = None
    qkv_layout: Literal["stacked", "per_head"] = "stacked"
    """How `qkv_proj` orders its outputs: all Q, all K, all V; or Q, K, V for one head after another."""
    o_proj: Path = "self_attn.o_proj"
    attn_out: Path = "self_attn"
    """The module whose output is added to the stream."""
    multiplier: str | None = None
    """The config's factor on what attention and the MLP add, if it has one."""

    mlp_norm: Path = "post_attention_layernorm"
    """The norm between the stream and the MLP. Its input is `resid_mid`."""
    mlp: Path = "mlp"
    mlp_gate: Path = "mlp.gate_proj"
    mlp_up: Path = "mlp.up_proj"
    mlp_gate_up: Path = None
    """One projection for both, the gate first."""
    mlp_down: Path = "mlp.down_proj"
    experts: Path = "mlp.experts"
    mlp_out: Path = "mlp"
    """The module whose output is added to the stream."""


_NAMES = [field.name for field in fields(ModelSpec)]
BLOCK_FIELDS = _NAMES[_NAMES.index("attn_norm") :]
