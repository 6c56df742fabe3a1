"""The files of the methods' authors: jacobian-lens's pickle, and tuned-lens's folder. No code in them is run."""

from __future__ import annotations

import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import FileError
from rikugan.core.files import FileKind, PathLike, replacing
from rikugan.core.limits import parse_json
from rikugan.methods.lenses.files.lensfile import LensData, halved
from rikugan.methods.lenses.files.tuned_base import require_base
from rikugan.model.binding.binding import Binding
from rikugan.model.shape import ModelShape
from rikugan.model.stamp import ModelStamp

_OUR_KEY = "rikugan_model"
_STAMP_NEEDS = {"name", "revision", "fingerprint", "dtype"}


def read_jacobian(file: Path, shape: ModelShape) -> LensData:
    """The format names no model, so only its sizes can be checked, unless we wrote the file."""
    content = _unpickled(file)
    if "J" not in content and isinstance(content.get("jacobian_sum"), dict):
        content = _averaged(file, content)
    if not isinstance(content.get("J"), dict) or not content["J"]:
        raise FileError(f"{file} is not a jacobian-lens file: it has {list(content)[:8]}, and no matrices under 'J'.")
    if outside := [layer for layer in content["J"] if layer not in range(shape.n_layers)]:
        raise FileError(f"{file} has a layer {outside[0]!r}, but {shape.name} has {shape.n_layers}. Is it another's?")
    matrices = {layer: _tensor(file, f"J[{layer}]", value, shape, 2) for layer, value in content["J"].items()}
    stamp = content.get(_OUR_KEY)
    named = isinstance(stamp, dict) and _STAMP_NEEDS <= stamp.keys() <= ModelStamp.__dataclass_fields__.keys()
    model = ModelStamp(**content[_OUR_KEY]) if named else ModelStamp.of(shape)
    origin = f"Imported from {file.name}{'' if named else ', which names no model'}."
    count = content.get("n_prompts")
    return LensData("jacobian", model, matrices, count if isinstance(count, int) and count > 0 else None, origin)


def _averaged(file: Path, checkpoint: dict[Any, Any]) -> dict[Any, Any]:
    """A fit's checkpoint holds the sum over its prompts so far."""
    count = checkpoint.get("n_done")
    if not isinstance(count, int) or count < 1:
        raise FileError(f"{file} is the checkpoint of a fit that has finished no prompt: its n_done is {count!r:.40}.")
    sums = checkpoint["jacobian_sum"].items()
    return {"J": {layer: x.float() / count if isinstance(x, Tensor) else x for layer, x in sums}, "n_prompts": count}


def _is_reference_lens(file: Path) -> bool:
    """torch.save writes a zip file, whose pickle has the keys as plain text."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(b"source_layers" in archive.read(name) for name in names)
    except zipfile.BadZipFile:
        return False


def write_jacobian(data: LensData, path: PathLike) -> None:
    layers = sorted(data.matrices)
    content = {
        "J": {layer: halved(data.matrices[layer]) for layer in layers},
        "n_prompts": data.n_prompts,
        "source_layers": layers,
        "d_model": len(data.matrices[layers[0]]),
        _OUR_KEY: asdict(data.model),
    }
    with (
        replacing(path, FileKind("export of a lens", _is_reference_lens)) as temporary,
        temporary.open("wb") as file,
    ):
        torch.save(content, file)


def read_tuned(folder: Path, binding: Binding) -> LensData:
    """Translator i reads block i's input, so it is our layer i − 1. The last layer needs none."""
    try:
        config = dict(parse_json((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FileError(f"{folder} is not a tuned-lens folder: its config.json is missing or not JSON.") from error
    require_base(folder, config, binding)
    shape, content, file = binding.shape, _unpickled(folder / "params.pt"), folder / "params.pt"
    matrices, biases = {}, {}
    for layer in range(shape.n_layers - 1):
        weight, bias = (f"{layer + 1}.{name}" for name in ("weight", "bias"))
        matrices[layer] = _tensor(file, weight, content.get(weight), shape, 2)
        unbiased = None if config.get("bias", True) else torch.zeros(shape.d_stream)
        biases[layer] = _tensor(file, bias, content.get(bias, unbiased), shape, 1)
    origin = f"Imported from the tuned-lens folder {folder.resolve().name}."
    return LensData("tuned", ModelStamp.of(shape), matrices, None, origin, biases)


def _unpickled(file: Path) -> dict[Any, Any]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise FileError(f"Can't read {file}: {error.strerror or error}. Is it a whole copy?") from error
    except Exception as error:  # unpickling can raise anything
        raise FileError(f"{file} is damaged, not a lens, or holds code, which is never run. Copy it again.") from error
    if not isinstance(content, dict):
        raise FileError(f"{file} holds a {type(content).__name__}, not a lens.")
    return content


def _tensor(file: Path, name: str, value: Any, shape: ModelShape, ndim: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise FileError(f"{file} lacks the tensor {name}.")
    if value.shape != (shape.d_stream,) * ndim:
        raise FileError(
            f"{name} in {file} has shape {list(value.shape)}, but {shape.name} is {shape.d_stream} wide. "
            "It is another model's lens."
        )
    if not value.isfinite().all():
        raise FileError(f"{name} in {file} holds infinity or NaN, as float16 does on overflow. Fit the lens again.")
    return value.detach().float()
