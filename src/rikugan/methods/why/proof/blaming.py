"""Which cells may be blamed. Removing some only breaks the model, which cuts any answer and explains none."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rikugan.engine import sinks
from rikugan.engine.passes.copying import to_host
from rikugan.engine.sweep.baseline import Baseline
from rikugan.methods.why.proof.units import UnitPool
from rikugan.methods.why.subject import Subject
from rikugan.views.why_schema import WhyPart

_EARLY = 0.1
"""Of the model's depth. Later, massive neurons are looked for only at a sink."""
_MASSIVE = 1 / 3


class Blamable(NamedTuple):
    positions: tuple[bool, ...]
    """False for attention sinks, and for the answer's own tokens."""
    massive: set[WhyPart]
    """Neurons, or a mixer's heads, that write over a third of their token's stream. They stand for the token itself,
    or make it a sink."""


def blamable_cells(subject: Subject, pool: UnitPool, base: Baseline) -> Blamable:
    """`base` holds every stream, and the pool's sites."""
    binding, n_layers = subject.binding, subject.binding.shape.n_layers
    lengths = [sinks.lengths_of(base.read(site)) for site in sinks.every_stream(binding.shape)]
    sunk = sinks.find_sinks(base.length, [] if subject.fed.media or binding.stacks else to_host(lengths))
    positions, asked = ~sunk, subject.position if subject.part is None else subject.part.position
    positions[asked] = True  # a long stream there may be the very cause
    positions[0] = subject.first_blamed == 0
    if binding.traits.generates and not (subject.rival is not None or subject.part):
        positions[subject.position + 1 :] = False  # a rival may share the first tokens, and lose only after them
    elif binding.traits.generates and subject.part is None:
        positions[subject.answered_at.stop :] = False  # what is fed only for the sake of a later image
    massive = set[WhyPart]()
    for units in pool.layers:
        first = units.part(0, 0)
        early = (layer := first.layer or 0) < _EARLY * n_layers
        is_the_block = first.kind == "head" and binding.parts.blocks[layer].linear
        if (first.kind == "neuron" or is_the_block) and (early or (asked and sunk[asked])):
            rows = slice(0, None) if early else slice(asked, asked + 1)
            sizes = units.sizes({site: base.read(site)[rows] for site in units.sites})
            # Some families normalise the MLP's output, so that sizes may dwarf the stream.
            whole = torch.maximum(lengths[layer][rows].to(sizes.device), sizes.norm(dim=-1))
            cells = (sizes > _MASSIVE * whole[:, None]).nonzero().tolist()
            massive |= {units.part(rows.start + row, index) for row, index in cells}
    return Blamable(tuple(positions.tolist()), massive)
