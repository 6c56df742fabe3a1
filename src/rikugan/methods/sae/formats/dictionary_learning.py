"""Marks and Karvonen's dictionary_learning: ae.pt, a state dict, with config.json beside it.

Its classes name their tensors differently, so the names tell the kind. Only BatchTopK and TopK share theirs.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from rikugan.core.errors import Advice, FileError
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.methods.sae.formats import places
from rikugan.methods.sae.formats.files import STATE_DICT, Folder, require_sizes, setting, take
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site

CONFIG, WEIGHTS = "config.json", STATE_DICT


class _Class(NamedTuple):
    kind: str
    names: dict[str, str]
    """Theirs to ours."""
    subtracts_bias: bool = True


_LINEAR = {"encoder.weight": "W_enc", "decoder.weight": "W_dec"}
_BIASED = _LINEAR | {"encoder.bias": "b_enc"}
_PLAIN = {name: name for name in ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")}
_GATES = {"decoder_bias": "b_dec", "r_mag": "r_mag", "gate_bias": "b_gate", "mag_bias": "b_enc"}
_CLASSES = {
    "AutoEncoder": _Class("relu", _BIASED | {"bias": "b_dec"}),
    "AutoEncoderNew": _Class("relu", _BIASED | {"decoder.bias": "b_dec"}, subtracts_bias=False),
    "GatedAutoEncoder": _Class("gated", _LINEAR | _GATES),
    "AutoEncoderTopK": _Class("topk", _BIASED | {"b_dec": "b_dec"}),
    "BatchTopKSAE": _Class("batchtopk", _BIASED | {"b_dec": "b_dec", "threshold": "threshold"}),
    "MatryoshkaBatchTopKSAE": _Class("matryoshka", _PLAIN),
    "JumpReluAutoEncoder": _Class("jumprelu", _PLAIN, subtracts_bias=False),
}
_TELLING = {"bias": "AutoEncoder", "decoder.bias": "AutoEncoderNew", "r_mag": "GatedAutoEncoder"}
_TELLING |= {"group_sizes": "MatryoshkaBatchTopKSAE", "W_enc": "JumpReluAutoEncoder"}
_PLACES = {"resid_post": sites.RESID_POST, "resid_out": sites.RESID_POST, "resid_pre": sites.RESID_PRE}
_MODULES = {"mlp_out": "mlp", "attn_out": "attn"}


def read(binding: Binding, folder: Folder, site: Site | None) -> Dictionary:
    config = folder.config(CONFIG) if folder.find(CONFIG) else {}
    trainer, found = setting(config, "trainer", dict, config), folder.tensors(WEIGHTS)
    name = setting(trainer, "dict_class", str) or next((x for tensor, x in _TELLING.items() if tensor in found), None)
    if name not in _CLASSES:
        raise FileError(f"Its {CONFIG} gives the dict_class {name!r}. Known: {', '.join(_CLASSES)}.")
    kind, names, subtracts_bias = _CLASSES[name]
    k = int(found["k"]) if "k" in found else setting(trainer, "k", int)
    counts = ("k", "group_sizes", *(["threshold"] if kind == "topk" else []))
    tensors = take({key: value for key, value in found.items() if key not in counts}, names, WEIGHTS)
    if "encoder.weight" in names:
        tensors |= {key: tensors[key].t().contiguous() for key in ("W_enc", "W_dec")}
    if kind in ("batchtopk", "matryoshka"):
        tensors["threshold"] = _for_each_feature(tensors["threshold"], len(tensors["b_enc"]))
    if subtracts_bias:
        tensors["b_in"] = tensors["b_dec"]

    made_for = f" It names the model {model}." if (model := setting(trainer, "lm_name", str)) else ""
    card = {"origin": f"Imported from dictionary_learning's {folder.title}.{made_for}"}
    source = site or _site(binding, folder, trainer, setting(setting(config, "buffer", dict, config), "io", str, "out"))
    dictionary = Dictionary(kind, source.name, tensors, k if kind == "topk" else None, card=card)
    require_sizes(trainer, {"activation_dim": dictionary.d_in, "dict_size": dictionary.n_features})
    return replace(dictionary, tensors=_with_unit_decoder(tensors)) if name == "AutoEncoder" else dictionary


def _for_each_feature(threshold: Tensor, n_features: int) -> Tensor:
    if threshold.numel() != 1 or threshold < 0:
        raise FileError("It has no threshold: training ended before one was estimated, so every feature would fire.")
    return threshold.reshape(1).repeat(n_features)


def _with_unit_decoder(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As that class's own loader leaves it, so that activations have the sizes that its users know."""
    norms = tensors["W_dec"].norm(dim=1)
    norms = norms.masked_fill(norms == 0, 1)
    scaled = {name: tensors[name] * norms for name in ("W_enc", "b_enc")}
    return tensors | scaled | {"W_dec": tensors["W_dec"] / norms[:, None]}


def _site(binding: Binding, folder: Folder, trainer: dict[str, Any], side: str) -> Site:
    """`submodule_name` is free text. By custom it, or a folder, is named like resid_post_layer_12."""
    if side not in ("in", "out"):
        raise FileError(f"Its {CONFIG} has io = {side!r}. Only dictionaries that rebuild their own input are read.")
    stated = setting(trainer, "submodule_name", str, "")
    if "." in stated and ".hook_" in stated:
        return places.of_hook(binding, stated)
    if "." in stated:
        return places.of_module(binding, stated, f"{side}put")
    for name in (stated, *reversed(folder.names[-3:])) if side == "out" else ():
        if name == "embed":
            return Site(None, sites.EMBED)
        if named := re.search(rf"({'|'.join(_PLACES | _MODULES)})_layer_?([0-9]{{1,6}})", name):
            place, layer = named[1], int(named[2])
            if place in _PLACES:
                return Site(layer, _PLACES[place])
            binding.shape.site(Site(layer, sites.RESID_PRE).name)
            block = binding.parts.blocks[layer]
            if (module := block.mlp if place == "mlp_out" else block.o_proj) is not None:
                return places.of_module(binding, module.path)
    such_as = f"blocks.{setting(trainer, 'layer', int, 6)}.{sites.RESID_POST}"
    raise FileError(
        f"Its {CONFIG} doesn't say which module it reads. "
        + Advice(f"Say so with site=, such as site={such_as!r}.", page="Choose a dictionary whose files name its site.")
    )
