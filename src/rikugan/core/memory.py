"""Work is sized before it starts, and refused with advice if it can't fit."""

from __future__ import annotations

import ctypes
import gc
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from rikugan.core.errors import ArgumentError, MemoryBudgetError
from rikugan.core.files import size_text

_SETTING = "RIKUGAN_MEMORY_MB"
_ALWAYS_FITS = 32_000_000


def free_memory(device: torch.device | None = None) -> int:
    """The bytes that one piece of work may take: the setting, or what is free on the GPU, machine or container."""
    if setting := os.environ.get(_SETTING):
        try:
            return int(float(setting) * 1e6)
        except (ValueError, OverflowError) as error:
            raise ArgumentError(f"{_SETTING} is {setting!r}, but it must be a number of megabytes.") from error
    if device is not None and device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free: int = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return free


def require_memory(n_bytes: int, what: str, advice: str) -> None:
    if n_bytes < _ALWAYS_FITS and _SETTING not in os.environ:
        return
    if n_bytes > (free := free_memory()):
        limit = f"{_SETTING} allows {size_text(free)}" if os.environ.get(_SETTING) else f"{size_text(free)} is free"
        raise MemoryBudgetError(f"{what} would take about {size_text(n_bytes)} of memory, and {limit}. " + advice)


def release_memory() -> None:
    """Give unused memory back to the GPU and the system, as after dropping a model."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # glibc keeps freed memory from the system until asked
