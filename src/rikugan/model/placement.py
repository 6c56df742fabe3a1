"""Where a model's modules compute, when it is spread over devices or offloaded."""

from __future__ import annotations

import torch
from torch import nn


def execution_device(module: nn.Module) -> torch.device:
    """Where a module's inputs belong. An offloaded weight says "meta", and accelerate brings it here for each call."""
    for part in module.modules():
        weight = next(part.parameters(recurse=False), None)
        if weight is not None and not weight.is_meta:
            return weight.device
        if weight is not None:
            return _hooks_device(part) or _hooks_device(module) or torch.device("cpu")
    return _hooks_device(module) or torch.device("cpu")


def _hooks_device(module: nn.Module) -> torch.device | None:
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        if (named := getattr(each, "execution_device", None)) is not None:
            return torch.empty(0, device=named).device  # as its tensors name it: "cuda" and 0 are "cuda:0"
    return None
