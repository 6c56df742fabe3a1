"""Other projects' names for a place in a model, as our sites."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from rikugan.core.errors import Advice, FileError
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.norms import freeze
from rikugan.model.sites import Site

BEFORE_GAIN = "ln2.hook_normalized"
_HOOKS = {BEFORE_GAIN: sites.MLP_IN, "ln2.hook_out": sites.MLP_IN, "mlp.hook_out": sites.MLP_OUT}
_HOOKS |= {"hook_in": sites.RESID_PRE, "hook_out": sites.RESID_POST}
SAY_WHERE = Advice(
    "Say where it belongs with site=, such as site='blocks.6.hook_resid_post'.",
    page="Choose a dictionary whose files name its site.",
)


def of_hook(binding: Binding, name: str) -> Site:
    """A TransformerLens name. Its hook_mlp_in is the stream before the MLP's norm."""
    found = sites.split(name)
    if found.layer is None:
        return binding.shape.site(name) if name in sites.OUTSIDE_BLOCKS else of_module(binding, name)
    if found.kind == "hook_mlp_in" and found.layer < binding.shape.n_layers:
        return found.sibling(binding.shape.layers[found.layer].mlp_source)
    return binding.shape.site(found.sibling(_HOOKS.get(found.kind, found.kind)).name)


def of_module(binding: Binding, path: str, side: str = "output") -> Site:
    """What a module gives or receives. Its path may lack the outer parts, and may end in .input or .output."""
    if path.endswith((".input", ".output")):
        path, _, side = path.rpartition(".")
    embed = binding.parts.embed
    if embed and side == "output" and f".{embed.path}".endswith(f".{path}"):
        return Site(None, sites.EMBED)
    named = re.fullmatch(r"(?:\w+\.)*?(?:layers?|h|blocks)\.([0-9]{1,6})((?:\.\w+)*)", path)
    if named is None:
        raise FileError(f"{path!r} names no module of {binding.shape.name}. " + SAY_WHERE)
    layer = int(named[1])
    if binding.spec.skipped:  # layers are numbered without the blocks that don't run
        numbers = [block.whole.path.rpartition(".")[2] for block in binding.parts.blocks]
        if named[1] not in numbers:
            raise FileError(f"It belongs at {path}, in a block that {binding.shape.name} doesn't run on text.")
        layer = numbers.index(named[1])
    binding.shape.site(f"blocks.{layer}.{sites.RESID_PRE}")
    block, source = binding.parts.blocks[layer], binding.shape.layers[layer].mlp_source
    plain = block.multiplier == 1
    meanings = {
        "output": [
            (block.whole, sites.RESID_POST),
            (block.mlp_norm, sites.MLP_IN),
            (block.mlp_pre if not block.mlp_gate_up else None, sites.MLP_PRE),
            *[(block.attn_out, sites.ATTN_OUT), (block.mlp_out, sites.MLP_OUT)] * plain,
            *[(block.o_proj, sites.ATTN_OUT)] * (plain and not block.attn_post),
            *[(block.mlp, sites.MLP_OUT), (block.mlp_down, sites.MLP_OUT)] * (plain and not block.mlp_post),
        ],
        "input": [
            (block.whole, sites.RESID_PRE),
            (block.o_proj, sites.Z),
            (block.mlp_norm, source),
            (block.mlp, sites.MLP_IN),
            (block.mlp_down, sites.MLP_POST),
        ],
    }
    for part, kind in meanings[side]:
        if part is not None and part.in_the_model[-1 if side == "output" else 0].path == block.whole.path + named[2]:
            return binding.shape.site(Site(layer, kind).name)
    raise FileError(f"It belongs at the {side} of {path}, and no site of {binding.shape.name} holds exactly that.")


def after_gain(binding: Binding, site: Site, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For one that read the MLP's norm before its gain and bias, which are folded in: u = (x − bias) / gain."""
    width, norm = binding.shape.d_model, binding.parts.blocks[site.layer or 0].mlp_norm
    if norm is None or site.kind != sites.MLP_IN or len(tensors["W_enc"]) != width:
        return tensors
    signs = 1.0 - 2 * (torch.arange(width) % 2)
    gain = freeze(binding, norm, signs * 64).gain * 64
    bias = binding.call(norm, torch.zeros(1, width, dtype=binding.dtype))[0].float()
    if (gain == 0).any():
        raise FileError(f"It reads the input of {norm.path} before a gain that has a zero, so no site gives that.")
    folded = tensors | {"W_enc": tensors["W_enc"] / gain[:, None], "b_in": bias + gain * tensors.get("b_in", 0)}
    if "W_skip" in tensors:
        skip = tensors["W_skip"] / gain[:, None]
        folded |= {"W_skip": skip, "b_dec": tensors["b_dec"] - bias @ skip}
    return folded
