"""Counting what would cost time on a real device: waits, copies, launches, and products left on the CPU."""

import sys
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten.mv: 0}
"""Each with the place of its left factor among the arguments."""

_open = []


class Counts(Counter):
    """`syncs`, `launches`, `device_flops`, `cpu_flops`, and `_bytes` and `_copies` of `d2h`, `h2d` and `d2d`."""

    def __init__(self):
        super().__init__()
        self.where = defaultdict(Counter)
        """Each count but `launches`, by the line of Rikugan that caused it."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


def note(what, amount=1):
    for counts in _open:
        counts[what] += amount
        if what != "launches":
            counts.where[what][_calling_line()] += amount


def _calling_line():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("rikugan."):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__'].removeprefix('rikugan.')}:{frame.f_lineno}"


def flops(operation, args):
    if operation in (aten.linear, aten.mkldnn_linear):
        return 2 * args[0].numel() * args[1].shape[0]
    if operation is not aten.matmul and operation not in PRODUCTS:
        return 0
    left, right = args[PRODUCTS.get(operation, 0) :][:2]
    return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)


class _CpuMeter(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not types and (amount := flops(func.overloadpacket, args)):
            note("cpu_flops", amount)
        return func(*args, **kwargs or {})


@contextmanager
def counting(cpu=False):
    """Count the work of every thread. With `cpu`, the products that this thread leaves on the CPU are counted too."""
    _open.append(counts := Counts())
    try:
        with _CpuMeter() if cpu else nullcontext():
            yield counts
    finally:
        _open.pop()
