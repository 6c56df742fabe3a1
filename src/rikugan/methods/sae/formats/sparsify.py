"""EleutherAI's sparsify: cfg.json and sae.safetensors, in a folder that is named after the module."""

from __future__ import annotations

from rikugan.core.errors import FileError
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.methods.sae.formats import places
from rikugan.methods.sae.formats.files import Folder, require_sizes, setting, take
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site

CONFIG, WEIGHTS = "cfg.json", "sae.safetensors"


def read(binding: Binding, folder: Folder, site: Site | None) -> Dictionary:
    config = folder.config(CONFIG)
    kind, k = setting(config, "activation", str, "topk"), setting(config, "k", int)
    if kind not in ("topk", "groupmax") or setting(config, "signed", bool, False):
        raise FileError(
            f"It has the unknown kind {'signed ' * bool(config.get('signed'))}{kind!r}. Known: topk, groupmax."
        )
    if k is None:
        raise FileError(f"Its {CONFIG} gives no k.")
    found, skips = folder.tensors(WEIGHTS), setting(config, "skip_connection", bool, False)
    names = {"encoder.weight": "W_enc", "encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}
    tensors = take(found, names | ({"W_skip": "W_skip"} if skips else {}), WEIGHTS)
    tensors |= {name: tensors[name].t().contiguous() for name in ("W_enc", "W_skip") if name in tensors}

    module = folder.names[-1]
    if not setting(config, "transcode", bool, False):
        tensors["b_in"] = tensors["b_dec"]
        source, target = site or places.of_module(binding, module), None
    elif site is None:
        source, target = places.of_module(binding, module, "input"), places.of_module(binding, module).name
    else:
        source, target = site, site.sibling(sites.RESID_POST if site.kind == sites.RESID_PRE else sites.MLP_OUT).name
    card = {"origin": f"Imported from sparsify's {folder.title}."}
    dictionary = Dictionary(kind, source.name, tensors, k, target, card=card)
    require_sizes(config, {"d_in": dictionary.d_in, "num_latents": dictionary.n_features})
    return dictionary
