"""The mode in which a model's forward builds the graph of its linear model. `rules.py` has each operation's rule.

Weights are constants here, so a tensor is *live*, and needs a gradient, only if it depends on the input.
A value that depends on the input and is no longer live, such as a sigmoid's, is marked with what cut it off. It may
multiply a live value, but it is never counted as a bias: if it is added to one, the scores don't add up, and say why.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rikugan.engine.linear import rules
from rikugan.engine.linear.nodes import InputTally, replaced

_VALUES = {"T", "mT", "data"}
"""The attributes that hold a tensor's values."""
_BOOKKEEPING = {"__set__", "requires_grad_", "register_hook", "size", "dim", "numel", "stride", "is_contiguous"}
_UNWRITTEN = {"empty", "empty_like", "new_empty", "empty_strided"}
"""What they make is filled by a kernel that we can't see, or is never read."""
_FRESH = {f"{kind}_like" for kind in ("zeros", "ones", "full", "rand", "randn")}
_FRESH |= {f"new_{kind}" for kind in ("zeros", "ones", "full", "tensor")}
_CASTS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
"""Only the first argument's values are used."""
_EXPORTS = {"numpy", "tolist", "array"}


class _Operation(NamedTuple):
    name: str
    rule: rules.Rule | None
    in_place: bool


@lru_cache(maxsize=2048)
def _operation(func: rules.Function) -> _Operation | None:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
        return _Operation(name, None, False) if name in _VALUES else None
    if name in _BOOKKEEPING:
        return None
    bare = name.strip("_")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if name.startswith("__i") and bare[1:] in rules.RULES:
        bare, in_place = bare[1:], True
    return _Operation(bare, rules.RULES.get(bare), in_place)


class Linearising(TorchFunctionMode):
    def __init__(self, tally: InputTally | None = None) -> None:
        """With no tally, the caller's own tensors that need a gradient are the input."""
        super().__init__()
        self.tally, self._own_inputs = tally or InputTally(), tally is not None
        self.block = 0
        """The one that is running."""
        self.exported = False
        """Set when values that depend on the input leave torch, where nothing can follow them."""
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that builds no graph, or builds its own."""
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def __torch_function__(self, func: rules.Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or (operation := _operation(func)) is None:
            return func(*args, **kwargs)
        weights, live, cut = self._sorted(args[:1] if operation.name in _CASTS else (*args, *kwargs.values()))
        given = args
        if weights and torch.is_grad_enabled():
            args, kwargs = [self._frozen(x) for x in args], {name: self._frozen(x) for name, x in kwargs.items()}
        if live and torch.is_grad_enabled():
            return self._on_live(operation, func, args, kwargs, gates=all(map(rules.is_gate, live)))
        found = func(*args, **kwargs)
        if weights and args and found is args[0]:  # accelerate puts back what `weight.to(device)` gives
            return given[0]
        if operation.name in _UNWRITTEN:
            return rules.cut_by(rules.UNSEEN, found)
        if (live or cut) and operation.name not in _FRESH:
            self.exported |= operation.name in _EXPORTS
            return rules.cut_by(cut or "no_grad", found)
        return found

    def _sorted(self, values: Sequence[Any]) -> tuple[bool, list[Tensor], str | None]:
        """Whether there are weights among them; the live tensors; and what cut off any of the others."""
        weights, live, cut = False, [], None
        for value in values:
            for x in value if isinstance(value, list | tuple) else (value,):
                if not isinstance(x, Tensor):
                    continue
                if x.requires_grad and not self._is_weight(x):
                    live.append(x)
                else:
                    weights, cut = weights or x.requires_grad, cut or rules.cause_of(x)
        return weights, live, cut

    def _is_weight(self, x: Tensor) -> bool:
        return x.is_leaf and (self._own_inputs or isinstance(x, nn.Parameter))

    def _frozen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._frozen, value))
        if isinstance(value, Tensor) and value.requires_grad and self._is_weight(value):
            return rules.cut_by(rules.cause_of(value), value.detach())
        return value

    def _on_live(self, operation: _Operation, func: Any, args: Sequence[Any], kwargs: Any, *, gates: bool) -> Any:
        name, rule, in_place = operation
        if gates:
            return rules.as_gate(func(*args, **kwargs))
        if rule is None or not args:
            self.exported |= name in _EXPORTS
            found = func(*args, **kwargs)
            return found if name in _FRESH else rules.cut_by(rules.UNSEEN if name in _UNWRITTEN else name, found)
        if in_place or kwargs.get("inplace"):
            return rules.written(self, rule, func, *args, **kwargs)
        return rule(self, func, *args, **kwargs)

    def constant(self, value: Tensor) -> Tensor:
        """`value` as a live tensor, whose gradient × value is counted as a bias."""
        pull = partial(_count, self.tally, self.block, rules.cause_of(value))
        with self.paused():
            return replaced(self.tally.anchor, value, pull, value)


def _count(tally: InputTally, block: int, cause: str | None, gradient: Tensor, value: Tensor) -> None:
    if cause is None:
        tally.add_bias(block, (gradient.float() * value).sum())
    else:
        tally.uncounted.setdefault(block, set()).add(cause)
