"""What a proof chooses from: units with a score and a size at each token, and edits that remove them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.methods.why.scores import UNIT_KINDS, per_unit
from rikugan.model import sites, weights
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyPart

PartChoice = Literal["neurons", "heads"]
BySite = Mapping[Site, Tensor]
"""[pos, ...] in the model's precision, at all of a prompt's tokens or at some."""
_KINDS = {"neurons": (sites.MLP_POST, sites.ROUTER), "heads": (sites.Z,)}


class LayerUnits(Protocol):
    """One layer's units of one kind, such as its neurons or the features of one dictionary."""

    @property
    def sites(self) -> Sequence[Site]:
        """Those whose values and gradients it reads."""

    def part(self, position: int, index: int) -> WhyPart: ...

    def scores(self, values: BySite, gradients: BySite) -> Tensor:
        """[pos, unit]: activation × gradient."""

    def sizes(self, values: BySite) -> Tensor:
        """[pos, unit]: the length of what each writes to the stream. Zero for one that is off."""

    def removal(self, positions: list[int] | slice, units: list[int]) -> list[Edit]:
        """Placed edits that turn these units off at these tokens."""


@dataclass(frozen=True)
class SiteUnits:
    """The model's own heads, neurons or experts."""

    binding: Binding
    site: Site

    @property
    def sites(self) -> Sequence[Site]:
        return [self.site]

    def part(self, position: int, index: int) -> WhyPart:
        return WhyPart(kind=UNIT_KINDS[self.site.kind], layer=self.site.layer, position=position, index=index)  # type: ignore[arg-type]

    def scores(self, values: BySite, gradients: BySite) -> Tensor:
        return per_unit(self.site, gradients[self.site], values[self.site])

    def sizes(self, values: BySite) -> Tensor:
        """An expert's is its routing weight. Where the output matrix can't be read, it is the activation's own size."""
        value, block = values[self.site], self.binding.parts.blocks[self.site.layer or 0]
        output = {sites.Z: block.o_proj, sites.MLP_POST: block.mlp_down}.get(self.site.kind)
        matrix = None
        with self.binding.using(), suppress(UnsupportedModelError):
            matrix = None if output is None else weights.stored(output)[0]
        if matrix is None:
            return value.float().norm(dim=-1) if self.site.kind == sites.Z else value.float().abs()
        value = value.to(matrix.device)
        if self.site.kind == sites.Z:
            by_head = matrix.unflatten(0, value.shape[1:])
            return torch.einsum("phd,hdm->phm", value.to(matrix.dtype), by_head).float().norm(dim=-1)
        return value.float().abs() * torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)

    def removal(self, positions: list[int] | slice, units: list[int]) -> list[Edit]:
        return [Edit.zero(self.site.name, positions, **{f"{self.site.axes[1]}s": units})]


def own_units(binding: Binding, choice: PartChoice) -> list[LayerUnits]:
    """Experts stand in for neurons in the layers that have none."""
    if choice not in _KINDS:
        raise ArgumentError(f"parts= takes {' or '.join(map(repr, _KINDS))}, not {choice!r:.80}.")
    by_layer: dict[int | None, Site] = {}
    for kind in _KINDS[choice]:
        by_layer = {site.layer: site for site in binding.shape.sites if site.kind == kind} | by_layer
    return [SiteUnits(binding, site) for site in sorted(by_layer.values())]


class UnitPool:
    """All the units that a proof may blame."""

    def __init__(self, layers: Sequence[LayerUnits]) -> None:
        self.layers = layers
        self.sites = list(dict.fromkeys(site for units in layers for site in units.sites))
        self._numbers = {_layer_key(units.part(0, 0)): number for number, units in enumerate(layers)}

    def __contains__(self, part: WhyPart) -> bool:
        return _layer_key(part) in self._numbers

    def number_of(self, part: WhyPart) -> int:
        """Its units' place in `layers`."""
        return self._numbers[_layer_key(part)]

    def removal(self, parts: Iterable[WhyPart], at: slice | None = None) -> list[Edit]:
        """Each part at its own token, or with `at`, their units at all those tokens."""
        grouped: dict[tuple[int, int], set[int]] = {}
        for part in parts:
            grouped.setdefault((self.number_of(part), 0 if at else part.position), set()).add(part.index or 0)
        return [
            edit
            for (number, position), units in sorted(grouped.items())
            for edit in self.layers[number].removal(at or [position], sorted(units))
        ]


def _layer_key(part: WhyPart) -> tuple[object, ...]:
    return part.kind, part.layer, part.site
