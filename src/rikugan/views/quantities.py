"""The numbers behind each zoom level, for any list of positions. −∞ marks a masked cell.

Level 1: norms of what each block adds. Level 2: a layer's patterns and neuron activations.
Level 3: contributions, ‖activation × W_out[neuron]‖ for neurons and ‖weight × v W_O‖ for a head's sources.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rikugan.model import attention, sites
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

HEAT_PARTS = ["block", "attention", "mlp", "stream"]
NEURON_PARTS = ["activation", "z_score", "contribution"]
SOURCE_PARTS = ["weight", "contribution"]
_QUERIES_AT_A_TIME = 128


class Moments(NamedTuple):
    mean: float
    std: float

    def z(self, values: Tensor) -> Tensor:
        return (values - self.mean) / (self.std or 1.0)


def read(rec: Recording, layer: int, kind: str, positions: Sequence[int] | None = None) -> Tensor:
    return rec.read(Site(layer, kind).name, positions)


def heat(rec: Recording, positions: Sequence[int]) -> Tensor:
    """[layer, part, pos]"""
    return torch.stack([layer_heat(rec, layer, positions) for layer in range(rec.shape.n_layers)])


def layer_heat(rec: Recording, layer: int, positions: Sequence[int] | None = None) -> Tensor:
    """[part, pos]"""
    kinds = (sites.RESID_PRE, sites.ATTN_OUT, sites.MLP_OUT, sites.RESID_POST)
    pre, attn, mlp, post = (read(rec, layer, kind, positions) for kind in kinds)
    return torch.stack([part.norm(dim=-1) for part in (post - pre, attn, mlp, post)])


def pattern(rec: Recording, layer: int, queries: Sequence[int], head: int | None) -> Tensor:
    """[head, query, key] over every key. With a head, no other is computed."""
    weights = rec.read(Site(layer, sites.PATTERN).name, queries, heads=head)
    key_range = rec.reader.read(Site(layer, sites.KEY_RANGE), 0, rec.n_positions)[list(queries)]
    return weights.masked_fill(~attention.visible_keys(key_range, rec.n_positions), -torch.inf)


def neurons(rec: Recording, layer: int, position: int) -> Tensor:
    """[part, neuron]. An expert's routing weight stands for both its activation and its contribution."""
    kind = rec.shape.layers[layer].mlp_units
    active = read(rec, layer, kind, [position])[0]
    norms = 1 if kind == sites.ROUTER else rec.neuron_norms(layer)
    return torch.stack([active, moments(rec, layer, kind).z(active), active.abs() * norms])


def sources(rec: Recording, layer: int, head: int, position: int) -> Tensor:
    """[part, key]"""
    weights = pattern(rec, layer, [position], head)[0, 0]
    return torch.stack(
        [weights, torch.where(weights.isinf(), weights, weights.abs() * rec.value_norms(layer)[:, head])]
    )


_moments: WeakKeyDictionary[Recording, dict[Site, Moments]] = WeakKeyDictionary()


def moments(rec: Recording, layer: int, kind: str) -> Moments:
    """Over all of a layer's values in the whole recording, so that z-scores hold still during playback."""
    known, site = _moments.setdefault(rec, {}), Site(layer, kind)
    if site not in known:
        sums = torch.zeros(3, dtype=torch.float64)
        for start in range(0, rec.n_positions, _QUERIES_AT_A_TIME):
            rows = range(start, min(start + _QUERIES_AT_A_TIME, rec.n_positions))
            values = pattern(rec, layer, rows, None) if kind == sites.PATTERN else read(rec, layer, kind, rows)
            finite = values.nan_to_num(0, 0, 0).double()
            sums += torch.stack([values.isfinite().sum(), finite.sum(), finite.square().sum()])
        count, total, squares = sums.tolist()
        mean = total / max(count, 1)
        known[site] = Moments(mean, max(squares / max(count, 1) - mean**2, 0) ** 0.5)
    return known[site]


def moments_past_first(values: Tensor) -> Moments:
    """For norms [pos, ...]. Position 0 is left out: models park a huge activation there."""
    rest = values[1:] if len(values) > 1 else values
    return Moments(float(rest.mean()), float(rest.std(correction=0)))
