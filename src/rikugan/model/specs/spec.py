"""`ModelSpec`: where a family keeps its parts. Everything else is measured on the model itself."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

from rikugan.model.specs.tasks import Task

Path = str | tuple[str, ...] | None
"""A dotted module path, or several of which the first that exists is taken. None: the family has no such part."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Where a family of models keeps its parts. The defaults are Llama's layout.

    A part is a dotted module path; or several, of which the first that exists is taken; or None if the family has no
    such part. Paths from `attn_norm` on are relative to a block.

    Args:
        name: The family's name, for messages.
        model_types: The values of `config.model_type` that this row serves.
        task: "text", "vision-language", "classify" (images), "fill-mask", "classify-text", "classify-tokens", "embed",
            "embed-image" or "seq2seq".
        image_tokens: Whether the processor returns pictures, or flat patches with an `image_grid_thw` ("merged") or
            with `image_position_ids` ("positioned").
        tiling: The processor's switch for cutting an image into tiles.
        any_size: Whether an image encoder takes images of any size, and not only that of its config.
        leading: Labels for the positions before an image's patches. Any further ones are registers.
        compares: Whether it has a text tower, as CLIP has, and reads a text's "tokens" as they are or "padded".
        rope_index: The module whose `get_rope_index` gives image tokens positions in two dimensions.
        deepstack: The vision config's list that has an entry for each block after which image features are added.
        encoder: For the task "seq2seq", a spec of the encoder. This one is then of the decoder's self-attention.
        cross: With `encoder`, a spec of the decoder's cross-attention and its MLP.
        logit_bias: The path of a tensor that the model adds to its logits.
        needs_positions: Whether the model, unless told, counts positions from 0 even when it goes on from a cache.
        takes_cache: False if the model can't go on from transformers' usual cache. It is then run, and never generates.
        embed: The token embedding.
        blocks: The list of blocks.
        skipped: A module of the blocks that the model leaves out on text alone. Those blocks are no layers.
        stack: With no final norm, the module that returns the last stream. By default the one that holds `blocks`.
        collapse: The module that makes one stream of several, after the last block. It may be the final norm too.
        final_norm: The norm after the last block, if there is one.
        pooling: How the head makes one vector of all positions: "mean", "max", "last", "patch_mean", "first_two",
            "first_and_patch_mean", or a module. With None, a pooled head reads position 0.
        head: The steps before `unembed`: modules, or "tanh", "relu", "gelu" or "normalize".
        unembed: The matrix that gives the logits. An embedding may need none.
        second_unembed: With the pooling "first_two", the matrix that reads position 1. The logits are the two's mean.
        output: The field of the model's output that holds them. With "last_hidden_state", Rikugan applies the head.
        whole_blocks: Whether to look at no part of a block. `hook_attn_out` is then all that the block adds.
        one_sublayer: Whether `attn` and `mlp` name a block's only sublayer, which is the one or the other.
        attn_norm: The norm between the stream and attention.
        attn: The attention module.
        linear_attn: What stands in for attention in layers that have no pattern.
        own_attention: Whether a layer may go round transformers' attention interface, and so have no head sites.
        head_count: Such a layer's attribute that counts its heads, whose outputs are then a site. Without it, one head.
        linear_blocks: The layout of the blocks that have its `linear_attn`, if they differ from the others.
        spelled_out: Whether such attention is plain, with no rotation, so that its head sites can be had all the same.
        q_proj: The projection to queries.
        k_proj: The projection to keys.
        v_proj: The projection to values.
        qkv_proj: One projection for all three.
        qkv_layout: How `qkv_proj` orders its outputs: all Q, all K, all V; or Q, K, V for one head after another.
        attn_gate: The module whose output gates each head before `o_proj`. A double-width `q_proj` needs none.
        gate_function: "sigmoid" or "softplus" of that output; or "rms_norm" if the module is a norm over the heads.
        o_proj: Attention's output projection.
        attn_out: The module whose output attention adds to the stream.
        multiplier: The block's or the config's factor on what attention and the MLP add, if it has one.
        gains: The block's two vectors that multiply what attention and the MLP give, cell by cell.
        gains_into: The one module that each of those products then goes through, on its way to the stream.
        by_difference: Which of "attn_out" and "mlp_out" are no one module's output, and are read as the stream after
            the sublayer less the stream before it.
        attn_sum_norm: In a post-norm block, the norm on the stream after attention. Its output is `resid_mid`.
        mlp_sum_norm: The same after the MLP. Its output is `resid_post`.
        mlp_norm: The norm between the stream and the MLP. Its input is `resid_mid`.
        mlp: The MLP.
        mlp_gate: A gated MLP's gate projection.
        mlp_up: The up projection.
        mlp_gate_up: One projection for both, the gate first.
        mlp_activation: The nonlinearity, where it has a backward pass of its own, which Why must replace.
        mlp_down: The down projection.
        experts: The experts, in a mixture of them: fused, or a list of MLPs.
        router: Where the experts aren't called with their routing, the module that gives the chosen ones and weights.
        weighs_input: Whether it gives instead a weight for every expert, which multiplies that expert's input.
        experts_in: A projection of the MLP's input, if the routed experts read that.
        experts_out: The projection back, of their sum.
        shared_down: The down projection of an expert that every token goes through.
        mlp_out: The module whose output the MLP adds to the stream. None if blocks have no MLP.
        v_norm: A norm on each head's V.
        rotates_each: Whether Q and K are rotated by a call each, as [batch, pos, head, d].
        counts_tokens: Whether attention takes a token's position from its place in the pass, whatever it is told.
        compressed_keys: Whether attention also has keys that stand for several tokens, and so no pattern over tokens.
        o_groups: A projection of each group of heads, which comes before `o_proj`.
        experts_norm: The norm through which experts read the stream, if they stand beside the MLP and not in it.
        layer_embed_out: The module whose output is added for the block's own embedding, its second argument.
        layer_scale: The block's buffer by which it multiplies the stream at its end.
        streams: The config's number of residual streams, if there are several.
        stream_layout: Whether they lie side by side in the last axis, or have an axis of their own before it.
        attn_mixer: The hyper-connection that blends them for attention, and shares out what it gives.
        mlp_mixer: The same for the MLP. Its input is `resid_mid`.

    Example:
        >>> spec = rk.ModelSpec(name="Mine", model_types=("mine",), final_norm="model.final_layernorm")
    """

    name: str
    model_types: tuple[str, ...] = ()
    task: Task = "text"
    image_tokens: Literal["crops", "merged", "positioned"] = "crops"
    tiling: str | None = None
    any_size: bool = False
    leading: tuple[str, ...] = ("[CLS]",)
    compares: Literal["tokens", "padded"] | None = None
    rope_index: Path = None
    deepstack: str | None = None

    encoder: ModelSpec | None = None
    cross: ModelSpec | None = None
    logit_bias: str | None = None

    needs_positions: bool = False
    takes_cache: bool = True
    embed: Path = "model.embed_tokens"
    blocks: Path = "model.layers"
    skipped: Path = None
    stack: Path = None
    collapse: Path = None
    final_norm: Path = "model.norm"
    pooling: str | None = None
    head: tuple[str, ...] = ()
    unembed: Path = "lm_head"
    second_unembed: Path = None
    output: str = "logits"

    attn_norm: Path = "input_layernorm"
    attn: Path = "self_attn"
    linear_attn: Path = None
    linear_blocks: ModelSpec | None = None
    own_attention: bool = False
    head_count: str | None = None
    spelled_out: bool = False
    q_proj: Path = "self_attn.q_proj"
    k_proj: Path = "self_attn.k_proj"
    v_proj: Path = "self_attn.v_proj"
    qkv_proj: Path = None
    qkv_layout: Literal["stacked", "per_head"] = "stacked"
    attn_gate: Path = None
    gate_function: Literal["sigmoid", "softplus", "rms_norm"] = "sigmoid"
    o_proj: Path = "self_attn.o_proj"
    attn_out: Path = "self_attn"
    multiplier: str | tuple[str, ...] | None = None
    gains: tuple[str, str] | None = None
    gains_into: Path = None
    by_difference: tuple[Literal["attn_out", "mlp_out"], ...] = ()
    whole_blocks: bool = False
    one_sublayer: bool = False

    attn_sum_norm: Path = None
    mlp_sum_norm: Path = None

    mlp_norm: Path = "post_attention_layernorm"
    mlp: Path = "mlp"
    mlp_gate: Path = "mlp.gate_proj"
    mlp_up: Path = "mlp.up_proj"
    mlp_gate_up: Path = None
    mlp_activation: Path = None
    mlp_down: Path = "mlp.down_proj"
    experts: Path = "mlp.experts"
    router: Path = ("mlp.gate", "mlp.router")
    weighs_input: bool = False
    experts_in: Path = None
    experts_out: Path = None
    shared_down: Path = ("mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj")
    mlp_out: Path = "mlp"

    v_norm: Path = None
    rotates_each: bool = False
    counts_tokens: bool = False
    compressed_keys: bool = False
    o_groups: Path = None
    experts_norm: Path = None
    layer_embed_out: Path = None
    layer_scale: str | None = None
    streams: str | None = None
    stream_layout: Literal["flat", "stacked"] = "flat"
    attn_mixer: Path = None
    mlp_mixer: Path = None


_NAMES = [field.name for field in fields(ModelSpec)]
BLOCK_FIELDS = _NAMES[_NAMES.index("attn_norm") :]
