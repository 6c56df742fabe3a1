"""An index's units at work in a model: their values on a recording, edits of them, and a reply steered by one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import Advice, ArgumentError, EditError, finite_number, index_in
from rikugan.core.memory import require_memory
from rikugan.core.positions import PositionsLike
from rikugan.engine import capture, sinks
from rikugan.methods.sae.editing import spared
from rikugan.methods.steering import Plan, first_edited
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site, in_tower
from rikugan.recording.recording import Recording
from rikugan.views.quantities import in_pieces

if TYPE_CHECKING:
    from rikugan.methods.index.reading import Index


def _edit_unit(x: Tensor, params: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    flat = x.flatten(1)
    if flat.shape[1] != params["width"]:
        raise EditError(f"This unit is one of {params['width']} values, but here the site has {flat.shape[1]}.")
    chosen = torch.arange(flat.shape[1], device=x.device) == params["unit"]
    return flat.where(~chosen, params["clamp"] if "clamp" in params else flat + params["steer"]).reshape(x.shape)


register_operation("unit", _edit_unit)


class Values(NamedTuple):
    values: Tensor
    """[pos, unit]"""
    error: Tensor | None
    """[pos]: how much of the site a dictionary misses, as a share of its norm."""


def values_on(index: Index, rec: Recording, positions: PositionsLike) -> Values:
    info, dictionary = index.info, index.dictionary
    info.model.require_same(rec.settled_shape(), "index")
    x = rec.read(info.site, positions).flatten(1).float()
    require_memory(12 * len(x) * info.n_units, "These values", "Read fewer positions.")
    if dictionary is None:
        return Values(x, None)
    codes, y = dictionary.encode(x), rec.read(dictionary.output_site, positions).flatten(1).float()
    codes[_idle(index, rec, rec.positions(positions))] = 0
    return Values(codes, (y - dictionary.decode(codes, x)).norm(dim=1) / y.norm(dim=1))


def _idle(index: Index, rec: Recording, positions: Sequence[int]) -> Tensor:
    """[pos]: where the site is idle, so that a dictionary would read what its layer never saw."""
    own = rec.shape.own_positions(rec.shape.site(index.info.site), rec.source_length)
    return torch.tensor([position not in own for position in positions])


def series_of(index: Index, rec: Recording, unit: int) -> list[float]:
    """One unit's value at each position."""
    info, dictionary = index.info, index.dictionary
    info.model.require_same(rec.settled_shape(), "index")

    def column(positions: Sequence[int]) -> Tensor:
        x = rec.read(info.site, positions).flatten(1).float()
        found = x[:, unit] if dictionary is None else dictionary.code_of(x, unit)
        return found.masked_fill(_idle(index, rec, positions).to(found.device), 0)

    key = ("unit", info.site, info.dictionary, unit)
    return rec.remembered(key, range(rec.n_positions), lambda new: in_pieces(new, info.n_units, column)).tolist()


def is_ordinary(index: Index, binding: Binding, rec: Recording, position: int) -> bool:
    """False on attention sinks and special tokens, which an index leaves out."""

    def lengths_at(stream: Site) -> Tensor:
        def compute(new: range) -> Tensor:
            return in_pieces(new, rec.shape.d_stream, lambda some: sinks.lengths_of(rec.read(stream.name, some)))

        return rec.remembered(("length", stream), range(rec.n_positions), compute)

    fed = Encoded(rec.recipe.token_ids[: rec.n_positions], media=rec.recipe.media)
    watched = set() if fed.media else sinks.streams_around([binding.shape.site(index.info.site)])
    lengths = (lengths_at(stream) for stream in watched if stream.name in rec)
    sunk, site = sinks.find_sinks(rec.n_positions, lengths), binding.shape.site(index.info.site)
    return bool(capture.ordinary(binding, [fed], sunk[None], at=[site])[0, position])


def edit_of(index: Index, unit: int, clamp: float | None, steer: float | None, positions: PositionsLike) -> Edit:
    info, dictionary = index.info, index.dictionary
    if (clamp is None) == (steer is None):
        raise EditError("Give either clamp=, the value to hold the unit at, or steer=, what to add to it.")
    name, value = ("steer", steer) if clamp is None else ("clamp", clamp)
    unit, value = index_in(unit, info.n_units, "unit"), finite_number(value, name)
    if dictionary is not None:
        return dictionary.edit(None, positions=positions, **{name: {unit: value}})
    return Edit(
        info.site, "unit", positions, params={"unit": unit, "width": info.n_units, name: value} | spared(positions)
    )


def require_tokens(index: Index) -> None:
    if in_tower(site := index.info.site):
        raise ArgumentError(
            f"{site} lies in the vision tower, so its units have values at patches, and none at a prompt's tokens."
            + Advice(" Use the index's values() and edit().")
        )


def steering_plan(index: Index, rec: Recording, unit: int, strength: float, position: int | None) -> Plan:
    index.info.model.require_same(rec.settled_shape(), "index")
    require_tokens(index)
    card, start = index.unit(unit), first_edited(rec, position)
    if not (usual := card.robust_maximum or -card.robust_minimum):
        raise ArgumentError(f"Unit {unit} was never active on this corpus, so it has no strength to go by.")
    return Plan(start, [edit_of(index, unit, None, finite_number(strength, "strength") * usual, slice(start, None))])
