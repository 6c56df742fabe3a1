"""A snapshot of a model's Python objects, which tells in a fraction of a millisecond whether any has been touched.

It sees a module, weight, attribute or config field that was replaced, and a weight that was written in place. It can't
see a write through `.data` or NumPy, which PyTorch doesn't count: only reading the weight shows that.
"""

from __future__ import annotations

from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

_ADDRESS, _WRITES = methodcaller("data_ptr"), attrgetter("_version")


class Outline:
    def __init__(self, model: nn.Module) -> None:
        self._containers: dict[int, Any] = {}
        for module in model.modules():
            self._note(vars(module))
        self._live = list(self._containers.values())
        self._copies = [container.copy() for container in self._live]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._marks = self._read_marks()

    def holds(self) -> bool:
        try:  # values that are the same object compare at once
            return self._live == self._copies and self._marks == self._read_marks()
        except (RuntimeError, ValueError):  # one tensor or array was compared with another
            return False

    def _note(self, value: Any) -> None:
        container = vars(value) if isinstance(value, PreTrainedConfig) else value
        if not isinstance(container, dict | list) or id(container) in self._containers:
            return
        self._containers[id(container)] = container
        for name, inner in container.items() if isinstance(container, dict) else ():
            if "hooks" not in str(name) and (name not in ("_modules", "_parameters", "_buffers") or inner):
                self._note(inner)

    def _read_marks(self) -> list[int]:
        """What `mark_of` gives. This runs for every generated token, so it calls no Python function."""
        return [*map(_ADDRESS, self._tensors), *map(_WRITES, self._counted)]


def mark_of(tensor: Tensor) -> tuple[int, int]:
    """Where a tensor's values lie, and how often they were written. One made in inference mode has no such count."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
