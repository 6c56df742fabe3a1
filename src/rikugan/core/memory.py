"""What each device has free, how much arithmetic to do at once, and how to go on after running out of memory.

`engine/planning.py` sizes a model's passes from these.
"""

from __future__ import annotations

import ctypes
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from rikugan.core.errors import Advice, ArgumentError, MemoryBudgetError
from rikugan.core.files import size_text

Batch = TypeVar("Batch", bound=Sequence[Any] | torch.Tensor)
Result = TypeVar("Result")

_SETTING = "RIKUGAN_MEMORY_MB"
_ALWAYS_FITS = 32_000_000
_LONG_WORK_SECONDS = 0.5
_SHARE = 0.5
"""Of what is free, for one batch or piece. The rest is for the estimate's error, and for fragmentation."""
CELLS_ON_A_CPU = 2**23
CELLS_ON_AN_ACCELERATOR = 2**26
_OUT_OF_MEMORY = ("out of memory", "DefaultCPUAllocator", "_ALLOC_FAILED", "Invalid buffer size")
"""MPS, the CPU and cuBLAS raise a plain RuntimeError, which only its words tell apart."""
_ADVICE = "Use fewer tokens, close other programs that use the device, or load a smaller model" + Advice(
    ", or this one in a lower precision or over several devices (dtype= and device_map=, or --dtype and --device-map).",
    page=".",
)


def free_memory(device: torch.device | None = None) -> int:
    """The bytes that one piece of work may take on a device, or by default on the host.

    Blocks that PyTorch has cached count as free. The setting stands in for the host's figure, and caps a device's.
    """
    allowed = _setting()
    module: Any = None if device is None or device.type in ("cpu", "meta") else torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        free: int = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    elif hasattr(module, "recommended_max_memory"):  # MPS, which shares the host's memory up to a limit
        used = module.current_allocated_memory()
        free = min(module.recommended_max_memory(), _free_on_host() + module.driver_allocated_memory()) - used
    else:
        return _free_on_host() if allowed is None else allowed
    return max(0, free if allowed is None else min(free, allowed))


def _setting() -> int | None:
    if not (setting := os.environ.get(_SETTING)):
        return None
    try:
        return int(float(setting) * 1e6)
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"{_SETTING} is {setting!r}, but it must be a number of megabytes.") from error


def _free_on_host() -> int:
    free: int = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return free


def require_memory(n_bytes: int, what: str, advice: str, device: torch.device | None = None) -> None:
    """Refuse what won't fit on the device that will hold it, which by default is the host."""
    if n_bytes < _ALWAYS_FITS and _SETTING not in os.environ:
        return
    if n_bytes > (free := free_memory(device)):
        where = "" if device is None or device.type == "cpu" else f" on {device}"
        limit = f"{_SETTING} allows {size_text(free)}" if free == _setting() else f"{size_text(free)} is free{where}"
        raise MemoryBudgetError(f"{what} would take about {size_text(n_bytes)} of memory, and {limit}. " + advice)


def fitting(n_bytes: int, device: torch.device | None = None) -> int:
    """How many things of `n_bytes` each may be worked on together. It is at least one."""
    return max(1, int(free_memory(device) * _SHARE) // max(1, n_bytes))


def rows_at_once(row_cells: int, device: torch.device | None = None, bytes_per_cell: int = 16) -> int:
    """How many rows go in one piece of arithmetic. `bytes_per_cell` counts the working copies too."""
    cells = CELLS_ON_A_CPU if device is None or device.type == "cpu" else CELLS_ON_AN_ACCELERATOR
    return max(1, min(cells // max(1, row_cells), fitting(row_cells * bytes_per_cell, device)))


def slices(items: Batch, size: int) -> Iterator[Batch]:
    """A list, a range or a tensor's rows, `size` at a time."""
    for first in range(0, len(items), size):
        yield items[first : first + size]  # type: ignore[misc]


def halving(
    work: Callable[[Batch], Result], batches: Iterable[Batch], cost: Callable[[Batch], int] = len
) -> Iterator[Result]:
    """`work(batch)` for each batch, in order. One that doesn't fit is done as two halves, and so are later ones.

    `work` may be stopped anywhere and called again with the same items. So it adds to nothing outside itself: the
    caller adds up what it returns. `cost` grows with a batch's memory, where items differ in size.

    Raises:
        MemoryBudgetError: A single item doesn't fit.
    """
    too_costly = float("inf")
    for batch in batches:
        waiting: list[Any] = [batch]
        while waiting:
            part = waiting.pop()
            if len(part) <= 1 or cost(part) < too_costly:
                try:
                    with explaining_exhaustion():
                        done = [work(part)]
                except MemoryBudgetError:
                    if len(part) <= 1:
                        raise
                else:
                    yield done.pop()  # with no name for it here, it is freed as soon as the caller lets go
                    continue
                too_costly = 0.75 * cost(part)
                gc.collect()  # the failed attempt's frames hold its tensors, in cycles
            middle = (len(part) + 1) // 2
            waiting += [part[middle:], part[:middle]]


def as_budget_error(error: Exception, advice: str = _ADVICE) -> Exception:
    """A failed allocation as a `MemoryBudgetError` with advice; any other error as it is."""
    worded = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    if not worded and not isinstance(error, torch.OutOfMemoryError | MemoryError):
        return error
    said = ". ".join(str(error).partition("\n")[0].split(". ")[:2]).rstrip(".")[:200]
    return MemoryBudgetError(f"The work ran out of memory{f' ({said})' if said else ''}. " + advice)


def raise_if_out_of_memory(error: Exception) -> None:
    """For a handler that would otherwise blame the model, or a file, for any error at all."""
    if isinstance(explained := as_budget_error(error), MemoryBudgetError):
        raise explained


@contextmanager
def explaining_exhaustion(advice: str = _ADVICE) -> Iterator[None]:
    """Turn a failed allocation inside it into a `MemoryBudgetError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if (explained := as_budget_error(error, advice)) is error:
            raise
        traceback.clear_frames(error.__traceback__)  # a notebook keeps the last error, and with it every local tensor
        raise explained from error


def release_memory() -> None:
    """Give unused memory back to the GPU and the system, as after dropping a model."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
    _return_freed_pages()


@contextmanager
def leaving_no_pages() -> Iterator[None]:
    """For work on one of many threads. Each keeps what it has freed for itself, so their peaks would add up."""
    start = time.monotonic()
    try:
        yield
    finally:
        if time.monotonic() - start > _LONG_WORK_SECONDS:
            _return_freed_pages()


def _return_freed_pages() -> None:
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # glibc keeps freed memory from the system until asked
