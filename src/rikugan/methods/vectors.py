"""Steering vectors: the mean stream of some prompts minus that of others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, finite_number
from rikugan.core.positions import PositionsLike
from rikugan.methods.layers import Layers, chosen_layers, stream_site
from rikugan.methods.steering import Plan, Rethought, first_edited
from rikugan.model.prompts import Input
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.prober import Prober


@dataclass(frozen=True, eq=False, repr=False)
class SteeringVector:
    prober: Prober
    vectors: dict[int, Tensor]
    """By layer, [d_model]."""

    @classmethod
    def from_contrast(
        cls,
        prober: Prober,
        positive: Any,
        negative: Any,
        layers: Layers = None,
        *,
        positions: PositionsLike = -1,
        bos: bool | None = None,
    ) -> SteeringVector:
        """By default at the middle layer, from each prompt's last token."""
        chosen = chosen_layers(prober.shape.n_layers // 2 if layers is None else layers, prober.shape.n_layers)
        names = {layer: stream_site(layer).name for layer in chosen}
        towards, away = (prober.collect(side, names.values(), positions, bos=bos) for side in (positive, negative))
        vectors = {layer: towards[name].mean(0) - away[name].mean(0) for layer, name in names.items()}
        if not any(vector.any() for vector in vectors.values()):
            raise ArgumentError("The two sets of prompts give the same stream at those positions, so nothing differs.")
        return cls(prober, vectors)

    def edits(self, strength: float = 1.0, positions: PositionsLike = slice(1, None)) -> list[Edit]:
        """Add `strength` times the difference, for `run`, `generate` or `branch`."""
        strength = finite_number(strength, "strength")
        return [Edit.add(stream_site(layer).name, strength * v, positions) for layer, v in self.vectors.items()]

    def steer(
        self, x: Input | Recording, strength: float = 1.0, *, position: int | None = None, **options: Any
    ) -> Rethought:
        """The reply with the vector added from `position` on. `options` are `max_tokens`, `control`, `seed`,
        `cancel`."""

        def plan(rec: Recording) -> Plan:
            start = first_edited(rec, position)
            return Plan(start, self.edits(strength, slice(start, None)))

        return Rethought.of(self.prober, x, plan, **options)

    def __repr__(self) -> str:
        norms = ", ".join(f"layer {layer}: norm {vector.norm():.3g}" for layer, vector in self.vectors.items())
        return f"<SteeringVector of {self.prober.shape.name}; {norms}>"
