"""The tokens that a feature promotes: its direction straight through the final norm and the unembedding.

Later layers are left out, so for an early feature this is only a hint.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.memory import rows_at_once
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.norms import freeze
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part


class Promoted(NamedTuple):
    """Each is [feature, k], strongest first.

    Logits are for one unit of the feature, less their mean over the vocabulary, where each norm's input has RMS 1.
    """

    ids: Tensor
    logits: Tensor
    suppressed_ids: Tensor
    suppressed_logits: Tensor


def why_no_promotion(site: Site) -> str | None:
    direct = site.kind in (sites.Z, sites.MLP_POST) or (site.axes[-1] == "d_model" and site.kind != sites.MLP_IN)
    return None if direct else f"{site.name} has no linear path to the output, so its features promote no tokens."


def promoted(binding: Binding, dictionary: Dictionary, features: Sequence[int], top_k: int = 10) -> Promoted:
    site, shape = binding.shape.site(dictionary.output_site), binding.shape
    if reason := why_no_promotion(site):
        raise ArgumentError(reason)
    chosen = torch.tensor([index_in(feature, dictionary.n_features, "feature") for feature in features])
    k, pieces, device = min(top_k, shape.vocab_size), [], binding.layer_device(shape.n_layers - 1)
    for some in chosen.split(rows_at_once(shape.vocab_size, device)):
        directions = in_stream(binding, site, dictionary.tensors["W_dec"][some].to(device))
        if site.kind != sites.FINAL_NORM:
            directions = through_norm(binding, binding.parts.final_norm, directions)
        logits = logit_effects(binding, directions)
        logits -= logits.mean(-1, keepdim=True)
        high, low = logits.topk(k), logits.topk(k, largest=False)
        pieces.append((high.indices, high.values, low.indices, low.values))
    return Promoted(*(torch.cat(found).cpu() for found in zip(*pieces, strict=True)))


def logit_effects(binding: Binding, directions: Tensor) -> Tensor:
    """What directions [n, d_model] after the final norm add to the logits, before any soft cap."""
    return binding.readout.uncapped(_linear_part(binding, binding.parts.unembed, directions))


def in_stream(binding: Binding, site: Site, directions: Tensor) -> Tensor:
    """What directions [n, width] at a site add to the stream, where any post-norm's input has RMS 1."""
    if site.layer is None or site.kind not in (sites.Z, sites.MLP_POST):
        return directions
    block = binding.parts.blocks[site.layer]
    projection, norm = (block.o_proj, block.attn_post) if site.kind == sites.Z else (block.mlp_down, block.mlp_post)
    assert projection is not None
    return through_norm(binding, norm, _linear_part(binding, projection, directions)) * block.multiplier


def through_norm(binding: Binding, norm: Part | None, directions: Tensor) -> Tensor:
    signs = 1 - 2 * (torch.arange(directions.shape[1], device=directions.device) % 2)
    return freeze(binding, norm, signs.float())(directions)


def _linear_part(binding: Binding, part: Part, rows: Tensor) -> Tensor:
    """By calling the module, which is right for offloaded and quantised weights too. Its bias is taken off."""
    scale = rows.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-20)  # lest half precision lose it beside the bias
    found = binding.call(part, torch.cat([rows / scale, torch.zeros_like(rows[:1])]).to(binding.dtype)).float()
    return (found[:-1] - found[-1]) * scale
