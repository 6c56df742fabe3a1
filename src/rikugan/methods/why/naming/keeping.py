"""What naming has worked out about a model. A binding is of one state of it, so a change starts afresh."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from rikugan.model.binding.binding import Binding

_SHELVES: WeakKeyDictionary[Binding, dict[str, LRUCache[Hashable, Any]]] = WeakKeyDictionary()
_LOCK = threading.Lock()


class Remembered:
    """The latest `size` values of one kind, which must not refer to the binding. Any thread may use it."""

    def __init__(self, binding: Binding, kind: str, size: int = 1) -> None:
        hooked = binding.hooked  # the user's hooks come and go unseen, so nothing is shared while there are any
        with _LOCK:
            shelves = {} if hooked else _SHELVES.setdefault(binding, {})
            self._values = shelves.setdefault(kind, LRUCache(size))

    def get(self, key: Hashable = None) -> Any:
        with _LOCK:
            return self._values.get(key)

    def put(self, value: Any, key: Hashable = None) -> Any:
        with _LOCK:
            self._values[key] = value
        return value
