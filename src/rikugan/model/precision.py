"""What a model's arithmetic rounds to, and a product that doesn't."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

HALVES = ("bfloat16", "float16")
_CELLS_AT_ONCE = 2**22
_ROUNDS_AS = {"tf32": "float16", "bf16": "bfloat16"}
"""TF32 keeps as many digits as float16."""


def rounding_of(dtype: str, device: torch.device) -> str:
    """The precision that a model of this `dtype` really multiplies in."""
    if dtype != "float32":
        return dtype
    return _ROUNDS_AS.get(_matmul_setting(device), dtype)


def _matmul_setting(device: torch.device) -> str:
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if setting := getattr(getattr(backend, "matmul", None), "fp32_precision", None):
        return str(setting)
    return {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision(), "ieee")  # before torch 2.9


def linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [row, in] by weight [out, in], which is widened a few rows at a time, also in a backward pass."""
    product: Tensor = _Widening.apply(x.to(weight.device, torch.float32), weight)  # type: ignore[no-untyped-call]
    return product if bias is None else product + bias.to(product)


class _Widening(torch.autograd.Function):
    """Left to itself, autograd would keep a float32 copy of the whole matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.blocks = weight.split(max(1, _CELLS_AT_ONCE // weight.shape[1]))
        return torch.cat([x @ block.float().T for block in ctx.blocks], -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        pieces = zip(gradients[0].split([len(block) for block in ctx.blocks], -1), ctx.blocks, strict=True)
        return torch.stack([piece @ block.float() for piece, block in pieces]).sum(0), None
