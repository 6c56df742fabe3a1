"""A tower's edits ride along with a pass's others, and are carried out whenever that pass feeds the image.

To everything that plans passes, one looks like an edit of the first embedding: nothing from there on can be reused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import EditError
from rikugan.core.memory import require_memory
from rikugan.engine.edits.applying import Applier, TowerApplier
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.indexing import compact, overlap, rewritten
from rikugan.model.inputs.media import Media
from rikugan.model.sites import Site, TowerSite
from rikugan.model.towers import hooks


class AllSeen(BaseException):
    """Ends the pass. No `except Exception` in a model's code can swallow it."""


class TowerWatcher(TowerApplier):
    """Changes nothing, and keeps some of a tower's sites as they are after its edits.

    With `differentiate` it keeps a zero that it adds there, whose gradient is the site's.
    """

    def __init__(
        self,
        wanted: Sequence[Site],
        n_positions: int,
        rows: Sequence[int] | None = None,
        *,
        differentiate: bool = False,
        ends_the_pass: bool = False,
    ) -> None:
        super().__init__(Edit.zero(sites.EMBED), [])
        self.wanted, self.fired = wanted, True
        self.pieces: dict[Site, list[tuple[Tensor, range, range]]] = {site: [] for site in wanted}
        self._all, self._rows = range(n_positions), compact(range(n_positions) if rows is None else rows)
        self._differentiate, self._ends_the_pass, self._waiting = differentiate, ends_the_pass, set(wanted)

    def see(self, site: Site, value: Tensor, positions: range, keys: range) -> Tensor:
        if site not in self.pieces:
            return value
        if positions.start == 0:
            self.pieces[site] = []
        if self._differentiate:
            self.pieces[site].append((probe := torch.zeros_like(value, requires_grad=True), positions, keys))
            return value + probe
        here = torch.tensor(overlap(self._rows, positions)[0], dtype=torch.long, device=value.device)
        kept = value.detach().index_select(site.position_axis, here)
        self.pieces[site].append((kept.cpu() if site.kind in sites.SQUARE else kept, positions, keys))
        if positions.stop == self._all.stop:
            self._waiting.discard(site)
        if self._ends_the_pass and not self._waiting:
            raise AllSeen
        return value

    def whole(self, site: Site, gradients: Sequence[Tensor] | None = None) -> Tensor:
        """The site at the chosen rows, or these gradients of its pieces. Crops don't see each other."""
        pieces = list(gradients or (piece for piece, *_ in self.pieces[site]))
        if site.kind not in sites.SQUARE:
            return pieces[0]
        unseen = -torch.inf if site.kind == sites.SCORES and gradients is None else 0.0
        found = torch.full((len(pieces[0]), len(self._rows), len(self._all)), unseen, dtype=pieces[0].dtype)
        for piece, (_, positions, keys) in zip(pieces, self.pieces[site], strict=True):
            found[:, list(overlap(self._rows, positions)[1]), keys.start : keys.stop] = piece.cpu()
        return found

    def on_host(self) -> dict[str, Tensor]:
        return {TowerSite.of(site).name: self.whole(site).cpu() for site in self.wanted}


def watchers_for(binding: Binding, names: Sequence[str] | None, media: Media | None) -> list[TowerWatcher]:
    """One, if a recording's `sites=` name any of the tower's."""
    if not (wanted := binding.shape.tower_sites(names or ())):
        return []
    n_positions = len(binding.shape.patches(media).labels)
    require_room(binding, wanted, n_positions, n_positions)
    return [TowerWatcher([site.inner for site in wanted], n_positions)]


def require_room(binding: Binding, wanted: Sequence[TowerSite], n_rows: int, n_keys: int) -> None:
    cells = (
        math.prod(n or 1 for n in binding.shape.dims(site)) * (n_keys if site.inner.kind in sites.SQUARE else 1)
        for site in wanted
    )
    advice = "Ask for fewer sites or positions, or use fewer tiles."
    require_memory(8 * n_rows * sum(cells), f"These sites at {n_rows:,} patches", advice)


class _TowerPass:
    def __init__(self, riding: Sequence[TowerApplier]) -> None:
        self.edits: dict[Site, list[Applier]] = {}
        for applier in (inner for each in riding for inner in each.inner):
            self.edits.setdefault(applier.site, []).append(applier)
        self._watchers = [each for each in riding if isinstance(each, TowerWatcher)]
        self.wanted = {*self.edits, *(site for watcher in self._watchers for site in watcher.wanted)}

    def visit(self, site: Site, value: Tensor) -> Tensor:
        for applier in self.edits.get(site, ()):
            value = applier.apply(value, 0)
        return self._shown(site, value, range(len(value)), range(0))

    def visit_square(self, site: Site, piece: Tensor, queries: range, keys: range) -> Tensor:
        for applier in self.edits.get(site, ()):
            piece = _apply_to_square(applier, piece, queries, keys)
        return self._shown(site, piece, queries, keys)

    def _shown(self, site: Site, value: Tensor, positions: range, keys: range) -> Tensor:
        for watcher in self._watchers:
            value = watcher.see(site, value, positions, keys)
        return value


def _apply_to_square(applier: Applier, piece: Tensor, queries: range, keys: range) -> Tensor:
    chosen = (applier.edit.heads, applier.positions, selection.resolve(applier.edit.keys, 0, {}))
    present = enumerate(zip(chosen, (range(len(piece)), queries, keys), strict=True))
    picks = [(axis, overlap(compact(own), here)[0]) for axis, (own, here) in present]
    if not all(indices for _, indices in picks):
        return piece
    applier.fired = True
    return rewritten(piece, picks, lambda selected: applier.change(selected, {1: queries, 2: keys}))


@contextmanager
def in_the_tower(binding: Binding, appliers: Sequence[Applier], media: Media | None, *, grad: bool) -> Iterator[None]:
    """Carry out those of a row's appliers that are the tower's, in a pass that feeds `media`."""
    riding = [applier for applier in appliers if isinstance(applier, TowerApplier)]
    if not riding or media is None:
        yield
        return
    listener, n_positions = _TowerPass(riding), len(binding.shape.patches(media).labels)
    with (
        binding.using(grad=grad),
        hooks.listening(binding.shape.tower, binding.tower, n_positions, listener, listener.wanted),
    ):
        yield
    for each in riding:
        if not all(inner.fired for inner in each.inner):
            raise EditError(f"{each.edit} never fired: its queries and its keys lie in different crops or windows.")
