"""The thread on which the model works, one job at a time, so that the event loop always answers."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rikugan.core.errors import CancelledError, RikuganError
from rikugan.recording.recording import Recording
from rikugan.server.chat.transcripts import Transcript
from rikugan.server.errors import BusyError, log
from rikugan.server.messages import InferenceState
from rikugan.server.settings import MOST_QUEUED_JOBS


class Task:
    """One job. The worker writes its fields and calls `announce`; the event loop reads them."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.cancel = threading.Event()
        self.finished = False
        self.error: Exception | None = None
        self.recording: Recording | None = None
        self.transcripts: list[Transcript] = []
        """For a chat: what is read from the recording as it grows."""
        self._loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        """Set at the next announcement. Take it before reading the fields, so that no change is missed."""

    def announce(self) -> None:
        def wake() -> None:
            woken, self.changed = self.changed, asyncio.Event()
            woken.set()

        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(wake)

    def state(self, *, over: bool = True) -> InferenceState:
        recording = self.recording
        stop_reason = None if recording is None else recording.stop_reason
        cancelled = isinstance(self.error, CancelledError) or stop_reason == "cancelled"
        return InferenceState(
            state="running" if not over else "cancelled" if cancelled else "failed" if self.error else "complete",
            recording=self.key,
            n_frames=0 if recording is None else recording.n_frames,
            stop_reason=stop_reason,
            error=None if self.error is None else str(self.error),
        )

    async def wait(self) -> None:
        """Until the job ends. Raises what it raised."""
        while not self.finished:
            await self.changed.wait()
        if self.error is not None:
            raise self.error


class Worker:
    def __init__(self, name: str = "rikugan-model") -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.tasks: dict[str, Task] = {}
        """Those that are waiting or running."""

    def submit(self, task: Task, work: Callable[[], None], settle: Callable[[], None] | None = None) -> Task:
        """`settle` runs afterwards, also if the work failed or never started."""
        if len(self.tasks) >= MOST_QUEUED_JOBS:
            raise BusyError(
                f"{MOST_QUEUED_JOBS} jobs are waiting already. Cancel some, or try again when they are done."
            )
        self.tasks[task.key] = task
        self._thread.submit(self._perform, task, work, settle)
        return task

    def cancel(self, key: str | None = None) -> None:
        for task in list(self.tasks.values()):
            if key in (None, task.key):
                task.cancel.set()

    def drain(self) -> None:
        """Returns once every job that is waiting now has ended."""
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _perform(self, task: Task, work: Callable[[], None], settle: Callable[[], None] | None) -> None:
        try:
            if task.cancel.is_set():
                raise CancelledError("The job was cancelled before it started.")
            work()
        except Exception as error:
            if not isinstance(error, RikuganError):
                log.exception("A job failed")
            error.__cause__ = error.__context__ = None  # their frames and its own would keep the model alive
            task.error = error.with_traceback(None)
        finally:
            if settle is not None:
                settle()
            task.finished = True
            self.tasks.pop(task.key, None)
            task.announce()
