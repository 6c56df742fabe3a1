"""Recordings by id, within a byte budget. The least recently used goes first, and leaves its recipe to be run again."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from rikugan.core.memory import fitting
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Recipe
from rikugan.recording.recording import Recording

_MOST_RECIPES = 2000
_LARGEST_DEFAULT = 32_000_000_000
_LARGEST_FULL = 2_000_000_000


def default_budget() -> int:
    """A quarter of the memory that is free."""
    return min(fitting(2), _LARGEST_DEFAULT)


@dataclass(frozen=True)
class Entry:
    shape: ModelShape
    recipe: Recipe
    recording: Recording | None
    """None once it has been evicted."""


class Ring:
    """Safe to use from several threads. Pinned recordings are kept whatever their size, as is the one used last."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._entries: dict[str, Entry] = {}
        self._sizes: dict[str, dict[int, int]] = {}
        """Of those in memory, least recently used first."""
        self._pins: dict[Hashable, frozenset[str]] = {}
        self._lock = threading.Lock()

    @property
    def largest_full(self) -> int:
        """A recording that would be larger is made lean, so that two runs fit together with their unedited twins."""
        return min(self.budget_bytes // 4, _LARGEST_FULL)

    def put(self, key: str, recording: Recording) -> None:
        """Store a recording as the newest, replacing an earlier state of it."""
        sizes = recording.storages()
        with self._lock:
            self._entries.pop(key, None)
            self._sizes.pop(key, None)
            self._entries[key] = Entry(recording.shape, recording.recipe, recording)
            self._sizes[key] = sizes
            self._evict()

    def update(self, key: str) -> None:
        """Measure a recording again, now that it holds more."""
        with self._lock:
            if (entry := self._entries.get(key)) is not None and entry.recording is not None:
                self._sizes[key] = entry.recording.storages()
                self._evict()

    def touch(self, key: str) -> None:
        """Count a recording as used."""
        with self._lock:
            if key in self._sizes:
                self._sizes[key] = self._sizes.pop(key)

    def pin(self, owner: Hashable, keys: Iterable[str]) -> None:
        """Keep recordings from eviction, also those yet to come, in place of the owner's last ones."""
        with self._lock:
            released = self._pins.pop(owner, frozenset()) - (pinned := frozenset(keys))
            if pinned:
                self._pins[owner] = pinned
            if released:
                self._evict()

    def pinned(self, owner: Hashable | None = None) -> frozenset[str]:
        """By one owner, or by any."""
        with self._lock:
            return frozenset().union(*(keys for each, keys in self._pins.items() if owner in (None, each)))

    def _evict(self) -> None:
        pinned = frozenset().union(*self._pins.values())
        for key in list(self._sizes)[:-1]:
            if self._nbytes() <= self.budget_bytes and len(self._sizes) <= _MOST_RECIPES:
                break
            if key not in pinned:
                del self._sizes[key]
                self._entries[key] = Entry(self._entries[key].shape, self._entries[key].recipe, None)
        if (excess := len(self._entries) - _MOST_RECIPES) > 0:
            for key in [key for key in self._entries if key not in self._sizes][:excess]:
                del self._entries[key]

    def get(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def entries(self) -> dict[str, Entry]:
        """Oldest first."""
        with self._lock:
            return dict(self._entries)

    @property
    def nbytes(self) -> int:
        """Memory that branches share with their parent counts once."""
        with self._lock:
            return self._nbytes()

    def _nbytes(self) -> int:
        distinct: dict[int, int] = {}
        for sizes in self._sizes.values():
            distinct.update(sizes)
        return sum(distinct.values())
