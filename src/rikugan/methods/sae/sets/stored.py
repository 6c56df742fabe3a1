"""One layer of a transcoder set. Its encoder and decoder stay in their files, and are read when they are needed."""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rikugan.core.errors import FileError
from rikugan.core.memory import fitting, require_memory
from rikugan.methods.sae import codes
from rikugan.methods.sae.coder import Features
from rikugan.methods.sae.dictionary import Dictionary


class WeightFile:
    """A .safetensors file, of which only what is used is read, or an .npz, whose arrays are read whole."""

    def __init__(self, path: Path, archive: bool) -> None:
        self.path, self._archive = path, archive
        with self._explained():
            self._state = self._present_state()
            if archive:
                with np.load(path, allow_pickle=False) as arrays:
                    self.shapes = {name: tuple(arrays[name].shape) for name in arrays.files}
            else:
                with safe_open(path, "pt") as file:
                    self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def read(self, name: str, axis: int = 0, chosen: Features | None = None) -> Tensor:
        """A float32 copy of a tensor, or of some of its indices along one axis."""
        with self._explained():
            if self._present_state() != self._state:
                raise FileError(f"{self.path} has changed since these transcoders were loaded. Load them again.")
            if self._archive:
                with np.load(self.path, allow_pickle=False) as arrays:
                    whole = torch.from_numpy(arrays[name])
            else:
                with safe_open(self.path, "pt") as file:
                    whole = file.get_tensor(name)  # mapped, so no more of it is read than is copied below
        some = whole if chosen is None else whole.index_select(axis, torch.as_tensor(chosen, dtype=torch.long).cpu())
        found = some.to(torch.float32, copy=chosen is None)
        if found.numel() and not torch.stack(found.aminmax()).isfinite().all():
            raise FileError(f"{name} in {self.path.name} holds NaN or infinity, so it can't be used.")
        return found

    def _present_state(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileError(f"{self.path} is gone. A transcoder set reads its files whenever it is used.") from error
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
            raise FileError(
                f"{self.path.name} is truncated or damaged ({error}). Copy or download it again."
            ) from error


@dataclass(frozen=True)
class StoredMatrix:
    file: WeightFile
    name: str
    feature_axis: int = 0

    def rows(self, features: Features | None) -> Tensor:
        """[feature, ...]"""
        return self.file.read(self.name, self.feature_axis, features).movedim(self.feature_axis, 0)


@dataclass(frozen=True, eq=False, repr=False)
class StoredLayer:
    """A `Coder`."""

    kind: str
    k: int | None
    site: str
    writes: tuple[str, ...]
    small: Mapping[str, Tensor]
    """The biases, and any threshold and skip matrix, under a `Dictionary`'s names."""
    encoder_matrix: StoredMatrix
    decoder_matrix: StoredMatrix
    input_gain: Tensor
    """[width]: what the stored encoder is multiplied by, to read `site`."""
    n_layers: int
    scan: str
    """What circuit-tracer's viewer knows the set by."""
    normalize: str = "none"
    _resident: dict[torch.device, Mapping[str, Tensor]] = field(default_factory=dict, init=False)

    @property
    def n_features(self) -> int:
        return len(self.small["b_enc"])

    @property
    def d_in(self) -> int:
        return len(self.input_gain)

    @property
    def d_out(self) -> int:
        return len(self.small["b_dec"])

    @cached_property
    def digest(self) -> str:
        """Of its settings, its small tensors and a few rows of its matrices, which may have gigabytes."""
        total = hashlib.sha256(json.dumps([self.kind, self.k, self.site, self.writes]).encode())
        some = list(range(0, self.n_features, max(1, self.n_features // 16)))
        for tensor in (*self.small.values(), self.encoder_matrix.rows(some), self.decoder(some)):
            total.update(tensor.contiguous().numpy().data)
        return total.hexdigest()[:16]

    def encoder(self, device: torch.device, features: Features | None = None) -> Mapping[str, Tensor]:
        """A whole one stays on the device while there is room for those of all layers."""
        if device in self._resident:
            return codes.encoder_of(self._resident[device], features)
        size = 4 * self.n_features * self.d_in
        if features is None:
            require_memory(size, f"The encoder at {self.site}", "Use narrower transcoders.", device)
        own = codes.encoder_of(self.small, features if features is None else torch.as_tensor(features).cpu())
        own["W_enc"] = self.encoder_matrix.rows(features).mul_(self.input_gain).T
        keeps = features is None and fitting(size, device) > self.n_layers
        own = {name: tensor.to(device) for name, tensor in own.items()}
        if keeps:
            self._resident[device] = own
        return own

    def decoder(self, features: Features) -> Tensor:
        """Gemma Scope 2 stores rows for the earlier layers too, which are never used."""
        rows = self.decoder_matrix.rows(features)
        return rows[:, None] if rows.ndim == 2 else rows[:, -len(self.writes) :]

    def offsets(self, device: torch.device) -> Mapping[str, Tensor]:
        return {name: tensor.to(device) for name, tensor in self.small.items() if name in ("b_dec", "W_skip")}

    def whole(self, card: Mapping[str, Any]) -> Dictionary:
        """A per-layer one, read into memory."""
        require_memory(8 * self.n_features * self.d_in, f"The transcoder at {self.site}", "Use a narrower one.")
        matrices = {
            "W_enc": self.encoder_matrix.rows(None).mul_(self.input_gain).T.contiguous(),
            "W_dec": self.decoder_matrix.rows(None),
        }
        return Dictionary(self.kind, self.site, {**self.small, **matrices}, self.k, self.writes[0], card=card)

    def __repr__(self) -> str:
        return f"<{self.kind} transcoder of {self.n_features:,} features, {self.site} to {', '.join(self.writes)}>"
