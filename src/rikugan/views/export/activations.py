"""Activations as a file for other tools: float32 tensors under their site names, with each one's module path beside."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.torch import save

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.files import replacing
from rikugan.core.memory import require_memory
from rikugan.model import sites
from rikugan.recording.recording import Recording

Format = Literal["safetensors", "npz"]
_ON_REQUEST = (sites.SCORES, sites.MLP_IN, sites.MLP_PRE)


def write_activations(rec: Recording, path: Path, first: int, last: int | None, file_format: Format) -> None:
    """Layers `first` to `last`, both included."""
    n_layers = rec.shape.n_layers
    layers = range(
        index_in(first, n_layers, "layer"), n_layers if last is None else index_in(last, n_layers, "layer") + 1
    )
    if not layers:
        raise ArgumentError(f"The layers {first} to {last} run backwards. Give the lower one first.")
    chosen = [
        site for site in rec.shape.sites if site.layer in layers and site.kind not in _ON_REQUEST and site.name in rec
    ]
    cells = sum(int(np.prod([n or rec.n_positions for n in rec.shape.dims(site)])) for site in chosen)
    require_memory(cells * 12, "This export", "Export fewer layers at a time.")
    tensors = {site.name: rec[site.name].float().contiguous() for site in chosen}
    described = {
        "model": rec.shape.name,
        "revision": rec.shape.revision,
        "computed_in": rec.shape.dtype,
        "token_ids": rec.token_ids[: rec.n_positions],
        "tokens": rec.tokens[: rec.n_positions],
        "edits": [repr(edit) for edit in rec.edits],
        "sites": {
            site.name: {"hook": site.name, "hook_hf": rec.shape.sites[site], "axes": site.axes} for site in chosen
        },
    }
    with replacing(path) as temporary, temporary.open("wb") as file:
        if file_format == "safetensors":
            file.write(save(tensors, metadata={name: json.dumps(value) for name, value in described.items()}))
        else:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            np.savez(file, allow_pickle=False, **arrays, metadata=np.array(json.dumps(described)))
