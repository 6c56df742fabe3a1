"""Which sites a run stores, and how much memory they take."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from rikugan.core.errors import SiteError, index_in
from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.recording.reader import DERIVED

DEFAULT = "default"
_BYTES = {"float64": 8, "float32": 4}


def stored_sites(shape: ModelShape, names: Iterable[str] | None) -> set[Site]:
    """For `sites=`. The last stream is always there, since the logits are rebuilt from it."""
    wanted = [site for name in ([DEFAULT] if names is None else names) for site in _named(shape, name)]
    if not wanted:
        raise SiteError("sites= and layers= select nothing. Name at least one, such as 'blocks.0.hook_resid_post'.")
    return columns_for([*wanted, Site(shape.n_layers - 1, sites.RESID_POST)])


def in_layers(shape: ModelShape, names: tuple[str, ...] | None, layers: Iterable[int]) -> tuple[str, ...]:
    """`sites=` narrowed to some layers."""
    chosen = {index_in(layer, shape.n_layers, "layer", negative=True) for layer in layers}
    asked = {site for name in names or [DEFAULT] for site in _named(shape, name)}
    return tuple(site.name for site in shape.sites if site in asked and site.layer in (*chosen, None))


def _named(shape: ModelShape, name: str) -> list[Site]:
    if name != DEFAULT:
        return shape.matching([name])
    return [site for site in shape.sites if site.kind not in DERIVED or site.kind in sites.SQUARE]


def columns_for(wanted: Iterable[Site]) -> set[Site]:
    """Patterns grow with the square of the length, so they are always rebuilt from Q and K."""
    rebuilt_from = (sites.ROT_Q, sites.ROT_K, sites.KEY_RANGE)
    return {
        site.sibling(kind) for site in wanted for kind in (rebuilt_from if site.kind in sites.SQUARE else (site.kind,))
    }


def bytes_per_position(shape: ModelShape, stored: Collection[Site]) -> int:
    """Sites that hold the same tensor count once."""

    def is_alias(site: Site) -> bool:
        if site.layer is None:
            return False
        if site.kind == sites.RESID_POST:
            return Site(site.layer + 1, sites.RESID_PRE) in stored
        twin = {sites.ROT_Q: sites.Q, sites.ROT_K: sites.K}.get(site.kind)
        return twin is not None and not shape.layers[site.layer].rotary and site.sibling(twin) in stored

    counted = (site for site in stored if site in shape.sites and not is_alias(site))
    return sum(math.prod(n or 1 for n in shape.dims(site)) for site in counted) * _BYTES.get(shape.dtype, 2)


def edited_pattern_bytes(shape: ModelShape, edited: Iterable[Site], n_positions: int) -> int:
    """An edited pattern is stored, and editing it takes a few working copies."""
    heads = [shape.dims(site)[0] or 0 for site in set(edited) if site.kind in sites.SQUARE]
    return (sum(heads) + 5 * max(heads, default=0)) * n_positions**2 * 4
