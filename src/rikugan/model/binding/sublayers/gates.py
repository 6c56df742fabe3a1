"""The gate [batch, pos, head, d] that multiplies the kernel's output before the output projection."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from rikugan.model.attention import widened
from rikugan.model.specs.parts import Block


def gate_of(block: Block, source: Tensor, attended: Tensor) -> Tensor | None:
    """`source` is the output of the block's `gate_source`. None if that is a Q projection with no gate in it."""
    n_heads, width = attended.shape[2:]
    if block.attn_gate is None and source.shape[-1] != 2 * n_heads * width:
        return None
    if block.attn_gate is not None and block.gate_function == "rms_norm":
        return _gain(block.attn_gate.module, attended)
    # Each head has one number, or one for each of its cells, which may follow its query.
    by_head = source.unflatten(-1, (n_heads, -1))[..., -width:].expand_as(attended).contiguous()
    if block.gate_function == "softplus":
        return nn.functional.softplus(widened(by_head)).to(by_head.dtype)
    return by_head.sigmoid()


def _gain(norm: Any, attended: Tensor) -> Tensor:
    """A norm over all heads together multiplies each cell by its weight, over the token's size."""
    scale = (widened(attended).square().mean((2, 3), keepdim=True) + norm.variance_epsilon).rsqrt()
    return (scale * norm.weight.view(attended.shape[2:])).to(attended.dtype)
