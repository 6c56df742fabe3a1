"""Which checkpoint a loaded model came from, and what it was then, so that another process can load it too."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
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
    base: str | None = None
    """Of an adapter: a folder's whole path, or a hub id with @ and its commit."""
    quantization: str | None = None
    """JSON of the `quantization_config` that it was loaded with."""
    zero_shot: tuple[str, ...] = ()
    """The labels that made it a classifier."""

    @property
    def arguments(self) -> dict[str, Any]:
        """What `rk.load` needs to give this model again, beyond its name, revision, precision and task."""
        quantization = self.quantization and json.loads(self.quantization)
        given = {"base": self.base, "quantization_config": quantization, "dequantize": self.dequantize}
        given["zero_shot"] = list(self.zero_shot)
        return {name: value for name, value in given.items() if value}


_ORIGINS: WeakKeyDictionary[nn.Module, tuple[Origin, str]] = WeakKeyDictionary()
_FIRST: WeakKeyDictionary[nn.Module, Identity] = WeakKeyDictionary()
_FIRST_WEIGHTS: WeakKeyDictionary[nn.Module, frozenset[bytes]] = WeakKeyDictionary()


def note(model: nn.Module, origin: Origin, sources: Sequence[str | Path]) -> None:
    """`sources` are the commits or folders that were read."""
    read = [each if isinstance(each, str) else _files_in(each) for each in sources]
    read += filter(None, [origin.quantization])
    _ORIGINS[model] = (origin, read[0] if len(read) == 1 else combined(each.encode() for each in read))


def note_labelled(classifier: nn.Module, whole: nn.Module, labels: Sequence[str]) -> None:
    """`classifier` was made of `whole`, just as that was loaded."""
    origin, read = _ORIGINS[whole]
    _ORIGINS[classifier] = (replace(origin, zero_shot=tuple(labels)), combined([json.dumps([read, *labels]).encode()]))


def _files_in(folder: Path) -> str:
    """A folder has no commit, so it goes by which files it holds, and when each was written."""
    files = [file for file in sorted(folder.resolve().iterdir()) if file.is_file()]
    return combined(
        f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}".encode(errors="replace") for file in files
    )


def origin_of(model: nn.Module) -> Origin | None:
    return _ORIGINS[model][0] if model in _ORIGINS else None


def arguments_of(model: nn.Module) -> dict[str, Any]:
    return found.arguments if (found := origin_of(model)) else {}


def commit_of(model: nn.Module, present: Identity) -> str | None:
    """The hub's commit, if the model is still just as that was loaded."""
    origin = origin_of(model)
    return origin.commit if origin and present.checkpoint else None


def first_identity(model: Any, present: Identity) -> Identity:
    """The identity that a model had when it was first bound. `rk.load` binds before anyone else holds the model."""
    checkpoint = _ORIGINS[model][1] if model in _ORIGINS else None
    return _FIRST.setdefault(model, replace(present, checkpoint=checkpoint))


def first_weights(model: Any, present: Iterable[bytes]) -> frozenset[bytes]:
    """The digests of the weights that it had then."""
    return _FIRST_WEIGHTS.setdefault(model, frozenset(present))
