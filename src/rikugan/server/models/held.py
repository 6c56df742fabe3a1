"""One model that the server holds, with what belongs to it alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from rikugan.api import Prober
from rikugan.check import CheckReport
from rikugan.model.loading.catalog import full_id
from rikugan.model.shape import ModelShape
from rikugan.model.stamp import ModelStamp
from rikugan.server.chat.lenses import LensService
from rikugan.server.diff.messages import Derivation
from rikugan.server.features.service import Indexes
from rikugan.server.jobs.queue import JobQueue
from rikugan.server.prune.service import Pruner
from rikugan.server.why.dictionaries import LoadedDictionaries
from rikugan.server.why.messages import AskWhy
from rikugan.store.artifacts import Store


class HeldModel:
    """Its `handle` is its fingerprint, so it is the same after a restart."""

    def __init__(
        self,
        prober: Prober,
        opening: str,
        jobs: JobQueue,
        store: Store,
        folders: Sequence[Path],
        on_change: Callable[[], None],
    ) -> None:
        self.prober = prober
        self.opening = opening
        """The id of the example run made when the model arrived, so that the page never opens empty."""
        self.opening_why: AskWhy | None = None
        self.latest = opening
        """The newest recording that a client asked of it."""
        self.handles: list[str] = []
        """Every handle that it has had."""
        self.parent: HeldModel | None = None
        """The model whose weights it shares, and with which it is freed."""
        self.derived: Derivation | None = None
        self.indexes = Indexes(prober, jobs, store, folders)
        self._jobs, self._store, self._folders, self._on_change = jobs, store, folders, on_change
        self._renew()

    def _renew(self) -> None:
        self.latest_why: dict[tuple[str, str], object] = {}
        """What each step of the latest why gave, from which a larger graph, or the why of a part, goes on."""
        self.dictionaries = LoadedDictionaries(self.prober, self._folders)
        self.check: CheckReport | None = None
        self.lenses = LensService(self.prober, self._jobs, self._store, self._on_change)
        self.pruner = Pruner(self.prober, self._jobs, self._folders)
        self.shape = self.prober.shape
        self.handle = self.shape.fingerprint
        self.handles.append(self.handle)

    def up_to_date(self) -> HeldModel:
        """A model that a notebook shares with the page can change, and nothing measured before then is of it."""
        if self.prober.shape.fingerprint != self.handle:
            if self.lenses.fit is not None:
                self._jobs.cancel(self.lenses.fit.id)
            self._renew()
            self.opening_why = None
            self._on_change()
        return self

    @property
    def n_bytes(self) -> int:
        """What unloading it frees."""
        if self.parent is None:
            return self.shape.n_parameters * self.prober.binding.dtype.itemsize
        shared = {weight.data_ptr() for weight in self.parent.prober.model.parameters()}
        return sum(weight.nbytes for weight in self.prober.model.parameters() if weight.data_ptr() not in shared)

    def is_called(self, name: str) -> bool:
        """By its id, its short name, or the end of its folder's path."""
        return any(f"/{self.shape.name}".endswith(f"/{each.strip('/')}") for each in (name, full_id(name)))

    def is_same_as(self, shape: ModelShape) -> bool:
        return shape.dtype == self.shape.dtype and ModelStamp.of(shape).matches(self.shape)
