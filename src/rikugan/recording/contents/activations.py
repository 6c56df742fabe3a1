"""A recording's sites, by name, position and head."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Indices
from rikugan.core.errors import (
    ArgumentError,
    index_in,
)
from rikugan.core.positions import PositionsLike
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.sites import Site, TowerSite
from rikugan.recording import summary
from rikugan.recording.contents.tokens import RecordedTokens
from rikugan.recording.reader import Reader

if TYPE_CHECKING:
    from rikugan.recording.recording import Recording

_LONGEST_GAP = 32


class RecordedActivations(RecordedTokens):
    @property
    @abstractmethod
    def reader(self) -> Reader: ...

    @property
    @abstractmethod
    def attached(self) -> bool: ...

    def __getitem__(self, name: str) -> Tensor:
        """A site over every position fed to the model."""
        return self.read(name)

    def read(self, name: str, positions: PositionsLike = None, *, heads: Indices = None) -> Tensor:
        """Read part of a site. Only that part is computed; `rec[name]` reads all of it.

        Args:
            name: The site's full name.
            positions: An index, a list, a slice, a span's name, "text", "visual" or "last". None is all. Negative ones
                count from the last position fed. On a pattern they are the queries.
            heads: Which heads, at a site that has them. By default all.

        Returns:
            A float32 copy on the CPU, with all of the site's axes, such as [pos, d_model], [pos, head, d_head] or
            [head, query, key].

        Raises:
            SiteError: The model has no such site, or it wasn't recorded.

        Example:
            >>> rec.read("blocks.5.attn.hook_pattern", [-1], heads=[1])
        """
        site = self.shape.any_site(name)
        chosen = None if heads is None else self._heads(site, heads)
        if isinstance(site, TowerSite):
            found = self._in_tower(site, positions)
            return found if chosen is None else found.index_select(site.axes.index("head"), torch.tensor(chosen))
        rows = self.positions(positions)
        if site.kind in sites.SQUARE:
            return self.reader.rows(site, rows, chosen)
        reader, runs = self.reader, _runs(rows)
        pieces = [widened(reader.read(site, run.start, run.stop, chosen)) for run in runs]
        if len(runs) == 1 and rows == list(runs[0]):
            return pieces[0]
        places = {position: place for place, position in enumerate(chain.from_iterable(runs))}
        return torch.cat(pieces)[[places[position] for position in rows]]

    def _in_tower(self, site: TowerSite, positions: PositionsLike) -> Tensor:
        labels, layout = self.shape.patches(self.recipe.media)
        chosen = selection.resolve(selection.selector(positions, "positions"), len(labels), layout.spans)
        rows = selection.within(chosen, len(labels))
        if (kept := self.recipe.tower.get(site.name)) is not None:
            return widened(kept.index_select(site.position_axis, torch.tensor(rows)))
        from rikugan.engine.tower.reading import read_again

        return widened(read_again(cast("Recording", self), site, rows)).cpu()

    @property
    def sites(self) -> list[str]:
        """The names that can be read now, in forward order. Of a vision tower, only those that `sites=` named."""
        own = (
            name for name, site in self.shape.named_sites.items() if self.reader.holds(site, with_weights=self.attached)
        )
        return [*self.recipe.tower, *own]

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and sites.in_tower(name):
            tower = self.shape.vision if self.attached and self.recipe.media else None
            return name in self.recipe.tower or (tower is not None and TowerSite(None, name).inner in tower.sites)
        site = self.shape.named_sites.get(name) or sites.split(name) if isinstance(name, str) else None
        return site is not None and site in self.shape.sites and self.reader.holds(site, with_weights=self.attached)

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def hf_path(self, name: str) -> str:
        """Find the Hugging Face module at which a site is read.

        Args:
            name: The site's full name.

        Returns:
            The module's dotted path.

        Example:
            >>> rec.hf_path("blocks.5.attn.hook_z")
        """
        site = self.shape.any_site(name)
        return self.shape.tower.sites[site.inner] if isinstance(site, TowerSite) else self.shape.sites[site]

    def remembered(self, key: Hashable, positions: range, compute: Callable[[range], Tensor]) -> Tensor:
        """A view's values [pos, ...], kept for a while. As a generation grows, only new positions are computed."""
        return summary.extended(self._summary.recent, key, positions, compute)

    def _heads(self, site: Site, heads: Indices) -> list[int]:
        if "head" not in site.axes:
            raise ArgumentError(f"{site.name} has no head axis: its axes are {', '.join(site.axes)}.")
        n_heads = self.shape.dims(site)[site.axes.index("head")] or 0
        return [index_in(head, n_heads, "head") for head in selection.indices(heads, "heads")]


def _runs(positions: Sequence[int]) -> list[range]:
    """Stretches that hold the positions, so that what lies far from all of them is neither copied nor computed."""
    ordered = sorted(positions)
    gaps = [(before + 1, after) for before, after in pairwise(ordered) if after - before > _LONGEST_GAP]
    edges = [ordered[0], *chain.from_iterable(gaps), ordered[-1] + 1]
    return list(map(range, edges[::2], edges[1::2]))
