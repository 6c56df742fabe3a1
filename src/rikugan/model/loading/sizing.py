"""How much memory a checkpoint will take, from its config alone, before anything large is downloaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from rikugan.core.errors import Advice
from rikugan.core.files import size_text
from rikugan.core.memory import free_memory


@dataclass(frozen=True, repr=False)
class Estimate:
    """The memory that something would take, beside what is free. It prints as a sentence."""

    what: str
    n_bytes: int
    free_bytes: int
    advice: str

    @property
    def fits(self) -> bool:
        """Whether that much is free."""
        return self.n_bytes <= self.free_bytes

    @property
    def message(self) -> str:
        needed, free = size_text(self.n_bytes), size_text(self.free_bytes)
        sizes = f"{self.what} would take about {needed}, and {free} is free."
        return sizes if self.fits else sizes + " " + self.advice

    def __repr__(self) -> str:
        return str(self.message)


def count_weights(auto_class: Any, config: Any, **options: Any) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in auto_class.from_config(config, **options).parameters())


def weights_estimate(name: str, count: int, dtype: torch.dtype, device: torch.device) -> Estimate:
    free = free_memory(device)
    halved = f"dtype='bfloat16' would take {size_text(2 * count)}; " * (dtype.itemsize > 2)
    advice = Advice(
        f"{halved}device_map='auto' with offload_folder= spreads it over every device and the disk.",
        page="Choose a smaller model, or unload one.",
    )
    what = f"{name} in {str(dtype).removeprefix('torch.')} on {device}"
    return Estimate(what, count * dtype.itemsize, free, advice)
