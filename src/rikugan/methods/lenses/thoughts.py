"""Steer, ablate or swap a word, as edits along its lens direction v over a band of layers.

Steer adds strength × the layer's median residual norm × v. Ablate projects v out. Swap sets the coordinates on two
directions to each other's values in an unedited run of the same tokens: swapping live values would undo itself at
every second layer. That twin runs beside the branch, so a swap costs two passes a token.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import ArgumentError, finite_number
from rikugan.core.memory import rows_at_once, slices
from rikugan.core.metrics import Answer
from rikugan.engine.feeding import Feeder
from rikugan.engine.runs import Growing
from rikugan.methods.layers import Layers, chosen_layers, stream_site
from rikugan.methods.lenses.base import at_depths, depth_of, streams
from rikugan.methods.steering import Plan, first_edited
from rikugan.model.attention import widened
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.methods.lenses.logit import LogitLens

STRENGTH = 0.05
BAND = (0.5, 0.95)
"""Shallower layers are mostly noise to a lens, and the last one is the output itself."""
_MOST_ALIKE = 0.999


def _clamp(x: Tensor, params: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    """Move along `direction` until x · reader is `value`."""
    wide = widened(x)
    return wide + (tensors["value"] - wide @ widened(tensors["reader"])[:, None]) * tensors["direction"]


register_operation("clamp", _clamp)


@dataclass(frozen=True)
class Thought:
    action: Literal["steer", "ablate", "swap"]
    word: Answer
    to: Answer | None = None
    strength: float = STRENGTH

    def plan(self, lens: LogitLens, rec: Recording, position: int | None = None, layers: Layers = None) -> Plan:
        start, n_layers = first_edited(rec, position), rec.shape.n_layers
        band = _band(lens) if layers is None else chosen_layers(layers, n_layers)
        directions, onward = {layer: lens.direction(self.word, layer) for layer in band}, slice(start, None)
        if self.action == "swap":
            if self.to is None:
                raise ArgumentError("A swap needs a second word.")
            pairs = {layer: torch.stack([v, lens.direction(self.to, layer)]) for layer, v in directions.items()}
            if any((a @ b).abs() > _MOST_ALIKE for a, b in pairs.values()):
                raise ArgumentError(
                    f"{self.word!r} and {self.to!r} have the same direction, so there is nothing to swap."
                )
            return Plan(start, _swapping(rec, pairs, start))
        if self.action == "ablate":
            return Plan(start, [_clamped(layer, v, v, 0.0, onward) for layer, v in directions.items()])
        strength = finite_number(self.strength, "strength")
        later = range(min(1, rec.n_positions - 1), rec.n_positions)
        pieces = slices(later, rows_at_once(len(band) * rec.shape.d_stream))
        norms = torch.cat([streams(rec, band, some).norm(dim=-1) for some in pieces], 1).median(1).values
        steps = zip(directions.items(), norms * strength, strict=True)
        return Plan(start, [Edit.add(stream_site(layer).name, length * v, onward) for (layer, v), length in steps])


def _band(lens: LogitLens) -> tuple[int, ...]:
    n_layers = lens.prober.shape.n_layers
    nine = at_depths(lens.layers, n_layers)
    return tuple(layer for layer in nine if BAND[0] <= depth_of(layer, n_layers) <= BAND[1]) or nine


def _clamped(layer: int, direction: Tensor, reader: Tensor, value: Any, positions: Any) -> Edit:
    tensors = {"value": value, "direction": direction, "reader": reader}
    return Edit(stream_site(layer).name, "clamp", positions, tensors=tensors)


def _swapping(rec: Recording, pairs: dict[int, Tensor], start: int) -> Growing:
    """Each reader sees only its own direction of the two, so the two clamps don't disturb each other."""
    readers = {layer: torch.linalg.pinv(pair).T for layer, pair in pairs.items()}
    coordinates, twin = torch.empty(len(pairs), 0, 2), None

    def edits(ids: Sequence[int]) -> list[Edit]:
        nonlocal coordinates, twin
        if twin is None:
            recipe = replace(rec.recipe, token_ids=tuple(ids), passes=rec.recipe.passes_to(len(ids)))
            twin = Feeder(rec.binding("a swap"), recipe, len(ids) + 1, inherited=len(recipe.edits))
            twin.catch_up(rec)
        else:
            twin.ids = list(ids)
            twin.feed(len(ids))
        new = streams(twin.snapshot(), list(pairs), range(start + coordinates.shape[1], len(ids))).float()
        coordinates = torch.cat([coordinates, new @ torch.stack(list(readers.values())).mT], 1)
        return [
            _clamped(layer, pair[own], readers[layer][own], values[:, [1 - own]], range(start, len(ids)))
            for (layer, pair), values in zip(pairs.items(), coordinates, strict=True)
            for own in (0, 1)
        ]

    return edits
