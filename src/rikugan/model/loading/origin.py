"""Which checkpoint a loaded model came from, and what it was then, so that another process can load it too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from rikugan.model.identity.digests import combined
from rikugan.model.identity.fingerprint import Identity


@dataclass(frozen=True)
class Origin:
    name: str
    """A hub id, or a folder's whole path."""
    commit: str | None
    dtype: str
    trust_remote_code: bool
    spread: bool
    """Whether a device map placed it."""
    dequantize: bool
    task: str | None = None


_ORIGINS: WeakKeyDictionary[nn.Module, tuple[Origin, str]] = WeakKeyDictionary()
_FIRST: WeakKeyDictionary[nn.Module, Identity] = WeakKeyDictionary()


def note(model: nn.Module, origin: Origin, folder: Path) -> None:
    _ORIGINS[model] = (origin, origin.commit or _files_in(folder))


def _files_in(folder: Path) -> str:
    """A folder has no commit, so it goes by which files it holds, and when each was written."""
    files = [file for file in sorted(folder.resolve().iterdir()) if file.is_file()]
    return combined(
        f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}".encode(errors="replace") for file in files
    )


def origin_of(model: nn.Module) -> Origin | None:
    return _ORIGINS[model][0] if model in _ORIGINS else None


def commit_of(model: nn.Module, present: Identity) -> str | None:
    """The hub's commit, if the model is still just as that was loaded."""
    origin = origin_of(model)
    return origin.commit if origin and present.checkpoint else None


def first_identity(model: Any, present: Identity) -> Identity:
    """The identity that a model had when it was first bound. `rk.load` binds before anyone else holds the model."""
    checkpoint = _ORIGINS[model][1] if model in _ORIGINS else None
    return _FIRST.setdefault(model, replace(present, checkpoint=checkpoint))
