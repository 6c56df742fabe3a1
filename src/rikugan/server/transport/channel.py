"""One client's outgoing side: chunks within a window of acknowledgements. A stalled client holds up only itself."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import BaseModel

from rikugan.server.messages import Problem
from rikugan.server.settings import ACK_WINDOW
from rikugan.views import wire

_POLICY_VIOLATION = 1008


class ChannelClosedError(Exception):
    """There is no one left to answer."""


class Channel:
    def __init__(self, socket: WebSocket, timeout: float) -> None:
        self._socket = socket
        self._timeout = timeout
        self._turn = asyncio.Lock()
        self._window = asyncio.Semaphore(ACK_WINDOW)
        self._unacknowledged: Counter[int] = Counter()
        self._batch_id = 0
        self.closed = asyncio.Event()

    def acknowledge(self, batch_id: int) -> None:
        if self._unacknowledged[batch_id] > 0:
            self._unacknowledged -= Counter([batch_id])
            self._window.release()

    async def tell(self, message: BaseModel) -> None:
        await self._send(lambda: self._socket.send_text(message.model_dump_json()))

    async def send_batch(self, produce: Callable[[], Awaitable[bytes | None]]) -> None:
        """`produce` runs only when it is this batch's turn, so that it can see that it is no longer wanted."""
        async with self._turn:
            if self.closed.is_set():
                raise ChannelClosedError
            whole = await produce()
            if whole is None:
                return
            self._batch_id = self._batch_id % (2**32 - 1) + 1
            for chunk in wire.chunks(self._batch_id, whole):
                try:
                    await asyncio.wait_for(self._window.acquire(), self._timeout)
                except TimeoutError:
                    await self._give_up()
                self._unacknowledged[self._batch_id] += 1
                await self._send(lambda chunk=chunk: self._socket.send_bytes(chunk))  # type: ignore[misc]

    async def _send(self, send: Callable[[], Awaitable[None]]) -> None:
        if self.closed.is_set():
            raise ChannelClosedError
        try:
            await asyncio.wait_for(send(), self._timeout)
        except (TimeoutError, WebSocketDisconnect, RuntimeError, OSError) as error:
            self.closed.set()
            raise ChannelClosedError from error

    async def _give_up(self) -> None:
        detail = (
            f"No acknowledgement came for {self._timeout:g} s, so this connection is closed. Answer each chunk with "
            "its 4-byte batch id. Recordings are kept: connect again and ask for them."
        )
        with suppress(ChannelClosedError):
            await self.tell(Problem(code="AckTimeout", detail=detail))
            await self._send(lambda: self._socket.close(_POLICY_VIOLATION, "acknowledgement timeout"))
        self.closed.set()
        raise ChannelClosedError
