"""Which checkpoint a loaded model came from, and whether it is still that, so that another process can load it too."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from rikugan.model.hooks import count_foreign
from rikugan.model.weights import parameter

_BYTES_AT_ONCE, _WORDS_PER_SUM = 2**22, 1024


@dataclass(frozen=True)
class Origin:
    name: str
    """A hub id, or a folder's whole path."""
    commit: str | None
    dtype: str
    trust_remote_code: bool
    spread: bool
    """Whether a device map placed it."""


_NOTED: WeakKeyDictionary[nn.Module, tuple[Origin, dict[str, Any]]] = WeakKeyDictionary()


def note(model: Any, name: str, commit: str | None, trust_remote_code: bool, *, spread: bool) -> None:
    _NOTED[model] = (Origin(name, commit, str(model.dtype), trust_remote_code, spread), _outline(model))


def origin_of(model: nn.Module) -> Origin | None:
    return _NOTED[model][0] if model in _NOTED else None


def changed_part(model: nn.Module) -> str | None:
    """What differs from when it was loaded, apart from the values of weights: `weights_digest` covers those."""
    then, now = _NOTED[model][1], _outline(model)
    return next((part for part in then if then[part] != now[part]), None)


def _outline(model: Any) -> dict[str, Any]:
    return {
        "config": {name: value for name, value in model.config.to_dict().items() if name != "use_cache"},
        "precision": model.dtype,
        "modules": [(name, type(module), "forward" in vars(module)) for name, module in model.named_modules()],
        "hooks": count_foreign(model.modules()),
    }


def weights_digest(model: nn.Module) -> str:
    """Of every bit of every weight, where the fingerprint only samples. Sums are whole numbers, alike on any device."""
    digest = hashlib.sha256()
    for module in model.modules():
        for name, _ in module.named_parameters(recurse=False):
            for piece in parameter(module, name).reshape(-1).view(torch.uint8).split(_BYTES_AT_ONCE):
                words = torch.nn.functional.pad(piece, (0, -len(piece) % (4 * _WORDS_PER_SUM))).view(torch.int32)
                places = torch.arange(1, _WORDS_PER_SUM + 1, device=piece.device)
                digest.update((words.view(-1, _WORDS_PER_SUM) * places).sum(1).cpu().numpy().tobytes())
    return digest.hexdigest()[:24]
