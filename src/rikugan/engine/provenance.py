"""The metadata that every result carries, so that a number can be traced to what made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rikugan.core.edit import Edit
from rikugan.core.version import __version__
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded


def provenance(binding: Binding, method: str, prompts: Sequence[Encoded], edits: Sequence[Edit] = ()) -> dict[str, Any]:
    shape = binding.shape
    return {
        "method": method,
        "model": shape.name,
        "revision": shape.revision,
        "fingerprint": shape.fingerprint,
        "precision": shape.dtype,
        "token_ids": [list(prompt.ids) for prompt in prompts],
        "bos": [prompt.bos for prompt in prompts],
        "edits": [repr(edit) for edit in edits],
        "rikugan": __version__,
        **({"layer_names": [shape.layer_name(n) for n in range(shape.n_layers)]} if shape.stacks else {}),
    }
