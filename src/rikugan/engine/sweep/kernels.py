"""Faster kernels for the same float32 arithmetic. A sweep's baselines and variants both use them, and so round alike.

PyTorch multiplies on a CPU through MKL, which leaves AVX-512 unused on AMD's processors. There oneDNN, which it also
ships, is twice as fast. And transformers spells out the tanh form of GELU in eight steps, where PyTorch has it in one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import NewGELUActivation

from rikugan.model.binding.binding import Binding
from rikugan.model.binding.hooks import count_foreign
from rikugan.model.identity.inventory import own_forward

LEAST_WIDTH = 256
"""In a narrower model, looking at every call would cost more than it gains."""


@contextmanager
def fast_kernels(binding: Binding) -> Iterator[None]:
    """For this thread, while it holds the model. `torch.backends.mkldnn.enabled = False` turns oneDNN off."""
    with ExitStack() as stack:
        if binding.dtype == torch.float32:
            mlps = (block.mlp.module for block in binding.parts.blocks if block.mlp)
            for module in (child for mlp in mlps for child in mlp.children() if type(child) is NewGELUActivation):
                stack.enter_context(_gelu_in_one_step(module))
            if binding.device.type == "cpu" and binding.shape.d_model >= LEAST_WIDTH and _has_onednn():
                stack.enter_context(_ThroughOneDnn())
        yield


def _has_onednn() -> bool:
    offered = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(offered) and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def _gelu_in_one_step(module: nn.Module) -> Iterator[None]:
    """The module is given no tokens to work on. One that the user has hooked or changed is left alone."""
    thread, inputs = threading.get_ident(), list[Tensor]()

    def before(module: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        if threading.get_ident() != thread:
            return None
        inputs.append(args[0])
        return args[0][:0]

    def after(module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        return nn.functional.gelu(inputs.pop(), approximate="tanh") if threading.get_ident() == thread else None

    if count_foreign([module]) or own_forward(module) is not None:
        yield
        return
    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        yield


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
