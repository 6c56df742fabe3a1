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

    @property
    def placement(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("device", "dtype", "device_map", "offload_folder", "dequantize")}
