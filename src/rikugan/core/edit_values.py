"""An edit's tensors: private copies, or for training, the caller's own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import EditError
from rikugan.core.limits import bounded, require_shallow


class TrainedValues(Mapping[str, Tensor]):
    """Values of which some need a gradient. A parameter is copied as it is read, so training shows in its edit."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._copies = {name: copied(value) for name, value in given.items()}
        self._sources = {name: value for name, value in given.items() if _needs_gradient(value)}

    def __getitem__(self, name: str) -> Tensor:
        source = self._sources.get(name)
        return copied(source) if source is not None and source.is_leaf else self._copies[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._copies)

    def __len__(self) -> int:
        return len(self._copies)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def in_the_graph(self) -> dict[str, Tensor]:
        return dict(self) | self._sources


def kept(given: Mapping[str, Any]) -> Mapping[str, Tensor]:
    if isinstance(given, TrainedValues):
        return given
    if any(map(_needs_gradient, given.values())):
        return TrainedValues(given)
    return {name: copied(value) for name, value in given.items()}


def copied(value: Any) -> Tensor:
    """A private copy, so that changing the caller's tensor later can't change a recipe."""
    require_shallow(value, "An edit's value", EditError)
    if isinstance(value, range):
        value = bounded(value, "values", EditError)
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise EditError(f"An edit's value must be a number or a tensor, but it is {type(value).__name__}.") from error
    tensor = tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True)
    if tensor.isnan().any():
        raise EditError("The edit's value holds NaN, which would spread through every later layer.")
    return tensor


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
