"""Telling one client how a job is going, until it ends."""

from __future__ import annotations

from functools import partial

from rikugan.core.errors import CancelledError
from rikugan.recording.recording import Recording
from rikugan.server.chat.transcripts import Transcript
from rikugan.server.jobs.sidejobs import SideRun
from rikugan.server.jobs.worker import Task
from rikugan.server.probe.service import ProbeRun
from rikugan.server.transport.channel import Channel
from rikugan.server.workbench import Workbench
from rikugan.views import wire
from rikugan.views.batches import render
from rikugan.views.schema import ViewQuery

_COLUMNS_PER_MESSAGE = 32


class Follower:
    def __init__(self, channel: Channel, bench: Workbench) -> None:
        self._channel, self._bench = channel, bench

    async def task(self, task: Task, request: int | None) -> None:
        """Each batch holds the positions since the one before, so a slow client gets fewer, larger ones."""
        sent = 0
        while True:
            changed, finished, recording = task.changed, task.finished, task.recording
            ending = recording is not None and (recording.stop_reason is not None or recording.recipe.sampling is None)
            if recording is not None and (finished or (recording.n_positions > sent and not ending)):
                start = min(sent, recording.n_positions - 1)
                await self.heat(task.key, recording, start, request, final=finished and task.error is None)
                sent = recording.n_positions
            if finished:
                return await task.wait()
            await changed.wait()

    async def words(self, task: Task | None, transcripts: list[Transcript], request: int | None) -> None:
        """Each lens's new columns as they come. Its last message says why the generation stopped."""
        bench, sent = self._bench, dict.fromkeys(transcripts, 0)

        async def send(transcript: Transcript, rec: Recording, *, ending: bool) -> None:
            stop = min(len(transcript.columns), sent[transcript] + _COLUMNS_PER_MESSAGE)
            words = transcript.message(rec, sent[transcript], stop)
            words.request, words.final, sent[transcript] = request, ending and transcript is transcripts[-1], stop
            await self._channel.tell(words)

        while True:
            changed, finished = task and task.changed, task is None or task.finished
            rec = await bench.readable(transcripts[0].key) if task is None else task.recording
            behind = False
            for transcript in transcripts if rec is not None else ():
                assert rec is not None
                if not transcript.driven and (finished or transcript.is_due(rec)):
                    await bench.compute(partial(transcript.read_some, rec))
                if sent[transcript] < len(transcript.columns):
                    await send(transcript, rec, ending=False)
                unread = not transcript.driven and (transcript.missing(rec) if finished else transcript.is_due(rec))
                behind = behind or bool(unread) or sent[transcript] < len(transcript.columns)
            if finished and not behind:
                break
            if changed is not None and not behind:
                await changed.wait()
        if task is not None:
            await task.wait()
        assert rec is not None
        for transcript in transcripts:
            await send(transcript, rec, ending=True)

    async def probe(self, run: ProbeRun, request: int | None) -> None:
        """A slow client skips updates, and never misses the last."""
        sent = None
        while True:
            changed, finished, result = run.task.changed, run.task.finished, run.result
            if finished and not isinstance(run.task.error, CancelledError):
                await run.task.wait()
            fresh, sent = result if finished or result is not sent else None, result
            await self._channel.tell(await self._bench.compute(partial(run.update, request, fresh, final=finished)))
            if finished:
                return
            await changed.wait()

    async def side_job(self, run: SideRun, request: int | None) -> None:
        while not run.task.finished:
            changed = run.task.changed
            await self._channel.tell(run.update(request, final=False))
            await changed.wait()
        if not isinstance(run.task.error, CancelledError):
            await run.task.wait()
        await self._channel.tell(run.update(request, final=True))

    async def heat(self, key: str, recording: Recording, start: int, request: int | None, *, final: bool) -> None:
        def encode() -> bytes:
            batch = render(key, recording, ViewQuery(view="heat", start=start))
            batch.header.request, batch.header.final = request, final
            return wire.payload(batch)

        await self._channel.send_batch(lambda: self._bench.compute(encode))
