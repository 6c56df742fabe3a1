"""One WebSocket connection: each JSON command is answered by a task of its own, and binary messages acknowledge."""

from __future__ import annotations

import asyncio
import json
import struct
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from fastapi import WebSocket
from pydantic import TypeAdapter, ValidationError

from rikugan.server.errors import BusyError, MessageError, malformed, problem
from rikugan.server.jobs import service as jobs
from rikugan.server.jobs.following import Follower
from rikugan.server.messages import (
    AskStatus,
    Cancel,
    ClientMessage,
    Done,
    Follow,
    FollowJob,
    FollowWords,
    Spoken,
    StartJob,
    View,
)
from rikugan.server.session import Session
from rikugan.server.settings import MOST_BODY_BYTES, MOST_OPEN_REQUESTS
from rikugan.server.transport.channel import Channel, ChannelClosedError
from rikugan.server.transport.nesting import require_shallow_json
from rikugan.server.why.finding import why_named
from rikugan.views import wire
from rikugan.views.batches import render

_PARSER: TypeAdapter[ClientMessage] = TypeAdapter(ClientMessage)


class Connection:
    def __init__(self, socket: WebSocket, session: Session) -> None:
        self._socket = socket
        self._session = session
        self._channel = Channel(socket, session.settings.ack_timeout)
        self._follow = Follower(self._channel, session)
        self._open: set[asyncio.Task[None]] = set()
        self._newest: dict[str, View] = {}
        self._starting = asyncio.Lock()

    async def serve(self) -> None:
        """Until the client leaves. Its jobs go on, so that it can find their recordings when it comes back."""
        await self._socket.accept()
        changed = asyncio.Event()
        self._session.watchers.add(changed)
        duties = [
            asyncio.create_task(duty)
            for duty in (self._read(), self._push_status(changed), self._channel.closed.wait())
        ]
        try:
            await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._session.watchers.discard(changed)
            for role in ("viewed", "made"):
                self._session.ring.pin((self, role), ())
            for task in (*duties, *self._open):
                task.cancel()

    async def _push_status(self, changed: asyncio.Event) -> None:
        with suppress(ChannelClosedError):
            while await changed.wait():
                changed.clear()
                await self._channel.tell(self._session.status())

    async def _read(self) -> None:
        with suppress(ChannelClosedError):
            while (event := await self._socket.receive())["type"] == "websocket.receive":
                text, data = event.get("text"), event.get("bytes")
                try:
                    if text is not None:
                        self._accept(_parse(text))
                    elif len(data or b"") == 4:
                        self._channel.acknowledge(struct.unpack("<I", data or b"")[0])
                    else:
                        raise MessageError(
                            "A binary message must be a 4-byte acknowledgement. Send commands as JSON text."
                        )
                except (MessageError, BusyError) as error:
                    await self._channel.tell(problem(error, _request_number(text)))

    def _accept(self, message: ClientMessage) -> None:
        if len(self._open) >= MOST_OPEN_REQUESTS and not isinstance(message, Cancel):
            raise BusyError(f"This connection has {MOST_OPEN_REQUESTS} unanswered requests. Wait for some answers.")
        if isinstance(message, View):
            self._newest[message.slot or message.view] = message
        task = asyncio.create_task(self._guarded(self._answer(message), message.request))
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def _guarded(self, answer: Coroutine[Any, Any, None], request: int | None) -> None:
        with suppress(ChannelClosedError):
            try:
                await answer
            except ChannelClosedError:
                raise
            except Exception as error:
                await self._channel.tell(problem(error, request))

    async def _answer(self, message: ClientMessage) -> None:
        session = self._session
        if isinstance(message, AskStatus):
            await self._channel.tell(session.status(message.request))
        elif isinstance(message, Cancel):
            session.jobs.cancel(message.recording)
            async with self._starting:  # a job sent just before may still be on its way to the queue
                session.jobs.cancel(message.recording)
            await self._channel.tell(Done(type="cancelled", request=message.request))
        elif isinstance(message, View):
            await self._view(message)
        elif isinstance(message, Follow):
            self._show(key := session.resolve(message.recording, message.model))
            if (job := session.making(key)) is not None:
                await self._follow.levels(job, message.request)
            else:
                await self._follow.heat(key, await session.recording(key), 0, message.request, final=True)
        elif isinstance(message, StartJob):
            async with self._starting:
                started = await jobs.start(session, message.job)
            await self._follow.progress(started, message.request)
        elif isinstance(message, FollowJob):
            await self._follow.job(message.id, message.request)
        elif isinstance(message, FollowWords):
            session.ring.pin((self, "made"), [session.resolve(message.recording, message.model)])
            await self._follow.reply(message)
        else:
            async with self._starting:
                job = await session.start(message)
            session.ring.pin((self, "made"), [job.id])
            if isinstance(message, Spoken):
                held = session.models.get(job.model)
                await self._follow.words(held, job, held.lenses.transcripts(job.id, message.lenses), message.request)
            else:
                await self._follow.levels(job, message.request)

    def _show(self, key: str, against: str | None = None) -> None:
        """Keep what this client has on show in memory. A view of one side of a comparison doesn't end it."""
        ring, owner = self._session.ring, (self, "viewed")
        if against is not None or key not in ring.pinned(owner):
            ring.pin(owner, [key] if against is None else [key, against])

    async def _view(self, message: View) -> None:
        session, slot = self._session, message.slot or message.view

        async def produce() -> bytes | None:
            if self._newest.get(slot) is not message:
                await self._channel.tell(Done(type="superseded", request=message.request))
                return None
            return await session.compute(encode)

        def encode() -> bytes:
            batch = render(key, recording, message, against, why)
            batch.header.request = message.request
            return wire.payload(batch)

        try:
            self._show(key := session.resolve(message.recording, message.model), message.against)
            recording = await session.recording(key)
            against = None if message.against is None else await session.recording(message.against)
            why = None if message.why is None else await why_named(session.jobs, message.why)
            await self._channel.send_batch(produce)
        finally:
            if self._newest.get(slot) is message:
                del self._newest[slot]


def _parse(text: str) -> ClientMessage:
    if len(text) > MOST_BODY_BYTES:
        raise MessageError(f"The message has {len(text):,} characters, and the limit is {MOST_BODY_BYTES:,}.")
    require_shallow_json(text.encode(errors="replace"))
    try:
        return _PARSER.validate_json(text)
    except ValidationError as error:
        raise malformed(error.errors(include_input=False)) from None


def _request_number(text: str | None) -> int | None:
    """Of a refused message, if it can be made out, so that the client knows which one it was."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if text is not None and len(text) <= MOST_BODY_BYTES and isinstance(number := json.loads(text)["request"], int):
            return number
    return None
