"""An executor runs the map of a job, in this process or on a Dask cluster. The merge is always here, in order.

The work is a function of (worker, shard) that can be pickled and returns tensors on the CPU. It may hold the binding,
which on a cluster is then each worker's own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from rikugan.core.progress import stop_if_cancelled
from rikugan.jobs.checkpoints import CorpusCursor, skip_finished
from rikugan.model.binding.binding import Binding

Item = TypeVar("Item")
Part = TypeVar("Part")
State = TypeVar("State")
Within = Callable[..., None]


def _unheard(*news: Any) -> None:
    pass


@dataclass(frozen=True)
class TaskContext:
    binding: Binding
    cancel: threading.Event | None = None
    within: Within = _unheard
    """To be told how much of a long shard is done. Only this process hears it."""


class Shard(NamedTuple):
    windows: Sequence[Sequence[int]]
    first: int
    """How many windows of the corpus come before."""
    hint: Any = None


class Executor:
    """This process alone."""

    def __init__(self, binding: Binding, cancel: threading.Event | None = None) -> None:
        self.binding, self.cancel = binding, cancel

    def n_workers(self) -> int:
        return 1

    def map(
        self, work: Callable[[TaskContext, Item], Part], shards: Iterable[Item], within: Within = _unheard
    ) -> Generator[tuple[Item, Part]]:
        """Each shard with its result, in order."""
        worker = TaskContext(self.binding, self.cancel, within)
        for shard in shards:
            stop_if_cancelled(self.cancel)
            yield shard, work(worker, shard)

    def map_reduce(
        self,
        windows: Iterable[Sequence[int]],
        work: Callable[[TaskContext, Shard], Part],
        merge: Callable[[State, Part], State],
        state: State,
        cursor: CorpusCursor,
        *,
        tokens: int = 1,
        hint: Callable[[], Any] = lambda: None,
        within: Within = _unheard,
    ) -> Iterator[tuple[State, CorpusCursor]]:
        """The state after each shard. The windows that `cursor` counts are in `state` already, and only checked.

        A shard ends once it has so many `tokens`, or sooner where a worker would otherwise get none.
        A `hint` goes with each shard to save it work. On a cluster it is some shards old, so no result may rest on it.
        """
        remaining = skip_finished(windows, cursor, self.cancel)

        def shards(first: int) -> Iterator[Shard]:
            n_workers = self.n_workers()
            opening = list(islice(_cut(remaining, tokens), n_workers))
            if len(opening) < n_workers:
                few = list(chain(*opening))
                opening = [few[len(few) * n // n_workers : len(few) * (n + 1) // n_workers] for n in range(n_workers)]
            for some in chain(filter(None, opening), _cut(remaining, tokens)):
                yield Shard(some, first, hint())
                first += len(some)

        with closing(self.map(work, shards(cursor.shards), within)) as results:
            for shard, part in results:
                state = merge(state, part)
                for window in shard.windows:
                    cursor = cursor.with_window(window)
                yield state, cursor


def _cut(windows: Iterator[Sequence[int]], tokens: int) -> Iterator[list[Sequence[int]]]:
    shard, size = [], 0
    for window in windows:
        shard.append(window)
        if (size := size + len(window)) >= tokens:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard
