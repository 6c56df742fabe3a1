"""How a method is told which layers and positions to use."""

from __future__ import annotations

from collections.abc import Iterable

from rikugan.core import positions as selection
from rikugan.core.errors import ArgumentError, index_in
from rikugan.model import sites
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

Layers = int | Iterable[int] | None


def chosen_layers(layers: int | Iterable[int], n_layers: int) -> tuple[int, ...]:
    found = tuple(index_in(layer, n_layers, "layer", negative=True) for layer in selection.indices(layers, "layers"))
    if len(set(found)) < len(found):
        raise ArgumentError(f"The layers {list(found)} name one layer twice. List each once.")
    return found


def chosen_positions(chosen: selection.Selector, prompt: Encoded) -> list[int]:
    return selection.within(selection.resolve(chosen, len(prompt.ids), prompt.spans), len(prompt.ids))


def stream_site(layer: int) -> Site:
    return Site(layer, sites.RESID_POST)
