"""Corpus jobs on one model. A lane's thread holds the model only for its passes, so Explore and Chat go on."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from rikugan.core.errors import ArgumentError, CancelledError
from rikugan.core.progress import Progress
from rikugan.data.corpus import Corpus
from rikugan.data.sampled import SampledCorpus, Written
from rikugan.engine.runs import Cancel
from rikugan.server import corpora
from rikugan.server.common_messages import CorpusChoice, JobUpdate
from rikugan.server.errors import NotFoundError
from rikugan.server.jobs.worker import Task, Worker
from rikugan.server.kept import Kept

Lane = Literal["measure", "prune", "index"]
_SECONDS_BETWEEN_UPDATES = 0.15
_MOST_EXPORTS = 16


class SideRun:
    def __init__(self, key: str | None, message: type[JobUpdate]) -> None:
        self.task = Task(key or secrets.token_hex(6))
        self.result: Any = None
        self._message, self._progress, self._reported = message, Progress(0, None, "waiting"), 0.0

    def report(self, progress: Progress) -> None:
        before, self._progress = self._progress, progress
        if not before.done or not progress.done or time.monotonic() - self._reported > _SECONDS_BETWEEN_UPDATES:
            self._reported = time.monotonic()
            self.task.announce()

    def update(self, request: int | None, *, final: bool) -> JobUpdate:
        done, total, detail, _ = self._progress
        return self._message(
            request=request,
            id=self.task.key,
            done=done,
            total=total,
            detail=detail,
            result=self.result if final else None,
            final=final,
            cancelled=isinstance(self.task.error, CancelledError),
        )


class SideJobs:
    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self._lanes = {lane: Worker(f"rikugan-{lane}") for lane in get_args(Lane)}
        self._written = Written()
        self.exports = Kept[str, SideRun](_MOST_EXPORTS)

    def submit(self, run: SideRun, lane: Lane, corpus: CorpusChoice, work: Callable[[], Any]) -> SideRun:
        if any(run.task.key in worker.tasks for worker in self._lanes.values()):
            raise ArgumentError(f"A job called {run.task.key} is running already. Choose another id, or leave it out.")

        def perform() -> None:
            run.report(Progress(0, None, "sampling text" if corpus.source == corpora.SAMPLED else "reading"))
            run.result = work()

        self._lanes[lane].submit(run.task, perform)
        return run

    def export(self, key: str) -> SideRun:
        if (run := self.exports.get(key)) is None:
            raise NotFoundError(f"This server knows of no export {key}. It may have restarted: look for the folder.")
        return run

    def corpus(self, choice: CorpusChoice, cancel: Cancel) -> Corpus:
        if choice.source == corpora.SAMPLED:
            return SampledCorpus(choice.windows, choice.window, choice.skip, cancel, self._written)
        return Corpus(corpora.path_of(choice.source, self.folders), choice.window, choice.windows, skip=choice.skip)

    def cancel(self, key: str | None = None) -> None:
        for worker in self._lanes.values():
            worker.cancel(key)

    def stop(self) -> None:
        """Returns once no job holds the model."""
        self.cancel()
        for worker in self._lanes.values():
            worker.drain()
        self._written.clear()
