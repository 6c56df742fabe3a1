"""Recordings that outlive their process: the recipe is written at once, and the recording when the model is idle.

A recipe has the tokens and the edits' exact values, so running it again samples nothing and reads no lens or index.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from rikugan.core import tensorfile
from rikugan.core.errors import DetachedError, FileError
from rikugan.core.files import PathLike
from rikugan.model.precision import HALVES
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Recipe
from rikugan.recording.recording import Recording
from rikugan.recording.ring import Entry, Ring
from rikugan.store.artifacts import RECIPES, RECORDINGS, Store

log = logging.getLogger("rikugan")
RECIPE_VERSION = 1
_QUIET_SECONDS = 1.0
_CLOSING_SECONDS = 10
_SMALL_BYTES = 500_000_000
"""A lean recording is written whole if that is cheap. In half precision it never is: each token takes a pass."""
_SHARE_FOR_RESULTS = 0.1
"""Of the budget, which recordings leave free: open tabs could otherwise pin all of it."""


def write_recipe(entry: Entry, path: PathLike) -> None:
    described, tensors = entry.recipe.pack()
    tensorfile.write(path, "recipe", RECIPE_VERSION, {"model": entry.shape.to_dict(), "recipe": described}, tensors)


def read_recipe(path: PathLike) -> Entry:
    with tensorfile.reading(path, "recipe", RECIPE_VERSION) as (document, tensors):
        return Entry(ModelShape.from_dict(document["model"]), Recipe.unpack(document["recipe"], tensors), None)


def put_recipe(store: Store, key: str, entry: Entry) -> None:
    """What the user's own hooks did is in no recipe, so such a run is never made again in another process."""
    if entry.recipe.hooked:
        for kind in (RECIPES, RECORDINGS):
            store.remove(kind, key)
    else:
        with store.writing(RECIPES, key) as draft:
            write_recipe(entry, draft)


class StoredRing(Ring):
    """The ring in memory, with the store behind it. `get` and `entries` see only memory; `recall` reads the disk too.

    Args:
        busy: Whether someone is waiting for the model, so that writing should wait.
    """

    def __init__(self, budget_bytes: int, store: Store, busy: Callable[[], bool]) -> None:
        super().__init__(budget_bytes)
        self._store, self._busy = store, busy
        self._unwritten: list[str] = []
        self._writer: threading.Thread | None = None
        self._queue_lock = threading.Lock()
        self._reading_lock = threading.Lock()
        self._closing = threading.Event()
        self._warned = False

    def put(self, key: str, recording: Recording) -> None:
        """A disk that refuses costs only the copy on it."""
        super().put(key, recording)
        try:
            put_recipe(self._store, key, Entry(recording.shape, recording.recipe, None))
        except FileError as error:
            self._warn(error)
            return
        self._write_later(key)

    def update(self, key: str) -> None:
        super().update(key)
        self._write_later(key)

    def _write_later(self, key: str) -> None:
        with self._queue_lock:
            self._unwritten.append(key)
            if self._writer is None and not self._closing.is_set():
                self._writer = threading.Thread(target=self._write_when_idle, name="rikugan-store", daemon=True)
                self._writer.start()

    def recipe(self, key: str) -> Entry | None:
        """What is in memory, or else the recipe on disk."""
        if (entry := self.get(key)) is None and (path := self._store.find(RECIPES, key)) is not None:
            with suppress(FileError):
                return read_recipe(path)
        return entry

    def recall(self, key: str, attach: Callable[[Recording], Recording]) -> Entry | None:
        """The recording if it is in memory or on disk, or else its recipe. `attach` gives one from disk its model."""
        with self._reading_lock, suppress(FileError):
            entry = self.recipe(key)
            if (entry is None or entry.recording is None) and (path := self._store.find(RECORDINGS, key)) is not None:
                recording = Recording.load(path)
                if entry is None or _is_of(entry, recording):  # an id may have been used again since
                    super().put(key, attach(recording))
                    return Entry(recording.shape, recording.recipe, recording)
        return entry

    def close(self) -> None:
        """Write what is left, for a few seconds at most."""
        self._closing.set()
        if (writer := self._writer) is not None:
            writer.join(_CLOSING_SECONDS)

    def _write_when_idle(self) -> None:
        while True:
            waiting = len(self._unwritten)
            if not self._closing.wait(_QUIET_SECONDS) and (self._busy() or waiting != len(self._unwritten)):
                continue
            while self._unwritten and (self._closing.is_set() or not self._busy()):
                self._write(self._unwritten.pop())
            with self._queue_lock:
                if not self._unwritten:
                    self._writer = None
                    return

    def _write(self, key: str) -> None:
        try:
            entry, reserve = self.get(key), int(self._store.budget_bytes * _SHARE_FOR_RESULTS)
            if entry is None or entry.recording is None:
                return
            recording = _safe_to_save(entry.recording)
            plan = recording.save_plan(lean=True)
            lean = not (recording.attached and plan.whole_bytes <= _SMALL_BYTES and entry.shape.dtype not in HALVES)
            if self._store.make_room((plan.n_bytes if lean else plan.whole_bytes) + reserve):
                with self._store.writing(RECORDINGS, key) as draft:
                    recording.save(draft, lean=lean)
        except DetachedError:  # its model was unloaded meanwhile
            self._unwritten.append(key)
        except Exception as error:  # its recipe is there, and nobody is waiting for an answer
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            log.warning("A recording could not be kept on disk, so it may not outlive this server. %s", error)
        self._warned = True


def _safe_to_save(recording: Recording) -> Recording:
    """Saving reads weights. A model that a script owns may be training, so its recording is saved as it stands."""
    source = recording.source
    if source is None or (source.binding.watch.private and source.confirmed):
        return recording
    _ = recording.tokens, recording.text, recording.continuation
    bare = copy(recording)
    bare.source = None
    return bare


def _is_of(entry: Entry, recording: Recording) -> bool:
    (wanted, values), (found, held) = entry.recipe.pack(), recording.recipe.pack()
    same_values = values.keys() == held.keys() and all(value.cpu().equal(held[name]) for name, value in values.items())
    return entry.shape.fingerprint == recording.shape.fingerprint and wanted == found and same_values
