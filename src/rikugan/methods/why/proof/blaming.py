"""Which cells may be blamed. Removing some only breaks the model, which cuts any answer and explains none."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.engine import sinks
from rikugan.engine.passes.copying import to_host
from rikugan.engine.sweep.baseline import Baseline
from rikugan.methods.why.proof.units import UnitPool
from rikugan.methods.why.subject import Subject
from rikugan.views.why_schema import WhyPart

_EARLY = 0.1
"""Of the model's depth."""
_MASSIVE = 1 / 3


class Blamable(NamedTuple):
    positions: Tensor
    """[pos], on the host: false for attention sinks, and for the answer's own tokens."""
    massive: set[WhyPart]
    """Early neurons that write over a third of their token's stream. They stand for the token itself."""


def blamable_cells(subject: Subject, pool: UnitPool, base: Baseline) -> Blamable:
    """`base` holds every stream, and the pool's sites."""
    binding, n_layers = subject.binding, subject.binding.shape.n_layers
    lengths = [sinks.lengths_of(base.read(site)) for site in sinks.every_stream(binding.shape)]
    positions = ~sinks.find_sinks(base.length, [] if subject.fed.media else to_host(lengths))
    positions[0] = subject.first_blamed == 0
    if not (binding.classifies or subject.rival is not None or subject.part):
        positions[subject.position + 1 :] = False  # a rival may share the first tokens, and lose only after them
    massive = set[WhyPart]()
    for units in pool.layers:
        if (first := units.part(0, 0)).kind == "neuron" and (layer := first.layer or 0) < _EARLY * n_layers:
            sizes = units.sizes({site: base.read(site) for site in units.sites})
            # Some families normalise the MLP's output, so that sizes may dwarf the stream.
            whole = torch.maximum(lengths[layer].to(sizes.device), sizes.norm(dim=-1))
            massive |= {units.part(*cell) for cell in (sizes > _MASSIVE * whole[:, None]).nonzero().tolist()}
    return Blamable(positions, massive)
