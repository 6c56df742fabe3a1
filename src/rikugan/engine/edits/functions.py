"""A user's function is given values on the model's device, but a recording's tensors are on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "and", "or")} | {"__setitem__"}


class MixingDevices(TorchFunctionMode):
    """An operation that refuses tensors of two devices is run again, with all of them on `device`.

    One that writes into a tensor is run where that tensor is, or the write would go to a copy.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            if len({x.device for x in tensors}) < 2 or kwargs.get("out") is not None:
                raise
        name = getattr(func, "__name__", "")
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        device = tensors[0].device if in_place else self._device
        moved, named = tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
        return func(*moved, **named)
