"""One piece of the server's work, of whatever kind. Its lane's thread writes the fields; the event loop reads them."""

from __future__ import annotations

import asyncio
import secrets
import threading
import time
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from rikugan.core.errors import CancelledError
from rikugan.core.progress import Progress
from rikugan.server.errors import problem
from rikugan.server.jobs.messages import JobKind, JobState, JobStatus, Lane
from rikugan.server.messages import JobRequest, Problem

T = TypeVar("T")
_SECONDS_BETWEEN_UPDATES = 0.15
_SECONDS_BETWEEN_BROADCASTS = 0.4
_SHARE_FOR_DRAWING = 0.1
CHECKPOINTED = ("index", "fit", "probe", "repair")


class Job(Generic[T]):
    """Create it on the event loop. Give `report` and `cancel` to the library call that does the work.

    Args:
        key: The job's id. By default its request's, or else a random one.
        beside: The handle of a second model that it reads. Unloading either cancels it.
        request: What a client asked for. A job that has one is recorded, and can be asked about after a restart.
        on_change: Called at each announcement, for a job that every client is shown.
    """

    def __init__(
        self,
        kind: JobKind,
        lane: Lane,
        *,
        key: str | None = None,
        model: str | None = None,
        beside: str | None = None,
        subject: str = "",
        request: JobRequest | None = None,
        on_change: Callable[[], None] | None = None,
    ) -> None:
        self.id = key or (request and request.id) or secrets.token_hex(6)
        self.kind: JobKind = kind
        self.lane: Lane = lane
        self.model, self.beside, self.subject, self.request = model, beside, subject, request
        self.state: JobState = "queued"
        self.progress = Progress(0, None, "waiting")
        self.result: T | None = None
        """So far, and in the end the whole."""
        self.error: Exception | None = None
        self.cut_short = False
        """Set by work that obeys `cancel` without raising, as a generation does."""
        self.cancel = threading.Event()
        self.changed = asyncio.Event()
        """Set at the next announcement. Take it before reading the fields, so that no change is missed."""
        self._ended = threading.Event()
        self._on_change = on_change
        self._interval = _SECONDS_BETWEEN_UPDATES if on_change is None else _SECONDS_BETWEEN_BROADCASTS
        self._loop = asyncio.get_running_loop()
        self._problem: Problem | None = None
        self._started = self._reported = time.monotonic()
        self._draw_after = 0.0
        self._first_step: tuple[float, Progress] | None = None

    @property
    def finished(self) -> bool:
        """True only once what it made is stored."""
        return self._ended.is_set()

    def report(self, progress: Progress) -> None:
        """Summing up a large sweep takes time, so the larger it is, the less often that is done."""
        before, self.progress, now = self.progress, progress, time.monotonic()
        if not before.done or progress.total != before.total or progress.done < before.done:
            self._first_step = (now, progress._replace(partial=None))
        if before.done and progress.done and now - self._reported < self._interval:
            return
        if progress.partial is not None and now > self._draw_after:
            self.result = progress.partial()  # type: ignore[assignment]
            self._draw_after = now + (time.monotonic() - now) / _SHARE_FOR_DRAWING
        self._reported = now
        self.announce()

    def announce(self) -> None:
        def wake() -> None:
            woken, self.changed = self.changed, asyncio.Event()
            woken.set()

        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(wake)
        if self._on_change is not None:
            self._on_change()

    def perform(self, work: Callable[[], T]) -> None:
        """Do the work, unless the job was cancelled first, and note how it went."""
        self._started = time.monotonic()
        try:
            if self.cancel.is_set():
                raise CancelledError("The job was cancelled before it started.")
            self.state, self.progress = "running", self.progress._replace(detail="")
            self.announce()
            try:
                self.result = work()
            except CancelledError:
                if self.progress.partial is not None:
                    self.result = self.progress.partial()  # type: ignore[assignment]
                raise
        except Exception as error:
            self.fail(error)
        self.progress, self._reported = self.progress._replace(partial=None), time.monotonic()

    def fail(self, error: Exception) -> None:
        self._problem = problem(error)
        error.__cause__ = error.__context__ = None  # their frames and its own would keep the model alive
        self.error = error.with_traceback(None)

    @property
    def outcome(self) -> Literal["complete", "cancelled", "failed"]:
        """The state that it ends in."""
        if self.cut_short or isinstance(self.error, CancelledError):
            return "cancelled"
        return "complete" if self.error is None else "failed"

    def end(self) -> None:
        self.state = self.outcome
        self._ended.set()
        self.announce()

    def status(self, state: JobState | None = None) -> JobStatus:
        """Without the result."""
        state, (done, total, detail, _) = state or self.state, self.progress
        failure = self._problem if state == "failed" else None
        return JobStatus(
            id=self.id,
            kind=self.kind,
            lane=self.lane,
            model=self.model,
            subject=self.subject,
            state=state,
            done=done,
            total=total,
            detail=detail,
            seconds=max(0.0, self._reported - self._started),
            seconds_left=self._seconds_left() if state == "running" else None,
            error=None if failure is None else failure.detail,
            error_code=None if failure is None else failure.code,
            remedy=None if failure is None else failure.remedy,
            resumable=self.kind in CHECKPOINTED and state in ("cancelled", "failed"),
        )

    def _seconds_left(self) -> float | None:
        """At the pace since this stage's first step, so that what a checkpoint held doesn't count."""
        if self._first_step is None or self.progress.total is None:
            return None
        since, first = self._first_step
        if (gained := self.progress.done - first.done) <= 0:
            return None
        return max(0.0, (self._reported - since) / gained * (self.progress.total - self.progress.done))

    async def wait(self) -> None:
        """Until the job ends. Raises what it raised."""
        while not self.finished:
            await self.changed.wait()
        if self.error is not None:
            raise self.error

    def join(self) -> None:
        """Block a thread until the job ends."""
        self._ended.wait()
