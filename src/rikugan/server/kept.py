"""The latest values by key, for what the server can always make again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Kept(Generic[K, V]):
    """Safe to use from several threads. Once the sizes add up to more than `most`, the oldest goes."""

    def __init__(self, most: int, size: Callable[[V], int] = lambda _: 1) -> None:
        self._most, self._size = most, size
        self._lock = threading.Lock()
        self._values: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._values.pop(key, None)
            self._values[key] = value
            while sum(map(self._size, self._values.values())) > self._most:
                del self._values[next(iter(self._values))]
        return value

    def remember(self, key: K, make: Callable[[], V]) -> V:
        """Two threads may make the same one, which wastes only time."""
        known = self.get(key)
        return self.put(key, make() if known is None else known)

    def forget(self, unwanted: Callable[[K], bool]) -> None:
        with self._lock:
            self._values = {key: value for key, value in self._values.items() if not unwanted(key)}
