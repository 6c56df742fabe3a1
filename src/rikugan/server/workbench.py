"""What the server owns: the model, the recordings by id, and the jobs that make them."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rikugan.api import Prober
from rikugan.core.errors import ArgumentError, CancelledError, EditError
from rikugan.engine import runs
from rikugan.model.inputs.chat import thinking_choices
from rikugan.recording.recording import Recording
from rikugan.recording.ring import Ring
from rikugan.server.chat.transcripts import Transcript
from rikugan.server.errors import NotFoundError
from rikugan.server.explore import requests
from rikugan.server.jobs.worker import Task, Worker
from rikugan.server.messages import Chat, CheckedRow, Control, InferenceState, Job, Run, Spoken, Status
from rikugan.server.models.host import ModelHost
from rikugan.server.probe.service import Probes
from rikugan.server.settings import Settings
from rikugan.server.uploads import ImageStore
from rikugan.views.chat_schema import ThinkingChoice
from rikugan.views.info import model_info

T = TypeVar("T")


class Workbench:
    """Create and use it on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ring = Ring(settings.ring_bytes)
        self.worker = Worker()
        self.host = ModelHost(settings, self.worker, self.ring, self.announce)
        self.images = ImageStore()
        self.probes = Probes(self.host, self.worker, self.images)
        self.watchers: set[asyncio.Event] = set()
        """Each is set whenever the status changes."""
        self.frame_times: dict[str, list[float]] = {}
        self.state = InferenceState(state="idle")
        """Of the job that was asked for last."""
        self._latest: tuple[str | None, str | None] = (None, None)
        self._loop = asyncio.get_running_loop()
        self._viewer = ThreadPoolExecutor(1, thread_name_prefix="rikugan-views")

    def close(self) -> None:
        self.host.close()
        self.worker.close()
        self._viewer.shutdown(wait=False, cancel_futures=True)

    def cancel(self, key: str | None) -> None:
        """One job, or all of them."""
        self.worker.cancel(key)
        self.host.side.cancel(key)

    async def compute(self, work: Callable[[], T]) -> T:
        """Views have a thread of their own, so that scrubbing goes on during a generation or a download."""
        return await self._loop.run_in_executor(self._viewer, work)

    def status(self, request: int | None = None) -> Status:
        prober, report, lenses = self.host.prober, self.host.check, self.host.lenses
        thinking = {} if prober is None else thinking_choices(prober.binding)
        return Status(
            request=request,
            model=None if prober is None else model_info(prober.shape),
            device=None if prober is None else str(prober.binding.device),
            chat=bool(prober and prober.binding.chat_template_owner is not None),
            thinking=[ThinkingChoice(name=name, template_options=options) for name, options in thinking.items()],
            tiling=bool(prober and prober.binding.spec.tiling),
            check=None if prober is None or report is None else [CheckedRow(**vars(row)) for row in report],
            loading=self.host.loading,
            load_error=self.host.load_error,
            opening=self.host.opening,
            latest=self.latest,
            lenses=[] if lenses is None else lenses.infos,
            published_lens=lenses is not None and lenses.can_fetch,
            lens_problem=None if lenses is None else lenses.problem,
            fit=None if lenses is None else lenses.fit,
        )

    @property
    def latest(self) -> str | None:
        """The newest recording that a client asked for on this model, or else its opening run."""
        key, opening_then = self._latest
        return key if key is not None and opening_then == self.host.opening else self.host.opening

    def resolve(self, key: str | None) -> str:
        key = key or self.latest
        if key is None:
            self.host.require()
            raise NotFoundError("Nothing has been recorded yet. Run a prompt first.")
        return key

    async def recording(self, key: str | None) -> Recording:
        """A recording as it now stands. One that was evicted is run again from its recipe."""
        key = self.resolve(key)
        while (task := self.worker.tasks.get(key)) is not None:
            if task.recording is not None:
                return task.recording
            await task.changed.wait()
        entry = self.ring.get(key)
        if entry is None:
            raise NotFoundError(f"This server has no recording {key}. It may have restarted: run the prompt again.")
        if entry.recording is not None:
            return entry.recording
        prober, task = self.host.require(), Task(key)
        entry.shape.require_same_model(prober.shape)
        self._submit(task, (runs.rerun(prober.binding, entry.recipe, None, None, task.cancel) for _ in range(1)))
        await task.wait()
        assert task.recording is not None
        return task.recording

    async def readable(self, key: str | None) -> Recording:
        """A recording of the loaded model."""
        return self.host.require().attach(await self.recording(key))

    async def _prepare(self, prober: Prober, job: Job, task: Task) -> Iterator[Recording]:
        plan = job.plan if isinstance(job, Run | Chat) else None
        planned = [] if plan is None else await self.host.require_pruner().edits(plan, task.key)
        if not isinstance(job, Spoken):
            parent = None if isinstance(job, Run) else await self.recording(job.recording)
            return await asyncio.to_thread(
                requests.prepare, prober, job, parent, planned, self.host, self.images, task.cancel
            )
        lenses = self.host.require_lenses()
        task.transcripts = [Transcript(task.key, reader, driven=True) for reader in lenses.readers(job.lenses)]
        if isinstance(job, Chat):
            entry = self.ring.get(job.after or "")
            earlier = entry.recording if entry and entry.shape.fingerprint == prober.shape.fingerprint else None
            parents = [earlier] if earlier is not None and earlier.attached else []
        else:
            keys = [job.original, job.recording] if isinstance(job, Control) else [job.recording]
            parents = [await self.readable(key) for key in keys]
        return await asyncio.to_thread(requests.prepare_spoken, prober, job, parents, planned, self.host, task.cancel)

    async def start(self, job: Job) -> Task:
        prober, task = self.host.require(), Task(job.id or secrets.token_hex(6))
        states = await self._prepare(prober, job, task)
        if task.key in self.worker.tasks or self.ring.get(task.key) is not None:
            raise ArgumentError(f"There is a recording {task.key} already. Choose another id, or leave it out.")
        if prober is not self.host.prober:
            raise CancelledError("The model was changed before the job started.")
        before, self.state = self.state, InferenceState(state="running", recording=task.key)
        try:
            return self._submit(task, states, asked=True)
        except Exception:
            self.state = before
            raise

    def _submit(self, task: Task, states: Iterator[Recording], *, asked: bool = False) -> Task:
        prober, times = self.host.prober, list[float]()

        def work() -> None:
            if prober is not self.host.prober:
                raise CancelledError("The model was changed before the job started.")
            try:
                for recording in states:
                    recording.predictions()  # now, while the logits that the model just computed are at hand
                    times.extend([time.time()] * (recording.n_frames - len(times)))
                    task.recording = recording
                    if asked:
                        self.frame_times[task.key] = times
                        self._latest = (task.key, self.host.opening)
                    self._report(task, over=False)
                    if not task.transcripts:  # a chat has news only when words were read, and waking costs it time
                        task.announce()
                    while not task.cancel.is_set() and (due := [t for t in task.transcripts if t.is_due(recording)]):
                        for transcript in due:
                            transcript.read_some(recording)
                        task.announce()
            except EditError as error:
                task.recording, error.recording = error.recording or task.recording, None
                raise

        def settle() -> None:
            for transcript in task.transcripts:
                transcript.driven = False
            if task.recording is not None:
                self.ring.put(task.key, task.recording)
            for forgotten in self.frame_times.keys() - self.ring.entries().keys():
                del self.frame_times[forgotten]
            self._report(task, over=True)

        self.worker.submit(task, work, settle)
        if task.transcripts:
            self.host.require_lenses().keep(task.transcripts)
        return task

    def _report(self, task: Task, *, over: bool) -> None:
        if self.state.recording == task.key:
            self.state = task.state(over=over)

    def announce(self) -> None:
        """Tell every client the status. Any thread may call this."""

        def wake() -> None:
            for watcher in self.watchers:
                watcher.set()

        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(wake)
