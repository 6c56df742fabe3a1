"""Gemma Scope: JumpReLU dictionaries that never subtract b_dec.

The first release is params.npz alone, with its site in the names of its folders. The second is params.safetensors
with config.json. Attention is read where the output projection receives it, and the MLP after the norm that follows.
"""

from __future__ import annotations

import re
from dataclasses import replace

from rikugan.core.errors import FileError
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.methods.sae.formats import places
from rikugan.methods.sae.formats.files import Folder, setting, take
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site

WEIGHTS_1, WEIGHTS_2, CONFIG = "params.npz", "params.safetensors", "config.json"
_NAMES = {name: name for name in ("W_enc", "W_dec", "b_enc", "b_dec", "threshold")}
_RELEASES = {"res": sites.RESID_POST, "mlp": sites.MLP_OUT, "att": sites.Z, "transcoders": sites.MLP_IN}
_FOLDERS = {"resid_post": sites.RESID_POST, "mlp_out": sites.MLP_OUT, "attn_out": sites.Z, "transcoder": sites.MLP_IN}


def read_1(binding: Binding, folder: Folder, site: Site | None) -> Dictionary:
    found = {re.sub("^w_", "W_", name): tensor for name, tensor in folder.tensors(WEIGHTS_1).items()}
    release = _last(folder, rf"gemma-scope-.*-({'|'.join(_RELEASES)})(?:-.*)?")
    embedding = "embedding" in folder.names[-3:]
    source = site or (Site(None, sites.EMBED) if embedding else _named_site(folder, _RELEASES.get(release or "")))
    transcodes = release == "transcoders" or (release is None and source.kind == sites.MLP_IN)
    card = {"origin": f"Imported from Gemma Scope's {folder.title}."}
    target = source.sibling(sites.MLP_OUT).name if transcodes else None
    made = Dictionary("jumprelu", source.name, take(found, _NAMES, WEIGHTS_1), target=target, card=card)
    made.require_widths(binding.shape)
    own = dict(made.tensors)
    if embedding:  # trained on the rows of the embedding, before Gemma multiplies them by √width
        root = made.d_in**0.5
        own |= {"W_enc": own["W_enc"] / root, "W_dec": own["W_dec"] * root, "b_dec": own["b_dec"] * root}
    return replace(made, tensors=places.after_gain(binding, source, own) if transcodes else own)


def read_2(binding: Binding, folder: Folder, site: Site | None) -> Dictionary:
    config = folder.config(CONFIG) if folder.find(CONFIG) else {}
    if (kind := setting(config, "architecture", str, "jump_relu")) != "jump_relu":
        raise FileError(f"It has the unknown kind {kind!r}. Gemma Scope's is jump_relu.")
    found = folder.tensors(WEIGHTS_2)
    if "w_dec" in found and found["w_dec"].ndim > 2:
        raise FileError("It writes to several layers, as crosscoders do. That is not supported.")
    skips = setting(config, "affine_connection", bool, "affine_skip_connection" in found)
    names = {name.lower(): name for name in _NAMES} | ({"affine_skip_connection": "W_skip"} if skips else {})
    tensors = take(found, names, WEIGHTS_2)

    reads, writes = (setting(config, f"hf_hook_point_{end}", str) for end in ("in", "out"))
    named = _FOLDERS.get(_last(folder, rf"({'|'.join(_FOLDERS)})(?:_all)?") or "")
    source = site or (places.of_module(binding, reads) if reads else _named_site(folder, named))
    target = None
    if writes and writes != reads:
        target = source.sibling(places.of_module(binding, writes).kind).name
    elif not writes and source.kind == sites.MLP_IN:
        target = source.sibling(sites.MLP_OUT).name
    made_for = f" It names the model {name}." if (name := setting(config, "model_name", str)) else ""
    card = {"origin": f"Imported from Gemma Scope 2's {folder.title}.{made_for}"}
    return Dictionary("jumprelu", source.name, tensors, target=target, card=card)


def _last(folder: Folder, pattern: str) -> str | None:
    """What the innermost folder whose name fits has in the pattern's group."""
    fitting = (re.fullmatch(f"(?:.*--)?{pattern}", name) for name in reversed(folder.names))
    return next((found[1] for found in fitting if found), None)


def _named_site(folder: Folder, kind: str | None) -> Site:
    layer = _last(folder, r"layer_([0-9]{1,6})(?:_.*)?")
    if kind is None or layer is None:
        raise FileError("Only its folders' names could tell its site, and they don't. " + places.SAY_WHERE)
    return Site(int(layer), kind)
