"""Holding a Mamba layer's selection, so that the layer is linear in what it stores.

state[t] = decay[t] · state[t − 1] + step[t] · B[t] · x[t], and y[t] = C[t] · state[t]. The step, B and C choose what is
kept and read, as keys and queries do. Unless they are held, C takes the credit for what earlier tokens stored.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from rikugan.model.binding.tap import patched

_SCANS = ("mamba_selective_scan", "mamba2_chunk_scan")
"""Each takes x, the step, A, B and C, in that order."""
_thread = threading.local()


@contextmanager
def selection_held(mixers: Sequence[nn.Module]) -> Iterator[None]:
    """In this thread, for the mixers that are Mamba's."""
    spaces = [inspect.unwrap(kind.forward).__globals__ for kind in {type(module) for module in mixers}]
    outer = getattr(_thread, "holding", False)
    with ExitStack() as stack:
        for space, name in ((space, name) for space in spaces for name in _SCANS if name in space):
            stack.enter_context(patched(space, name, space[name], _scan))
        _thread.holding = True
        try:
            yield
        finally:
            _thread.holding = outer


def _scan(original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(_thread, "holding", False):
        return original(x, *args, **kwargs)
    return original(x, *(each.detach() for each in args[:4]), *args[4:], **kwargs)
