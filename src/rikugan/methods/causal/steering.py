"""A vector added to a site, at each layer and strength in turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, finite_number, option_name
from rikugan.core.limits import MOST_STEPS, bounded
from rikugan.core.positions import PositionsLike
from rikugan.core.results.result import ProbeResult
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.sweep.axes import LayerAxis
from rikugan.methods.causal.sweep.grid import Cell, Grid, SweepKeywords, run_grid
from rikugan.methods.layers import Layers
from rikugan.methods.vectors import SteeringVector
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.following import Following
from rikugan.model.sites import Site


class Steering:
    binding = Following[Binding]()

    def __init__(
        self,
        binding: Binding,
        vector: Any,
        layers: Layers,
        strengths: float | Iterable[float],
        site: str,
        positions: PositionsLike,
        joint: bool,
    ) -> None:
        by_layer = (
            vector.vectors if isinstance(vector, SteeringVector) else vector if isinstance(vector, Mapping) else None
        )
        self.binding, self.positions, self.joint = binding, positions, joint
        self.layers = LayerAxis.of(binding.shape, site, list(by_layer) if layers is None and by_layer else layers)
        self.strengths = listed_strengths(strengths)
        if by_layer and (
            lacking := [site.layer for site in self.layers.present.values() if site.layer not in by_layer]
        ):
            raise ArgumentError(f"There is no vector for layer {lacking[0]}. There are ones for {list(by_layer)}.")
        present = self.layers.present
        given = [by_layer[site.layer or 0] for site in present.values()] if by_layer else vector
        self._vectors = dict(zip(present, _one_each(given, present, binding), strict=True))

    def edits(self, strength: float = 1.0) -> list[Edit]:
        """The vector added at all the chosen layers, for `run` or `generate`."""
        return self._edits(finite_number(strength, "strength"), self._vectors)

    def _edits(self, strength: float, rows: Iterable[int]) -> list[Edit]:
        return [Edit.add(self.layers.sites[row].name, strength * self._vectors[row], self.positions) for row in rows]

    def run(
        self, x: Any, metric: Metrics = None, *, bos: bool | None = None, **options: Unpack[SweepKeywords]
    ) -> ProbeResult:
        every = list(self._vectors)
        rows: list[tuple[Cell, list[int]]] = [((), every)] if self.joint else [((n,), [n]) for n in every]
        cells = [
            ((*row, n), self._edits(s, chosen) if s else [])
            for row, chosen in rows
            for n, s in enumerate(self.strengths)
        ]
        labels = {} if self.joint else {"layer": self.layers.labels}
        facts = {"site": self.layers.sites[0].kind, "joint": self.joint, "missing": self.layers.missing}
        facts |= {"layers": [site.layer for site in self.layers.sites], "positions": repr(self.positions)}
        grid = Grid("steer", labels | {"strength": [f"{strength:g}" for strength in self.strengths]}, facts)
        examples = gather(self.binding, x, None, metric, bos=bos)
        return run_grid(self.binding, examples, grid, lambda trial: trial.measure(cells), **options)


def _one_each(vector: Any, present: Mapping[int, Site], binding: Binding) -> list[Tensor]:
    """One vector for all layers, or a row for each. Never a row for each position, which would look the same."""
    width = binding.shape.widths[next(iter(present.values()))]
    try:
        found = (
            torch.stack([torch.as_tensor(x).cpu() for x in vector])
            if isinstance(vector, list | tuple)
            else torch.as_tensor(vector)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"The vector must be a tensor, or one for each layer, not {vector!r:.80}.") from error
    if found.shape not in (width, (len(present), *width)):
        raise ArgumentError(
            f"The vector has shape {list(found.shape)}. Give {list(width)}, or {[len(present), *width]} for each layer."
        )
    return list(found.expand(len(present), *width))


def listed_strengths(given: Any) -> list[float]:
    """One number or several, in a list or a tensor."""
    given = given.tolist() if hasattr(given, "tolist") else given
    given = bounded(given, "strengths", most=MOST_STEPS) if isinstance(given, Iterable) else [given]
    found = [finite_number(each, "A strength") for each in given]
    if not found:
        raise ArgumentError(option_name("strengths") + " is empty. Give at least one.")
    return found
