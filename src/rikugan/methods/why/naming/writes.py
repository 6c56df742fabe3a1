"""What a part adds to the stream at its token: a direction, with the sign of its activation, through any post-norm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.engine.passes.copying import to_host
from rikugan.methods.sae.coder import Coder, feature_codes
from rikugan.methods.sae.promotion import in_stream, joins_the_stream, through_norm
from rikugan.methods.why.parts import site_of
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.experts.mixture import expert_output
from rikugan.model.placement import execution_device
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.model.streams.junctions import junction, sources_of_junctions
from rikugan.views.why_schema import WhyPart

Reader = Callable[[Site, int], Tensor]
"""A site's value at a position."""
Coders = Mapping[WhyPart, Coder]
"""Each feature's dictionary."""
_BEFORE_THE_MLP = (sites.Z, sites.ATTN_OUT, sites.RESID_MID)


class Written(NamedTuple):
    part: WhyPart
    activation: float
    """For a head, the length of its z."""
    stream: Site
    """The first that holds it."""
    direction: Tensor
    """[d_model] on the host. Of length 1, or 0 if it writes nothing."""
    coder: Coder | None = None

    @property
    def site(self) -> Site:
        """Where its activation is read."""
        return site_of(self.part) if self.coder is None else sites.parse(self.coder.site)


def sites_read(shape: ModelShape, parts: Sequence[WhyPart], coders: Coders) -> set[Site]:
    own = {sites.parse(coders[part].site) if part in coders else site_of(part) for part in parts}
    if shape.n_streams > 1:
        own |= {site for site in sources_of_junctions(shape) if site.layer in {part.layer for part in parts}}
    return own | {_read_by_experts(shape, part.layer or 0) for part in parts if part.kind == "expert"}


def _read_by_experts(shape: ModelShape, layer: int) -> Site:
    return Site(layer, sites.MLP_IN if sites.MLP_IN in shape.layers[layer].paths else sites.RESID_MID)


def written_by(binding: Binding, parts: Sequence[WhyPart], read: Reader, coders: Coders) -> list[Written]:
    with binding.using():
        outputs = [
            _feature_output(binding, part, read, coders[part]) if part in coders else _own_output(binding, part, read)
            for part in parts
        ]
    copied, found = to_host([x for pair in outputs for x in pair]), []
    for part, activation, direction in zip(parts, copied[::2], copied[1::2], strict=True):
        if not (activation.isfinite() and direction.isfinite().all()):
            raise NumericalError(f"{part.name} isn't finite on this input, so it can't be read.")
        coder = coders.get(part)
        stream = _stream_after(binding.shape, site_of(part) if coder is None else sites.parse(coder.writes[0]))
        found.append(Written(part, float(activation), stream, (direction / direction.norm()).nan_to_num(0), coder))
    return found


def _feature_output(binding: Binding, part: WhyPart, read: Reader, coder: Coder) -> tuple[Tensor, Tensor]:
    """A cross-layer feature is read as if it wrote the sum of its directions at once."""
    x, chosen = read(sites.parse(coder.site), part.position).flatten()[None], [part.index or 0]
    code, total = feature_codes(coder, x, chosen)[0, 0], x.new_zeros(binding.shape.d_stream, dtype=torch.float32)
    for site, row in zip(map(sites.parse, coder.writes), coder.decoder(chosen)[0].to(x.device), strict=True):
        if joins_the_stream(binding, site):
            total += in_stream(binding, site, row[None])[0]
    return code, code * total


def _own_output(binding: Binding, part: WhyPart, read: Reader) -> tuple[Tensor, Tensor]:
    """Its activation, and what it writes."""
    site = site_of(part)
    values = read(site, part.position).float().to(binding.layer_device(site.layer or 0))
    own = values[part.index]
    if part.kind == "expert":
        given = read(_read_by_experts(binding.shape, site.layer or 0), part.position)
        output = _expert_output(binding, part, given, own).to(own.device)
        return own, _in_shares(binding, part, in_stream(binding, site.sibling(sites.MLP_OUT), output[None]), read)
    alone = torch.zeros_like(values)
    alone[part.index] = own
    written = _in_shares(binding, part, in_stream(binding, site, alone.flatten()[None]), read)
    return own.norm() if part.kind == "head" else own, written


def _in_shares(binding: Binding, part: WhyPart, equal: Tensor, read: Reader) -> Tensor:
    """[1, d_stream], the same for each stream -> [d_stream], with the share that each got at the part's token."""
    if binding.shape.n_streams == 1:
        return equal[0]
    layer, output = part.layer or 0, sites.ATTN_OUT if part.kind == "head" else sites.MLP_OUT
    joining = junction(binding, layer, output, lambda kind: read(Site(layer, kind), part.position).to(equal))
    return joining.written(equal[0, : binding.shape.d_model])


def _expert_output(binding: Binding, part: WhyPart, given: Tensor, weight: Tensor) -> Tensor:
    block = binding.parts.blocks[part.layer or 0]
    assert block.experts is not None
    x = given[None].to(execution_device(block.experts.module), binding.dtype)
    x = binding.call(block.experts_norm, x) if block.experts_norm else x
    output = expert_output(block, part.index or 0, x, weight.to(x)[None])
    return through_norm(binding, block.mlp_post, output.float())[0]


def _stream_after(shape: ModelShape, site: Site) -> Site:
    if site.kind in (sites.EMBED, sites.RESID_PRE):
        return Site(site.layer or 0, sites.RESID_PRE)
    middle = site.sibling(sites.RESID_MID)
    return middle if site.kind in _BEFORE_THE_MLP and middle in shape.sites else site.sibling(sites.RESID_POST)
