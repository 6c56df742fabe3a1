"""circuit-tracer: config.yaml, with a file for each layer of a set, or two for each of a cross-layer transcoder.

Its hooks are TransformerLens's with no weights folded or centred. There `ln2.hook_normalized` comes before the gain of
an RMSNorm but after the gain and bias of a LayerNorm, and `mlp.hook_out` comes before a norm that follows the MLP.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qs, urlsplit

import torch
import yaml
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from rikugan.core.errors import FileError, RikuganWarning
from rikugan.data import records
from rikugan.engine.capture import width_of
from rikugan.methods.sae.formats import places
from rikugan.methods.sae.formats.files import Folder
from rikugan.methods.sae.sets.stored import StoredLayer, StoredMatrix, WeightFile
from rikugan.model.binding.binding import Binding
from rikugan.model.loading import hub
from rikugan.model.norms import freeze
from rikugan.model.sites import Site

CONFIG = "config.yaml"
FIRST_FILES = ("layer_0.safetensors", "W_enc_0.safetensors")

# By our name: theirs, and its axes. i: the input's width, f: features, o: the output's width, l: layers written to.
_BIASES = {"b_enc": ("b_enc", "f"), "b_dec": ("b_dec", "o")}
_PER_LAYER = _BIASES | {
    "W_enc": ("W_enc", "fi"),
    "W_dec": ("W_dec", "fo"),
    "threshold": ("activation_function.threshold", "f"),
    "W_skip": ("W_skip", "oi"),
}
_GEMMA_SCOPE = _BIASES | {"W_enc": ("W_enc", "if"), "W_dec": ("W_dec", "fo"), "threshold": ("threshold", "f")}
_GEMMA_SCOPE_2 = _GEMMA_SCOPE | {
    "W_enc": ("w_enc", "if"),
    "W_dec": ("w_dec", "fo"),
    "W_skip": ("affine_skip_connection", "io"),
}
_GEMMA_SCOPE_2_CROSS_LAYER = _GEMMA_SCOPE_2 | {"W_dec": ("w_dec", "fLo")}  # L: all layers
_CROSS_LAYER = {"W_enc": "fi", "W_dec": "flo", "b_enc": "f", "b_dec": "o", "threshold": "f"}
_OPTIONAL = ("threshold", "W_skip")


class SetConfig(BaseModel):
    model_kind: Literal["transcoder_set", "cross_layer_transcoder"]
    feature_input_hook: str
    feature_output_hook: str
    model_name: str | None = None
    activation: Literal["relu", "topk", "jump_relu", "jumprelu"] | None = None
    k: int | None = Field(None, ge=1, strict=True)
    transcoders: list[str] | None = None
    scan: str | list[str] | None = None

    @property
    def cross_layer(self) -> bool:
        return self.model_kind == "cross_layer_transcoder"

    def origin(self, folder: Folder) -> str:
        made_for = f" It names the model {self.model_name}." if self.model_name else ""
        return f"Imported from circuit-tracer's {folder.title}.{made_for}"

    def scan_of(self, folder: Folder) -> str:
        """circuit-tracer's own name for a set: owner/repository//folder@revision."""
        if folder.repository is None:
            return self.scan if isinstance(self.scan, str) else folder.title
        inner = f"//{folder.path.as_posix()}" if folder.path.parts else ""
        return folder.repository + inner + ("" if folder.revision == "main" else f"@{folder.revision}")


def read_config(binding: Binding, folder: Folder) -> SetConfig:
    file = folder.find(CONFIG)
    assert file is not None
    text = "".join(records.pieces(file))
    try:
        found, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FileError(f"Its {CONFIG} is not valid YAML: {' '.join(str(error).split()):.300}") from error
    if not isinstance(found, dict):
        raise FileError(f"Its {CONFIG} holds no settings such as `model_kind: transcoder_set`.")
    names = [records.normal_name(key.value) for key, _ in tree.value]
    for name in (name for name in SetConfig.model_fields if names.count(name) > 1):
        raise FileError(f"Its {CONFIG} gives {name} twice.")
    try:
        config = SetConfig.model_validate({records.normal_name(name): value for name, value in found.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise FileError(
            f"In its {CONFIG}, {first['loc'][0]} is not as circuit-tracer has it: {first['msg']}."
        ) from None
    if (config.activation == "topk") != (config.k is not None):
        raise FileError(f"Its {CONFIG} must give both `activation: topk` and k, or neither. Mend a copy of it.")
    if config.activation == "topk" and config.cross_layer:
        raise FileError("It is a cross-layer TopK transcoder, which circuit-tracer doesn't define.")
    _require_layers(binding, folder, config)
    return config


def _require_layers(binding: Binding, folder: Folder, config: SetConfig) -> None:
    """A set that lacks layers is found out when their files are read."""
    n_layers, name = binding.shape.n_layers, binding.shape.name
    if config.transcoders is not None and len(config.transcoders) != n_layers:
        raise FileError(f"Its {CONFIG} lists {len(config.transcoders)} files, but {name} has {n_layers} layers.")
    if config.transcoders is None and folder.find(extra := _file_names(config, n_layers)[0]) is not None:
        raise FileError(f"It has {extra}, but {name} has only {n_layers} layers. It was made for another model.")


def read_layer(binding: Binding, folder: Folder, config: SetConfig, layer: int) -> StoredLayer:
    shape = binding.shape
    source = places.of_hook(binding, f"blocks.{layer}.{config.feature_input_hook.strip()}")
    later = range(layer, shape.n_layers) if config.cross_layer else [layer]
    writes = [_output_site(binding, number, config.feature_output_hook.strip()) for number in later]
    files = _files(folder, config, layer)
    layout = _layout(config, files[0], layer)
    sizes = {"i": width_of(shape, source), "o": width_of(shape, writes[0]), "l": len(writes), "L": shape.n_layers}
    homes = _checked(files, layout, sizes, shape.name)

    small = {name: file.read(layout[name][0]) for name, file in homes.items() if name not in ("W_enc", "W_dec")}
    if "W_skip" in small and layout["W_skip"][1] == "oi":
        small["W_skip"] = small["W_skip"].T.contiguous()
    kind = _kind(config, small, files[0].path.name)
    small["W_enc"] = torch.ones(sizes["i"], 1)  # which then shows what the real one must be multiplied by
    if config.feature_input_hook.strip() == places.BEFORE_GAIN and not _is_layer_norm(binding, layer):
        small = places.after_gain(binding, source, small)
    gain = small.pop("W_enc")[:, 0]
    encoder, decoder = (
        StoredMatrix(homes[name], layout[name][0], layout[name][1].index("f")) for name in ("W_enc", "W_dec")
    )
    names, scan = tuple(site.name for site in writes), config.scan_of(folder)
    return StoredLayer(kind, config.k, source.name, names, small, encoder, decoder, gain, shape.n_layers, scan)


def _is_layer_norm(binding: Binding, layer: int) -> bool:
    signs = 1.0 - 2 * (torch.arange(binding.shape.d_model) % 2)
    return freeze(binding, binding.parts.blocks[layer].mlp_norm, signs).centres


def _output_site(binding: Binding, layer: int, hook: str) -> Site:
    block = binding.parts.blocks[layer]
    if hook == "mlp.hook_out" and (block.mlp_post or block.multiplier != 1):
        raise FileError(
            f"It predicts mlp.hook_out, which {binding.shape.name} normalises or scales before adding it to the "
            "stream, and no site holds that. Use transcoders whose feature_output_hook is hook_mlp_out."
        )
    return places.of_hook(binding, f"blocks.{layer}.{hook}")


def _file_names(config: SetConfig, layer: int) -> list[str]:
    return [f"{stem}_{layer}.safetensors" for stem in (("W_enc", "W_dec") if config.cross_layer else ("layer",))]


def _files(folder: Folder, config: SetConfig, layer: int) -> list[WeightFile]:
    files = []
    for name in _file_names(config, layer) if config.transcoders is None else [config.transcoders[layer].strip()]:
        path = _listed(folder, name) if name.startswith("hf://") else folder.find(_relative(folder, name))
        if path is None:
            raise FileError(f"It has no {name}, and the model has a layer {layer}. Is it whole, and for this model?")
        files.append(WeightFile(path, name.partition("?")[0].endswith(".npz")))
    return files


def _relative(folder: Folder, name: str) -> str:
    if folder.repository is not None and (Path(name).is_absolute() or ".." in Path(name).parts):
        raise FileError(f"Its {CONFIG} is on the hub, but names {name:.200}, which is outside its folder.")
    return name


def _listed(folder: Folder, uri: str) -> Path:
    """hf://owner/repository/file?revision=…"""
    parts = urlsplit(uri)
    repository, _, file = parts.path.lstrip("/").partition("/")
    if not (parts.netloc and repository and file):
        raise FileError(f"Its {CONFIG} lists {uri:.200}, which is not of the form hf://owner/repository/file.")
    revision = parse_qs(parts.query).get("revision", ["main"])[0]
    return hub.fetch_file(f"{parts.netloc}/{repository}", file, revision, folder.progress)


def _layout(config: SetConfig, file: WeightFile, layer: int) -> Mapping[str, tuple[str, str]]:
    if "w_enc" in file.shapes:
        return _GEMMA_SCOPE_2_CROSS_LAYER if config.cross_layer else _GEMMA_SCOPE_2
    if config.cross_layer:
        return {name: (f"{name}_{layer}", axes) for name, axes in _CROSS_LAYER.items()}
    return _GEMMA_SCOPE if "threshold" in file.shapes else _PER_LAYER


def _checked(
    files: list[WeightFile], layout: Mapping[str, tuple[str, str]], sizes: dict[str, int], model: str
) -> dict[str, WeightFile]:
    """By our name, the file that holds each tensor. A tensor left over would have changed the result."""
    held = {name: file for file in files for name in file.shapes}
    title = " with ".join(file.path.name for file in files)
    for ours, (name, _) in layout.items():
        if name not in held and ours not in _OPTIONAL:
            raise FileError(f"Its {title} has no tensor {name}. It has {', '.join(held) or 'none'}.")
    for name in held.keys() - {name for name, _ in layout.values()}:
        raise FileError(f"Its {title} has the tensor {name}, which circuit-tracer's format doesn't account for.")
    homes = {ours: held[name] for ours, (name, _) in layout.items() if name in held}
    sizes = sizes | {"f": max(1, *homes["b_enc"].shapes[layout["b_enc"][0]], 1)}
    for ours, file in homes.items():
        name, axes = layout[ours]
        found, expected = list(file.shapes[name]), [sizes[axis] for axis in axes]
        if found != expected and not (ours == "threshold" and found in ([], [1])):
            raise FileError(
                f"{name} in its {file.path.name} has shape {found}, but {model} needs {expected}. "
                "It was made for another model or another hook."
            )
    return homes


def _kind(config: SetConfig, small: dict[str, Tensor], file: str) -> str:
    stated = config.activation and config.activation.replace("_", "")
    found = "jumprelu" if "threshold" in small else "topk" if config.k else "relu"
    if stated not in (None, found):
        having = "thresholds" if "threshold" in small else "no thresholds"
        raise FileError(f"Its {CONFIG} says activation: {config.activation}, but {file} has {having}.")
    if (config.k or 0) > len(small["b_enc"]):
        raise FileError(f"Its {CONFIG} says k: {config.k}, but {file} has {len(small['b_enc'])} features.")
    if found == "jumprelu":
        small["threshold"] = small["threshold"].expand_as(small["b_enc"]).clone()
        if (small["threshold"] < 0).any():
            text = "Some of these transcoders' thresholds are negative. They count as 0, so no feature is negative here"
            warnings.warn(f"{text}, as it can be in circuit-tracer.", RikuganWarning, stacklevel=2)
    return "rawtopk" if found == "topk" else found
