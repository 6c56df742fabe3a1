"""Parts of the model at single tokens: the strongest of a why, their sites, and the edits that remove them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError
from rikugan.methods.why.scores import UNIT_KINDS
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.views.contributions import STRONGEST
from rikugan.views.why_schema import ScoredPart, WhyPart

_SITE_KINDS = {name: kind for kind, name in UNIT_KINDS.items()}


def site_of(part: WhyPart) -> Site:
    """Of a head, neuron or expert."""
    if part.kind not in _SITE_KINDS:
        raise ArgumentError(f"{part.name} is no head, neuron or expert.")
    inside = part.kind == "neuron" and part.site is not None  # an expert
    return Site(part.layer, sites.split(part.site or "").kind if inside else _SITE_KINDS[part.kind])


def strongest(tensors: Mapping[str, Tensor], kinds: Iterable[Any], count: int) -> list[ScoredPart]:
    """The cells of these kinds with the largest scores, for or against, and none that is zero."""
    found: list[ScoredPart] = []
    for kind in kinds:
        thinned = kind == "neuron" and STRONGEST[0] in tensors
        if not thinned and kind not in tensors:
            continue
        scores = tensors[STRONGEST[0] if thinned else kind]
        flat = scores.flatten()
        chosen = flat.abs().topk(min(count, len(flat))).indices
        places = torch.unravel_index(chosen, scores.shape)
        if thinned:
            places = (places[0], *(tensors[name][places] for name in STRONGEST[1:]))
        cells = torch.stack(places, 1).tolist()
        found += [
            ScoredPart(part=WhyPart(kind=kind, layer=layer, position=position, index=index), score=score)
            for (layer, position, index), score in zip(cells, flat[chosen].tolist(), strict=True)
            if score
        ]
    return sorted(found, key=lambda each: -abs(each.score))[:count]


def removal(parts: Iterable[WhyPart]) -> list[Edit]:
    """Edits that set just these cells to zero: one for each site and position."""
    grouped: dict[tuple[Site, int], list[int]] = {}
    for part in parts:
        grouped.setdefault((site_of(part), part.position), []).append(part.index or 0)
    return [
        Edit.zero(site.name, positions=[position], **{f"{site.axes[1]}s": sorted(units)})
        for (site, position), units in sorted(grouped.items())
    ]
