"""What a sentence-transformers checkpoint puts after its encoder: a pooling, and perhaps dense layers and a norm.

They are noted in the model's config and added to its modules, so that they are part of its identity.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from rikugan.core.errors import ModelLoadError, UnsupportedModelError
from rikugan.core.limits import parse_json
from rikugan.model.specs.encoders import EMBEDDING_HEAD

MODULES = "modules.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
"""Such as the longest input and the prompts. Only an export needs them."""
_DENSE = "embedding_dense_"
_KEPT: WeakKeyDictionary[nn.Module, dict[str, bytes]] = WeakKeyDictionary()
"""The JSON files that a model was loaded with, by their paths in its folder."""
_POOLINGS = {
    **dict.fromkeys(("cls", "cls_token")),
    **dict.fromkeys(("mean", "mean_tokens"), "mean"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    "lasttoken": "last",
}
_ACTIVATIONS = {"Identity": (), "Tanh": ("tanh",), "ReLU": ("relu",), "GELU": ("gelu",)}


def _json(file: Path) -> Any:
    try:
        return parse_json(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelLoadError(f"{file} is missing or not valid JSON, so the embedding can't be made.") from error


def _stages(folder: Path) -> Iterator[tuple[str, str]]:
    """The kind and the folder of each module after the encoder."""
    for module in _json(folder / MODULES) if (folder / MODULES).is_file() else ():
        kind, path = str(module.get("type")).rpartition(".")[2], str(module.get("path", ""))
        if path in (".", "..") or any(mark in path for mark in "/\\:"):
            raise ModelLoadError(f"{folder / MODULES} names {path!r:.80}, which is no folder beside it.")
        if kind != "Transformer":
            yield kind, path


def pools(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _stages(folder))


def files_of(folder: Path) -> list[str]:
    """Those that `attach` may read, besides the list of modules."""
    own = {"Pooling": ("config.json",), "Dense": ("config.json", *_WEIGHTS)}
    found = [f"{path}/{file}" for kind, path in _stages(folder) for file in own.get(kind, ())]
    return [*found, *_SETTINGS] if found else []


def attach(model: Any, folder: Path) -> None:
    """Make a bare encoder the embedding model that its folder describes. Its pooler goes, since nothing reads that."""
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    if not pools(folder):
        return
    pooling, steps = None, list[str]()
    for number, (kind, path) in enumerate(_stages(folder)):
        if kind == "Pooling" and number == 0:
            pooling = _pooling(_json(folder / path / "config.json"))
        elif kind == "Normalize":
            steps.append("normalize")
        elif kind == "Dense":
            settings = _json(folder / path / "config.json")
            activation = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
            if activation not in _ACTIVATIONS:
                raise UnsupportedModelError(f"Its dense layer ends in {activation}, which Rikugan can't repeat.")
            model.add_module(name := f"{_DENSE}{number}", _dense(folder / path).to(model.device, model.dtype))
            steps += [name, *_ACTIVATIONS[activation]]
        else:
            raise UnsupportedModelError(f"Its embedding goes through a {kind} module, which Rikugan can't repeat.")
    setattr(model.config, EMBEDDING_HEAD, {"pooling": pooling, "steps": steps})
    files = (file for file in (MODULES, *files_of(folder)) if file.endswith(".json") and (folder / file).is_file())
    _KEPT[model] = {file: (folder / file).read_bytes() for file in files}


def attach_like(model: Any, source: Any) -> None:
    """Give a newly built encoder the modules that `attach` left `source` with. They have no weights yet."""
    if getattr(source, "pooler", False) is None:
        model.pooler = None
    for name, old in source.named_children():
        if name.startswith(_DENSE):
            model.add_module(name, nn.Linear(old.in_features, old.out_features, old.bias is not None, device="meta"))
    if source in _KEPT:
        _KEPT[model] = _KEPT[source]


@contextmanager
def saved_apart(model: Any, folder: Path) -> Iterator[None]:
    """Write the files from which `attach` makes this model again. Inside the block, it is the bare encoder."""
    if (head := getattr(model.config, EMBEDDING_HEAD, None)) is None:
        yield
        return
    if model not in _KEPT:
        raise UnsupportedModelError(
            f"This model pools as a sentence-transformers checkpoint says, but it isn't the one that rk.load gave, so "
            f"its {MODULES} and its pooling files can't be written. Load it from its folder with rk.load."
        )
    (folder / MODULES).write_bytes(_KEPT[model][MODULES])
    dense = {name: module for name, module in model.named_children() if name.startswith(_DENSE)}
    for number, (_, path) in enumerate(_stages(folder)):
        (folder / path).mkdir(exist_ok=True)
        if (layer := dense.get(f"{_DENSE}{number}")) is not None:
            weights = {f"linear.{name}": x.cpu().contiguous() for name, x in layer.state_dict().items()}
            save_file(weights, folder / path / _WEIGHTS[0], {"format": "pt"})
    for file, content in _KEPT[model].items():
        (folder / file).write_bytes(content)
    delattr(model.config, EMBEDDING_HEAD)
    for name in dense:
        delattr(model, name)
    try:
        yield
    finally:
        setattr(model.config, EMBEDDING_HEAD, head)
        for name, layer in dense.items():
            model.add_module(name, layer)


def _pooling(settings: dict[str, Any]) -> str | None:
    prefix, named = "pooling_mode_", settings.get("pooling_mode")
    modes = [name.removeprefix(prefix) for name, on in settings.items() if name.startswith(prefix) and on]
    modes = [named] if isinstance(named, str) else named or modes
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise UnsupportedModelError(
            f"It pools by {' and '.join(modes) or 'nothing'}. Rikugan repeats one of: the first token, the last, the "
            "mean and the maximum."
        )
    return _POOLINGS[modes[0]]


def _dense(folder: Path) -> nn.Linear:
    safe, pickled = (folder / file for file in _WEIGHTS)
    stored = load_file(safe) if safe.is_file() else torch.load(pickled, "cpu", weights_only=True)
    n_out, n_in = stored["linear.weight"].shape
    layer = nn.Linear(n_in, n_out, bias="linear.bias" in stored, device="meta")
    layer.load_state_dict({name.removeprefix("linear."): value for name, value in stored.items()}, assign=True)
    return layer.eval()
