"""The lock that a thread holds on a model for a pass, through which the passes of several jobs interleave."""

from __future__ import annotations

import threading
import time
from weakref import WeakKeyDictionary

_SECONDS_OF_WAITING = 2.0
_SECONDS_OF_WORK = 0.5


class _Background(threading.local):
    idle: threading.Event | None = None
    working_until = 0.0


_this_thread = _Background()


def work_in_background(idle: threading.Event) -> None:
    """Make this thread's passes wait while `idle` is clear. They still get about a fifth of the time."""
    _this_thread.idle = idle


class ModelLock:
    """Reentrant. Unlike an `RLock`, it goes to a thread that waits before the one that has just released it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next = threading.Lock()
        self._owner: int | None = None
        self._depth = 0

    def acquire(self, blocking: bool = True) -> bool:
        if not blocking or self._owner == threading.get_ident():
            if not self._lock.acquire(blocking):
                return False
        else:
            _give_way()
            with self._next:
                self._lock.acquire()
        self._owner, self._depth = threading.get_ident(), self._depth + 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = None
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


_locks: WeakKeyDictionary[object, ModelLock] = WeakKeyDictionary()


def lock_of(model: object) -> ModelLock:
    """One for all who bind a model, since each would take the others' hooks and patches for changes to it."""
    return _locks.setdefault(model, ModelLock())


def _give_way() -> None:
    idle = _this_thread.idle
    if idle is not None and time.monotonic() > _this_thread.working_until and not idle.wait(_SECONDS_OF_WAITING):
        _this_thread.working_until = time.monotonic() + _SECONDS_OF_WORK
