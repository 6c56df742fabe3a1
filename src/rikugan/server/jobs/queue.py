"""The lanes in which jobs run, a thread for each, so that the event loop always answers.

A job holds its model only for a pass at a time, so the jobs of different lanes take turns on it. While
there is a job in the lanes `model` or `why`, for which a user waits, the others take few turns.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

from rikugan.core.errors import ArgumentError
from rikugan.core.memory import leaving_no_pages
from rikugan.model.identity.lock import work_in_background
from rikugan.server.errors import BusyError
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.messages import Lane
from rikugan.server.jobs.records import JobRecords
from rikugan.server.settings import MOST_QUEUED_JOBS
from rikugan.store.artifacts import Store

T = TypeVar("T")
_AWAITED = ("model", "why")


class _Waiting(NamedTuple):
    work: Callable[[], Any]
    settle: Callable[[], None] | None
    recorded: Future[None] | None


class JobQueue:
    def __init__(self, store: Store) -> None:
        self.records = JobRecords(store)
        self._nobody_waits = threading.Event()
        self._nobody_waits.set()
        self._lanes = {lane: self._thread_for(lane) for lane in get_args(Lane)}
        self._lock = threading.Lock()
        self._active: dict[str, Job[Any]] = {}
        self._waiting: dict[Job[Any], _Waiting] = {}
        self._closing = False

    def _thread_for(self, lane: Lane) -> ThreadPoolExecutor:
        giving_way = None if lane in (*_AWAITED, "load") else partial(work_in_background, self._nobody_waits)
        return ThreadPoolExecutor(1, f"rikugan-{lane}", initializer=giving_way)

    def active(self) -> list[Job[Any]]:
        """Those that are waiting or running, oldest first."""
        with self._lock:
            return list(self._active.values())

    def get(self, key: str) -> Job[Any] | None:
        """A job that is waiting or running."""
        return self._active.get(key)

    def submit(self, job: Job[T], work: Callable[[], T], settle: Callable[[], None] | None = None) -> Job[T]:
        """What `work` returns is the job's result. `settle` runs afterwards, also if it failed or never started."""
        with self._lock:
            if job.id in self._active:
                raise ArgumentError(f"A job called {job.id} is running already. Choose another id, or leave it out.")
            if sum(other.lane == job.lane for other in self._active.values()) >= MOST_QUEUED_JOBS:
                raise BusyError(
                    f"{MOST_QUEUED_JOBS} jobs are waiting already. Cancel some, or try again when they are done."
                )
            recorded = None if job.request is None else self.records.begin(job)
            self._active[job.id], self._waiting[job] = job, _Waiting(work, settle, recorded)
            if job.lane in _AWAITED:
                self._nobody_waits.clear()
        self._lanes[job.lane].submit(self._perform, job)
        job.announce()
        return job

    def answer(self, job: Job[T], result: T) -> Job[T]:
        """A job whose result is known already, which waits for no other."""
        self._perform(self.submit(job, lambda: result))
        return job

    def cancel(self, key: str | None = None) -> None:
        """One job, or all of them. One that has not started ends at once."""
        self._cancel([job for job in self.active() if key in (None, job.id)])

    def stop(self, model: str | None = None) -> None:
        """Cancel the jobs of one model, by default of any, and return once they have let go of it."""
        jobs = [job for job in self.active() if job.model is not None and model in (None, job.model, job.beside)]
        self._cancel(jobs)
        for job in jobs:
            job.join()

    def close(self) -> None:
        self._closing = True
        self.cancel()
        for lane in self._lanes.values():
            lane.shutdown(wait=False, cancel_futures=True)

    def _cancel(self, jobs: list[Job[Any]]) -> None:
        for job in jobs:  # all of them first, or the next in a lane could start
            job.cancel.set()
        for job in jobs:
            self._perform(job)

    def _perform(self, job: Job[Any]) -> None:
        """Whoever comes first, its lane or a cancel, takes the work."""
        if (waiting := self._waiting.pop(job, None)) is None:
            return
        if waiting.recorded is not None:
            wait([waiting.recorded])
        with leaving_no_pages():
            job.perform(waiting.work)
        try:
            if waiting.settle is not None:
                waiting.settle()
        except Exception as error:
            job.fail(error)
        if waiting.recorded is not None:
            self.records.end(job, interrupted=self._closing)
        del waiting  # its closures hold the model
        with self._lock:
            del self._active[job.id]
            if not any(other.lane in _AWAITED for other in self._active.values()):
                self._nobody_waits.set()
            job.end()
