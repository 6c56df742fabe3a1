"""Float32 matrix products on a CPU, through the faster of the two libraries that PyTorch ships.

Its default, MKL, leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast. The precision is the same.
A sweep's baselines and variants both go this way, so that they round alike.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rikugan.model.binding.binding import Binding

LEAST_WIDTH = 256
"""In a narrower model, looking at every call would cost more than it gains."""


def fast_products(binding: Binding) -> AbstractContextManager[Any]:
    """For this thread, and only without gradients. `torch.backends.mkldnn.enabled = False` turns it off."""
    suits = binding.device.type == "cpu" and binding.dtype == torch.float32 and binding.shape.d_model >= LEAST_WIDTH
    offered = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return (
        _ThroughOneDnn() if suits and offered and torch.backends.cpu.get_cpu_capability() == "AVX512" else nullcontext()
    )


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and len(args) == 3 and _suit(*args):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        if func is torch.addmm and not kwargs and _suit(args[1], args[2].mT, args[0]):
            return torch.ops.mkldnn._linear_pointwise(args[1], args[2].mT, args[0], "none", [], "")
        return func(*args, **kwargs or {})


def _suit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    given = (x, weight) if bias is None else (x, weight, bias)
    plain = all(type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype == torch.float32 for t in given)
    if not plain or any(t.layout != torch.strided for t in given) or torch.is_grad_enabled():
        return False
    fitting = weight.ndim == 2 and x.ndim >= 2 and x.numel() > 0 and x.shape[-1] == weight.shape[1]
    dense = fitting and (weight.is_contiguous() or weight.mT.is_contiguous())
    return dense and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
