"""What a part adds to the stream at its token: a direction, with the sign of its activation, through any post-norm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.engine.passes.copying import to_host
from rikugan.methods.sae.promotion import in_stream, through_norm
from rikugan.methods.why.parts import site_of
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.placement import execution_device
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyPart

Reader = Callable[[Site, int], Tensor]
"""A site's value at a position."""
NAMED_KINDS = ("head", "neuron", "expert")


class Written(NamedTuple):
    part: WhyPart
    activation: float
    """For a head, the length of its z."""
    stream: Site
    """The first that holds it."""
    direction: Tensor
    """[d_model] on the host. Of length 1, or 0 if it writes nothing."""


def sites_read(parts: Sequence[WhyPart]) -> set[Site]:
    return {*map(site_of, parts), *(Site(part.layer, sites.MLP_IN) for part in parts if part.kind == "expert")}


def written_by(binding: Binding, parts: Sequence[WhyPart], read: Reader) -> list[Written]:
    with binding.using():
        found = to_host([x for part in parts for x in _own_output(binding, part, read)])
    return [
        Written(part, float(activation), _stream_after(binding.shape, site_of(part)), _of_length_one(direction))
        for part, activation, direction in zip(parts, found[::2], found[1::2], strict=True)
    ]


def _of_length_one(direction: Tensor) -> Tensor:
    return (direction / direction.norm()).nan_to_num(0, 0, 0)


def _own_output(binding: Binding, part: WhyPart, read: Reader) -> tuple[Tensor, Tensor]:
    """Its activation, and what it writes."""
    site = site_of(part)
    values = read(site, part.position).float().to(binding.layer_device(site.layer or 0))
    own = values[part.index]
    if part.kind == "expert":
        return own, own * _expert_output(binding, part, read(site.sibling(sites.MLP_IN), part.position)).to(own.device)
    alone = torch.zeros_like(values)
    alone[part.index] = own
    return own.norm() if part.kind == "head" else own, in_stream(binding, site, alone.flatten()[None])[0]


def _expert_output(binding: Binding, part: WhyPart, given: Tensor) -> Tensor:
    block = binding.parts.blocks[part.layer or 0]
    assert block.experts is not None
    x = given[None].to(execution_device(block.experts.module), binding.dtype)
    output = block.experts.module(x, torch.full((1, 1), part.index or 0, device=x.device), x.new_ones(1, 1))
    return through_norm(binding, block.mlp_post, output.float())[0]


def _stream_after(shape: ModelShape, site: Site) -> Site:
    middle = site.sibling(sites.RESID_MID)
    return middle if site.kind == sites.Z and middle in shape.sites else site.sibling(sites.RESID_POST)
