"""A job is a map over shards and a merge, in order. Its state after any shard is enough to go on from.

A lens fit, an index, a dictionary's training and a server's sweep each keep that state in a `Checkpoint`.
A cursor counts the windows and digests their tokens, so a resumed job proves that it reads the same corpus.
"""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rikugan.core.errors import ArgumentError, CancelledError, RikuganError
from rikugan.core.files import FileKind, PathLike, Reserved, reserved
from rikugan.core.progress import stop_if_cancelled

_WORK_PER_SAVE = 20
"""Between timed saves, a job works at least this many times as long as the last one took."""

Write = Callable[[Reserved], None]


class Checkpoint:
    """The file that a job goes on from, and when it is written. With no file, nothing is kept."""

    def __init__(self, file: Reserved | None, seconds: float) -> None:
        self.file = file
        self._seconds, self._due = seconds, time.monotonic() + seconds
        self._unsaved: Write | None = None

    @property
    def earlier(self) -> Path | None:
        """The file, if it holds work to go on from."""
        return self.file.path if self.file is not None and self.file.path.exists() else None

    def reached(self, write: Write) -> None:
        """A step is done. `write` saves the job: now if that is due, or else when it ends, however it ends."""
        self._unsaved = write
        if time.monotonic() >= self._due:
            self.save()

    def discard(self) -> None:
        """For a job that is done, and keeps what it made elsewhere."""
        self._unsaved = None
        if self.file is not None:
            self.file.path.unlink(missing_ok=True)

    def save(self, write: Write | None = None) -> None:
        """Write the file now: by default with the last step, unless it has that already."""
        write, self._unsaved, began = write or self._unsaved, None, time.monotonic()
        if write is not None and self.file is not None:
            write(self.file)
        if self._seconds:
            self._due = (now := time.monotonic()) + max(self._seconds, _WORK_PER_SAVE * (now - began))


@contextmanager
def checkpointing(path: PathLike | None, kind: FileKind | None, seconds: float) -> Iterator[Checkpoint]:
    """Keep other writers from `path` while a job saves to it every `seconds`, or with 0 after every step."""
    with nullcontext() if path is None else reserved(path, kind) as file:
        checkpoint = Checkpoint(file, seconds)
        try:
            yield checkpoint
        except Exception as error:
            if not isinstance(error, CancelledError):
                with suppress(RikuganError):  # the first error says more
                    checkpoint.save()
            raise
        finally:
            checkpoint.save()


class OtherCorpusError(ArgumentError):
    """A job can't resume, since its corpus has changed."""


@dataclass(frozen=True)
class CorpusCursor:
    shards: int = 0
    """How many windows are done. Files have it under this name."""
    digest: str = ""

    def with_window(self, window: Sequence[int]) -> CorpusCursor:
        chained = f"{self.digest}{[list(window)]}"
        return CorpusCursor(self.shards + 1, hashlib.sha256(chained.encode()).hexdigest()[:24])


def skip_finished(
    windows: Iterable[Sequence[int]], cursor: CorpusCursor, cancel: threading.Event | None
) -> Iterator[Sequence[int]]:
    """The windows after those that `cursor` counts, which must be the very ones that it digested."""
    remaining, seen = iter(windows), CorpusCursor()
    for window in islice(remaining, cursor.shards):
        stop_if_cancelled(cancel)
        seen = seen.with_window(window)
    if seen.shards < cursor.shards:
        raise OtherCorpusError(
            f"The saved work covers {cursor.shards} windows already, and this corpus has only {seen.shards}. "
            "Give the same corpus or a longer one, or choose another file to save to."
        )
    if seen != cursor:
        raise OtherCorpusError(
            f"The saved work covers {cursor.shards} windows of a corpus that this one doesn't start with, so it can't "
            "go on from there. Give the same corpus and window, or choose another file to save to."
        )
    return remaining
