"""One expert at a time, out of a layer's fused weights or its list of modules.

A fused kernel never shows its neurons, so they are computed beside it. `proving.py` holds that against the kernel.
"""

from __future__ import annotations

from functools import cached_property
from threading import get_ident
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.adapted.effective import is_packed
from rikugan.model.placement import execution_device
from rikugan.model.weights import parameter

_DOWN = ("down_proj", "w2", "wo", "fc2", "c_proj")


class ExpertBank(Protocol):
    """Hold one no longer than it is used: it keeps offloaded weights in memory."""

    def neurons(self, expert: int, x: Tensor) -> Tensor:
        """[token, d_in] -> [token, neuron]"""

    def output(self, expert: int, neurons: Tensor) -> Tensor:
        """[token, neuron] -> [token, d_out]"""


def bank_of(module: nn.Module) -> ExpertBank:
    return ListedBank(module) if isinstance(module, nn.ModuleList) else FusedBank(module)


class ListedBank:
    """Each expert is an MLP of its own, and is called, so it may be quantised, adapted or offloaded."""

    def __init__(self, experts: nn.ModuleList) -> None:
        self._experts = experts

    def _down(self, expert: int) -> nn.Module:
        children = dict(self._experts[expert].named_children())
        if (name := next((name for name in _DOWN if name in children), None)) is None:
            raise UnsupportedModelError(f"Its experts have no down projection called {' or '.join(_DOWN)}.")
        return children[name]

    def neurons(self, expert: int, x: Tensor) -> Tensor:
        seen, thread, down = list[Tensor](), get_ident(), self._down(expert)
        with down.register_forward_pre_hook(lambda _, args: seen.append(args[0]) if get_ident() == thread else None):
            self._experts[expert](x.to(execution_device(down)))
        return seen[0].to(x.device)

    def output(self, expert: int, neurons: Tensor) -> Tensor:
        down = self._down(expert)
        found: Tensor = down(neurons.to(execution_device(down)))
        return found.to(neurons.device)


class FusedBank:
    """transformers' layout: each matrix of all the experts in one tensor."""

    def __init__(self, experts: Any) -> None:
        own = experts._parameters
        self._experts, self._up = experts, "gate_up_proj" if "gate_up_proj" in own else "up_proj"
        self._weights: dict[str, Tensor] = {}
        if not all(name in own for name in (self._up, "down_proj")):
            raise UnsupportedModelError("Its experts' weights aren't plain tensors called gate_up_proj and down_proj.")
        if any(is_packed(own[name]) or own[name].element_size() < 2 for name in (self._up, "down_proj")):
            raise UnsupportedModelError("Its experts' weights are quantised. Load the model dequantised to see inside.")

    @cached_property
    def _transposed(self) -> bool:
        """Whether a matrix is [in, out]."""
        up, down = getattr(self._experts, self._up), self._experts.down_proj
        return bool(getattr(self._experts, "is_transposed", up.shape[2] == 2 * down.shape[1]))

    def _of(self, name: str, expert: int, like: Tensor) -> Tensor:
        if name not in self._weights:
            self._weights[name] = parameter(self._experts, name)
        return self._weights[name][expert].to(like)

    def _projected(self, name: str, expert: int, x: Tensor) -> Tensor:
        weight = self._of(name, expert, x)
        bias = self._of(f"{name}_bias", expert, x) if getattr(self._experts, "has_bias", False) else None
        return nn.functional.linear(x, weight.T if self._transposed else weight, bias)

    def neurons(self, expert: int, x: Tensor) -> Tensor:
        pre, experts = self._projected(self._up, expert, x), self._experts
        if self._up == "up_proj":
            return experts.act_fn(pre)
        if hasattr(experts, "_apply_gate"):
            return experts._apply_gate(pre)
        gate, up = pre.chunk(2, -1)
        return experts.act_fn(gate) * up

    def output(self, expert: int, neurons: Tensor) -> Tensor:
        found = self._projected("down_proj", expert, neurons)
        if not getattr(self._experts, "has_post_expert_norm", False):
            return found
        return self._experts._apply_post_expert_norm(found, torch.full(found.shape[:1], expert, device=found.device))
