"""Where a model's modules compute, when it is spread over devices or offloaded."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn


def execution_device(module: nn.Module) -> torch.device:
    """Where a module's inputs belong. An offloaded weight says "meta", and accelerate brings it here for each call."""
    for part in module.modules():
        weight = next(part.parameters(recurse=False), None)
        if weight is not None and not weight.is_meta:
            return weight.device
        if weight is not None:
            return _hooks_device(part) or _hooks_device(module) or torch.device("cpu")
    if "beside" in vars(module):
        return execution_device(vars(module)["beside"])
    return _hooks_device(module) or torch.device("cpu")


def place_like(model: nn.Module, source: nn.Module, old_paths: Mapping[str, str]) -> None:
    """Have each module moved and loaded as the one at its old path is, whose weights it shares."""
    for path, old in old_paths.items():
        for hook in _hooks(source.get_submodule(old)):
            add_hook_to_module(model.get_submodule(path), copy(hook), append=True)
    if places := getattr(source, "hf_device_map", None):
        vars(model)["hf_device_map"] = {path: places[old] for path, old in old_paths.items() if old in places}


def replace_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a module new tensors for all of its weights. If it is offloaded it stays so, and they wait on the host."""
    fitted = {name: value.to(getattr(module, name).dtype).contiguous() for name, value in weights.items()}
    if offloading := [hook for hook in _hooks(module) if getattr(hook, "offload", False)]:
        offloading[0].weights_map = {name: value.cpu() for name, value in fitted.items()}
        return
    for name, value in fitted.items():
        setattr(module, name, nn.Parameter(value.to(getattr(module, name).device), requires_grad=False))


def device_for_sums(device: torch.device) -> torch.device:
    """Where to work in float64: there, or for MPS, which has none, on the host whose memory it shares."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        return torch.device("cpu")


def _hooks(module: nn.Module) -> list[Any]:
    """accelerate's, of which several may be chained."""

    def unchained(hook: Any) -> list[Any]:
        return [each for inner in hook.hooks for each in unchained(inner)] if hasattr(hook, "hooks") else [hook]

    return unchained(module._hf_hook) if hasattr(module, "_hf_hook") else []


def _hooks_device(module: nn.Module) -> torch.device | None:
    for hook in _hooks(module):
        if (named := getattr(hook, "execution_device", None)) is not None:
            return torch.empty(0, device=named).device  # as its tensors name it: "cuda" and 0 are "cuda:0"
    return None
