"""What a model's arithmetic rounds to, and products that don't."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once

HALVES = ("bfloat16", "float16")
_PIECES_OF_A_WEIGHT = 4
"""A widened piece is used once, straight away, so it is this much smaller than usual and stays in the cache."""
_ROUNDS_AS = {"tf32": "float16", "bf16": "bfloat16"}
"""TF32 keeps as many digits as float16."""
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def without_autocast() -> Iterator[None]:
    """Under the caller's `torch.autocast`, numbers would be rounded to a precision that no recording names."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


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


def float32_rows(weight: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """A weight in float32 on a device, a few of its rows at a time, so that no copy of it is ever whole."""
    ready = weight.dtype == torch.float32 and weight.device == device and weight.ndim == 2
    step = len(weight) if ready else rows_at_once(_PIECES_OF_A_WEIGHT * weight.shape[1:].numel(), device)
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        yield rows, weight[rows].to(device).float()


def linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., in] by weight [out, in], on x's device. The weight is widened in pieces, also in a backward pass."""
    product: Tensor = _Widening.apply(x.float(), weight)  # type: ignore[no-untyped-call]
    return product if bias is None else product + bias.to(product)


class _Widening(torch.autograd.Function):
    """Left to itself, autograd would keep a float32 copy of the whole matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        product = x.new_empty(*x.shape[:-1], len(weight))
        for rows, piece in float32_rows(weight, x.device):
            product[..., rows] = x @ piece.T
        return product

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        pieces = float32_rows(ctx.weight, gradient.device)
        return sum((gradient[..., rows] @ piece for rows, piece in pieces), gradient.new_zeros(())), None
