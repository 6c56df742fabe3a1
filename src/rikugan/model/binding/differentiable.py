"""What a backward pass needs of a model: that no part cuts the graph, and that autograd may keep its weights."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.core.errors import Advice, UnsupportedModelError
from rikugan.model.specs.parts import Parts


def no_gradient(where: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"No gradient passes through {where}, so gradients before it would be wrong. Fused kernels for quantised "
        "weights, such as MXFP4's, do that"
        + Advice(": load the model with dequantize=True (--dequantize)")
        + ". PatchGrid and ablation need no gradients."
    )


@contextmanager
def guarded(parts: Parts) -> Iterator[None]:
    """Refuse a part whose input is in the graph and whose output isn't. The skip connection would hide that."""
    thread = threading.get_ident()

    def check(path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        made = output[0] if isinstance(output, tuple | list) else output
        ours = threading.get_ident() == thread and torch.is_grad_enabled()
        if ours and isinstance(given, Tensor) and given.requires_grad and not made.requires_grad:
            raise no_gradient(path)

    with ExitStack() as hooks:
        for block in parts.blocks:
            for part in filter(None, (block.attn, block.mlp, block.mlp_down, block.experts)):
                hooks.enter_context(part.module.register_forward_hook(partial(check, part.path), with_kwargs=True))
        yield


@contextmanager
def ordinary_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Autograd refuses tensors made under `torch.inference_mode()`, so aliases of their memory stand in for them."""
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    found = [(table, name, x) for table in tables for name, x in table.items() if x is not None and x.is_inference()]
    try:
        for table, name, x in found:
            alias = torch.empty(0, dtype=x.dtype, device=x.device)
            table[name] = alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        yield
    finally:
        for table, name, x in found:
            table[name] = x
