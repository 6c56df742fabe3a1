"""How to load a model, as the command line and the server are told. This module imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class LoadOptions:
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    device_map: str | None = None
    offload_folder: Path | None = None
    dequantize: bool = False
    task: str | None = None
    base: str | None = None
    quantize: Any = None
    zero_shot: list[str] | None = None
    """As they were typed: see `labels`."""

    @property
    def labels(self) -> list[str] | None:
        """One text is cut at its commas. Several are a label each, so those may hold commas."""
        typed = self.zero_shot or []
        labels = (label.strip() for label in (typed[0].split(",") if len(typed) == 1 else typed))
        return [label for label in labels if label] or None

    @property
    def flags(self) -> list[str]:
        """As the command line takes them."""
        words: list[str] = []
        for name, value in vars(self).items():
            for each in (value if isinstance(value, list) else [value]) if value else ():
                words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
        return words

    @property
    def placement(self) -> dict[str, Any]:
        """What any model is read with."""
        names = ("device", "dtype", "device_map", "offload_folder", "dequantize")
        return {name: getattr(self, name) for name in names} | {"quantization_config": self.quantize}

    @property
    def source(self) -> dict[str, Any]:
        """What finds the one model that these options came with."""
        return {name: getattr(self, name) for name in ("revision", "trust_remote_code", "task", "base")}
