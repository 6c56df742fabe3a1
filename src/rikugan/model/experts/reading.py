"""An expert's neurons, computed again from what a recording holds."""

from __future__ import annotations

from torch import Tensor

from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.experts.mixture import Mixture
from rikugan.model.placement import execution_device
from rikugan.model.sites import Site


def expert_neurons(binding: Binding, site: Site, source: Tensor, routing: Tensor) -> Tensor:
    """From the layer's `expert_source` and its routing, [pos, ...], to [pos, neuron] where they were."""
    block, expert = binding.parts.blocks[site.layer or 0], sites.expert_of(site.kind) or 0
    assert block.experts is not None
    given = binding.call(block.experts_norm, source) if block.experts_norm else source
    given = binding.call(block.experts_in, given) if block.experts_in else given
    device = execution_device(block.experts.module)
    with binding.holding():
        return Mixture(block).neurons(expert, given.to(device), routing[:, expert].to(device)).to(source.device)
