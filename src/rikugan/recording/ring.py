"""Recordings by id, within a byte budget. The oldest goes first, and leaves its recipe so that it can be run again."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Recipe
from rikugan.recording.recording import Recording

_MOST_RECIPES = 2000


@dataclass(frozen=True)
class Entry:
    shape: ModelShape
    recipe: Recipe
    recording: Recording | None
    """None once it has been evicted."""


class Ring:
    """Safe to use from several threads. The newest recording is always kept, whatever its size."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._entries: dict[str, Entry] = {}
        self._sizes: dict[str, dict[int, int]] = {}
        self._lock = threading.Lock()

    def put(self, key: str, recording: Recording) -> None:
        """Store a recording as the newest, replacing an earlier state of it."""
        sizes = recording.storages()
        with self._lock:
            self._entries.pop(key, None)
            self._sizes.pop(key, None)
            self._entries[key] = Entry(recording.shape, recording.recipe, recording)
            self._sizes[key] = sizes
            while len(self._sizes) > 1 and (self._nbytes() > self.budget_bytes or len(self._sizes) > _MOST_RECIPES):
                oldest = next(iter(self._sizes))
                del self._sizes[oldest]
                self._entries[oldest] = Entry(self._entries[oldest].shape, self._entries[oldest].recipe, None)
            while len(self._entries) > _MOST_RECIPES:
                del self._entries[next(key for key in self._entries if key not in self._sizes)]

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
