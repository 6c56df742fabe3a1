"""A job is a map over shards and a merge, in order. Its state after any shard is enough to go on from.

A ledger counts the windows and digests their tokens, so a resumed job proves that it reads the same corpus.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rikugan.core.errors import ArgumentError
from rikugan.core.progress import stop_if_cancelled


class OtherCorpusError(ArgumentError):
    """A job can't resume, since its corpus has changed."""


@dataclass(frozen=True)
class Ledger:
    shards: int = 0
    """How many windows are done. Files have it under this name."""
    digest: str = ""

    def with_window(self, window: Sequence[int]) -> Ledger:
        chained = f"{self.digest}{[list(window)]}"
        return Ledger(self.shards + 1, hashlib.sha256(chained.encode()).hexdigest()[:24])


def skip_finished(
    windows: Iterable[Sequence[int]], ledger: Ledger, cancel: threading.Event | None
) -> Iterator[Sequence[int]]:
    """The windows after those that `ledger` counts, which must be the very ones that it digested."""
    remaining, seen = iter(windows), Ledger()
    for window in islice(remaining, ledger.shards):
        stop_if_cancelled(cancel)
        seen = seen.with_window(window)
    if seen.shards < ledger.shards:
        raise OtherCorpusError(
            f"The saved work covers {ledger.shards} windows already, and this corpus has only {seen.shards}. "
            "Give the same corpus or a longer one, or choose another file to save to."
        )
    if seen != ledger:
        raise OtherCorpusError(
            f"The saved work covers {ledger.shards} windows of a corpus that this one doesn't start with, so it can't "
            "go on from there. Give the same corpus and window, or choose another file to save to."
        )
    return remaining
