"""Whether a tuned-lens folder was made for the model at hand. Its config gives a name, a revision and a hash."""

from __future__ import annotations

import hashlib
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rikugan.core.errors import FileError, RikuganWarning
from rikugan.model.binding.binding import Binding
from rikugan.model.loading import hub
from rikugan.model.loading.catalog import full_id
from rikugan.model.weights import is_plain, parameter

_CORNERS = [0, 1, 2, 3, -3, -2, -1]
"""NumPy prints three entries from each end of an axis. One more makes it leave out the middle."""


def require_base(folder: Path, config: dict[str, Any], binding: Binding) -> None:
    shape, theirs = binding.shape, full_id(str(config.get("base_model_name_or_path")))
    if config.get("num_hidden_layers") != shape.n_layers:
        raise FileError(f"{folder} is for {config.get('num_hidden_layers')} layers; {shape.name} has {shape.n_layers}.")
    named_alike = Path(theirs).name.lower() == Path(shape.name).name.lower()
    if not named_alike and shape.revision is not None and theirs.count("/") <= 1:
        raise FileError(f"{folder} holds a lens for {theirs}, not for {shape.name}. Load that model.")
    same_weights = _has_unembedding(binding, config.get("unembed_hash"))
    if same_weights is False:
        raise FileError(
            f"{folder} holds a lens for other weights than those of {shape.name}: the hash of the unembedding differs. "
            f"Load the revision of {theirs} that it was trained on."
        )
    # Its own training command records no revision, whichever it was given.
    stated = config.get("base_model_revision") or (None if same_weights else "main")
    if stated and shape.revision is not None and not stands_for(shape.name, str(stated), shape.revision):
        raise FileError(
            f"{folder} holds a lens for revision {stated} of {theirs}, and the model is at {shape.revision:.12}. "
            f"Load the model with revision={stated!r}."
        )
    unverified = not named_alike or (shape.revision is None and stated != "main")
    if unverified and not same_weights:
        at = "" if stated == "main" else f" at revision {stated}"
        message = f"{folder} holds a lens for {theirs}{at}. It is right only if {shape.name} is a copy of that model."
        warnings.warn(message, RikuganWarning, stacklevel=5)


def stands_for(model: str, revision: str, commit: str) -> bool:
    """Loading a model by a branch or a tag leaves that name in the hub's cache, so the hub needn't be asked."""
    cached = hub.cached_file(full_id(model), "config.json", revision)
    return commit.startswith(revision) or (cached is not None and cached.parent.name == commit)


def _has_unembedding(binding: Binding, stated: Any) -> bool | None:
    """Their hash is of the matrix as NumPy prints it. None if there is none, or if our own rounding may explain it."""
    if not isinstance(stated, str) or not re.fullmatch("[0-9a-f]{64}", stated) or not is_plain(binding.parts.unembed):
        return None
    corners = parameter(binding.parts.unembed.module, "weight")[_CORNERS][:, _CORNERS].detach().cpu()
    printed = (
        np.array2string(corners.to(dtype).float().numpy(), 75, 1, False, threshold=0, edgeitems=3)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
    if any(hashlib.sha256(text.encode()).hexdigest() == stated for text in printed):
        return True
    return False if corners.dtype == torch.float32 else None
