"""Logits for a metric that is the user's own function: a tensor [pos, vocab] whose rows are computed as they are read.

Indexing by position computes those positions. A softmax over the vocabulary, a cast or a choice of columns is put off
until then. Anything else computes every row, so a function always gets the numbers that a plain tensor would give.

Rows computed at different times share no memory, so a write would miss some, or reach what was put off from before it.
A function that both writes and reads that way is called again with a plain tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_FACTS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
}
_COPIES = {Tensor.float, Tensor.double, Tensor.detach, Tensor.cpu, Tensor.clone}
_OVER_AN_AXIS = {
    *(getattr(home, name) for home in (Tensor, torch, nn.functional) for name in ("softmax", "log_softmax")),
    *(Tensor.logsumexp, torch.logsumexp),
}


def _hull(one: range, other: range) -> range:
    return range(min(one.start, other.start), max(one.stop, other.stop))


@dataclass
class _Use:
    """What one call of a function has done with its logits, and with those that it made of them."""

    read: range | None = None
    """The positions from the first that was read to the last."""
    given: list[tuple[Tensor, int]] = field(default_factory=list)
    """The rows that it was given views of, with their count of writes before that."""
    made: list[weakref.ref[LazyLogits]] = field(default_factory=list)


def scored_lazily(
    score: Callable[[Tensor], Tensor], length: int, span: range, values: Tensor, compute: Callable[[range], Tensor]
) -> tuple[Tensor, range]:
    """The score, and the positions that it read.

    `values` are the rows in `span`, which is a guess at what will be read. `compute` gives any others.
    """
    every, use = range(length), _Use()
    if span == every:
        return score(values), every
    found = score(LazyLogits(length, span, values, compute, use))
    for reference in use.made:
        if (kept := reference()) is not None:
            kept.complete()
    if len(use.given) > 1 and any(rows._version != version for rows, version in use.given):
        return score(compute(every)), every
    return found, use.read or span


class LazyLogits(Tensor):
    def __new__(cls, length: int, span: range, values: Tensor, *_: Any) -> LazyLogits:
        shape = (length, *values.shape[1:])
        made: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=values.dtype, device=values.device)
        return made

    def __init__(self, length: int, span: range, values: Tensor, compute: Callable[[range], Tensor], use: _Use) -> None:
        self._length, self._span, self._known, self._compute = length, span, values, compute
        self._use, self._was_read = use, False
        use.made.append(weakref.ref(self))

    def complete(self) -> None:
        """For one that the function has kept. Later the model may have changed, and the runs should be freed."""
        whole = self._whole()
        self._compute = lambda rows: whole[rows.start : rows.stop]

    def _rows(self, wanted: range) -> Tensor:
        """A view, so that what the function writes into one row it finds there again."""
        if lacking := wanted.start < self._span.start or wanted.stop > self._span.stop:
            span = _hull(self._span, wanted) if self._was_read else wanted
            with torch.inference_mode(False):  # whose tensors don't count their writes
                self._span, self._known = span, self._compute(span).to(self._known.device)
        if lacking or not self._was_read:
            self._use.given.append((self._known, self._known._version))
        self._was_read, self._use.read = True, _hull(self._use.read or wanted, wanted)
        return self._known[wanted.start - self._span.start : wanted.stop - self._span.start]

    def _whole(self) -> Tensor:
        return self._rows(range(self._length))

    def _later(self, change: Callable[[Tensor], Tensor]) -> LazyLogits:
        """`change` treats each row alone."""
        sample = change(self._known.new_zeros(1, *self._known.shape[1:]))[:0]
        return LazyLogits(self._length, range(0), sample, lambda rows: change(self._rows(rows)), self._use)

    def _indexed(self, index: Any) -> Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        if not parts or not all(part is ... or _is_plain(part) for part in parts):
            return self._whole()[index]
        if parts[0] is ... and ... not in parts[1:]:
            parts = (*[slice(None)] * (self._known.ndim + 1 - len(parts)), *parts[1:])
        (first, *rest), every = parts, range(self._length)
        if first == slice(None):
            return self._later(lambda rows: rows[index])
        if isinstance(first, slice) and (chosen := every[first]) and chosen.step > 0:
            return self._rows(range(chosen[0], chosen[-1] + 1))[(slice(None, None, chosen.step), *rest)]
        listed = [first] if isinstance(first, int) else first if isinstance(first, list) else []
        if not listed or not all(-len(every) <= n < len(every) for n in listed):
            return self._whole()[index]
        low, high = min(every[n] for n in listed), max(every[n] for n in listed)
        shifted = [every[n] - low for n in listed]
        return self._rows(range(low, high + 1))[(shifted if isinstance(first, list) else 0, *rest)]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(self := args[0], cls):
            if func in _FACTS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if func is Tensor.__getitem__:
                return self._indexed(args[1])
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            over_vocabulary = func in _OVER_AN_AXIS and axis in (-1, 1) and self._known.ndim == 2
            if func in _COPIES or (over_vocabulary and "out" not in kwargs):
                return self._later(lambda rows: func(rows, *args[1:], **kwargs))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_plain(part: Any) -> bool:
    """Whether an index takes one axis, and doesn't move the others."""
    if isinstance(part, slice):
        return all(end is None or type(end) is int for end in (part.start, part.stop, part.step))
    return type(part) is int or (isinstance(part, list) and all(type(n) is int for n in part))
