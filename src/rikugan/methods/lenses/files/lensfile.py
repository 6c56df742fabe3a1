"""A fitted lens as data, and its file, described in docs/formats.md."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.errors import FileError
from rikugan.core.files import PathLike
from rikugan.model.stamp import ModelStamp

FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class LensData:
    kind: str
    model: ModelStamp
    matrices: dict[int, Tensor]
    n_prompts: int | None
    origin: str
    biases: dict[int, Tensor] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    """Settings, convergence, and under "ledger", the `CorpusCursor` to resume from."""
    carried: dict[str, Tensor] = field(default_factory=dict)
    """What only a resumed fit needs."""

    def on_the_host(self) -> LensData:
        """While it is fitted, its tensors may be on the model's devices."""
        return replace(self, matrices=_cpu(self.matrices), biases=_cpu(self.biases), carried=_cpu(self.carried))

    def write(self, path: PathLike, *, half: bool = False) -> None:
        tensors = {f"matrix/{layer}": halved(matrix) if half else matrix for layer, matrix in self.matrices.items()}
        tensors |= {f"bias/{layer}": bias for layer, bias in self.biases.items()}
        tensors |= {} if half else {f"carried/{name}": value for name, value in self.carried.items()}
        document = {
            "lens": self.kind,
            "model": asdict(self.model),
            "n_prompts": self.n_prompts,
            "origin": self.origin,
            "fit": {name: value for name, value in self.fit.items() if not (half and name == "ledger")},
        }
        tensorfile.write(path, "lens", FORMAT_VERSION, document, tensors)

    @staticmethod
    def stamp_in(path: PathLike) -> ModelStamp | None:
        """Which model a file is for, from its header alone. None if that can't be read."""
        with suppress(OSError, SafetensorError, LookupError, TypeError, ValueError), safe_open(path, "pt") as opened:
            return ModelStamp(**json.loads(opened.metadata()["rikugan"])["model"])
        return None

    @classmethod
    def read(cls, path: PathLike) -> LensData:
        def group(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): t.float() for name, t in tensors.items() if name.startswith(prefix)}

        with tensorfile.reading(path, "lens", FORMAT_VERSION) as (document, tensors):
            matrices, biases = ({int(layer): t for layer, t in group(part).items()} for part in ("matrix/", "bias/"))
            kind, model, fit = document["lens"], ModelStamp(**document["model"]), dict(document["fit"])
            return cls(kind, model, matrices, document["n_prompts"], document["origin"], biases, fit, group("carried/"))


def _cpu(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    return {key: tensor.cpu() for key, tensor in tensors.items()}


def halved(matrix: Tensor) -> Tensor:
    if not (rounded := matrix.to(torch.float16)).isfinite().all():
        raise FileError(f"This lens has the entry {matrix.abs().max():g}, too large for float16. Save it in float32.")
    return rounded
