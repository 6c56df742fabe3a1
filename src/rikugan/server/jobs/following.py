"""Telling one client how a job is going, until it ends."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from rikugan.methods.lenses.transcripts import Transcript
from rikugan.recording.recording import Recording
from rikugan.server.errors import NoModelError
from rikugan.server.jobs import service
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.messages import JobStatus
from rikugan.server.messages import FollowWords
from rikugan.server.models.held import HeldModel
from rikugan.server.session import Session
from rikugan.server.transport.channel import Channel
from rikugan.views import wire
from rikugan.views.batches import render
from rikugan.views.schema import ViewQuery

_COLUMNS_PER_MESSAGE = 32


class Follower:
    def __init__(self, channel: Channel, session: Session) -> None:
        self._channel, self._session = channel, session

    async def levels(self, job: Job[Recording], request: int | None) -> None:
        """Each batch holds the positions since the one before, so a slow client gets fewer, larger ones."""
        sent = 0
        while True:
            changed, finished, recording = job.changed, job.finished, job.result
            ending = recording is not None and (recording.stop_reason is not None or recording.recipe.sampling is None)
            if recording is not None and (finished or (recording.n_positions > sent and not ending)):
                start = min(sent, recording.n_positions - 1)
                await self.heat(job.id, recording, start, request, final=finished and job.error is None)
                sent = recording.n_positions
            if finished:
                return await job.wait()
            await changed.wait()

    async def reply(self, asked: FollowWords) -> None:
        """The words of any recording. Without its model, those that were stored."""
        session, key = self._session, self._session.resolve(asked.recording, asked.model)
        try:
            held = await session.model_for(asked.model, key)
            await self.words(held, session.making(key), held.lenses.transcripts(key, asked.lenses), asked.request)
        except NoModelError:
            stored = await session.stored_words(key, asked.lenses)
            if not stored:
                raise
            for words in stored:
                words.request, words.final = asked.request, words is stored[-1]
                await self._channel.tell(words)

    async def words(
        self, held: HeldModel, job: Job[Recording] | None, transcripts: list[Transcript], request: int | None
    ) -> None:
        """Each lens's new columns as they come. Its last message says why the generation stopped."""
        session, sent = self._session, dict.fromkeys((each.reader for each in transcripts), 0)

        async def send(transcript: Transcript, rec: Recording, *, ending: bool) -> None:
            start = sent[transcript.reader]
            stop = sent[transcript.reader] = min(len(transcript.columns), start + _COLUMNS_PER_MESSAGE)
            words = transcript.message(rec, start, stop)
            words.request, words.final = request, ending and transcript is transcripts[-1]
            await self._channel.tell(words)

        while True:
            changed, finished = job and job.changed, job is None or job.finished
            rec = await session.readable(held, transcripts[0].key) if job is None else job.result
            stopped = job is not None and job.cancel.is_set()
            if stopped and finished and rec is not None:
                transcripts = [await session.compute(partial(each.given_up, rec)) for each in transcripts]
            behind = False
            for transcript in transcripts if rec is not None else ():
                assert rec is not None
                ours = not transcript.driven and (finished or not stopped)
                if ours and (finished or transcript.is_due(rec)):
                    await session.compute(partial(transcript.read_some, rec))
                if sent[transcript.reader] < len(transcript.columns):
                    await send(transcript, rec, ending=False)
                unread = ours and (transcript.missing(rec) if finished else transcript.is_due(rec))
                behind = behind or bool(unread) or sent[transcript.reader] < len(transcript.columns)
            if finished and not behind:
                break
            if changed is not None and not behind:
                await changed.wait()
        if job is not None:
            await job.wait()
        assert rec is not None
        for transcript in transcripts:
            await asyncio.to_thread(transcript.store, rec)
            await send(transcript, rec, ending=True)

    async def progress(self, job: Job[Any], request: int | None) -> None:
        """A slow client skips updates, and never misses the last."""
        sent = None
        while True:
            changed, status, result = job.changed, job.status(), job.result
            ended = status.state not in ("queued", "running")
            status, sent = await service.described(status, result if ended or result is not sent else None), result
            await self._tell(status, request)
            if ended:
                return
            await changed.wait()

    async def job(self, key: str, request: int | None) -> None:
        if (job := self._session.jobs.get(key)) is not None:
            await self.progress(job, request)
        else:
            await self._tell(await service.status_of(self._session, key), request)

    async def _tell(self, status: JobStatus, request: int | None) -> None:
        await self._channel.tell(status.model_copy(update={"request": request}))

    async def heat(self, key: str, recording: Recording, start: int, request: int | None, *, final: bool) -> None:
        def encode() -> bytes:
            batch = render(key, recording, ViewQuery(view="heat", start=start))
            batch.header.request, batch.header.final = request, final
            return wire.payload(batch)

        await self._channel.send_batch(lambda: self._session.compute(encode))
