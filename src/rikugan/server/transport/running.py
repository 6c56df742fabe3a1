"""Running the application under uvicorn."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable

import uvicorn

from rikugan.server.app import create_app
from rikugan.server.session import Session
from rikugan.server.settings import Settings


class _Server(uvicorn.Server):
    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Stopping cancels the requests that are still open, and uvicorn would log a traceback for each."""

        def is_news(record: logging.LogRecord) -> bool:
            return not (self.should_exit and "Cancel" in f"{record.getMessage()} {record.exc_info}")

        (log := logging.getLogger("uvicorn.error")).addFilter(is_news)
        try:
            super().run(sockets)
        finally:
            log.removeFilter(is_news)


def build(settings: Settings, on_start: Callable[[Session], None]) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(settings, on_start),
        loop="auto",  # uvloop wherever it exists
        ws_max_size=200 * 1024 * 1024,
        ws_per_message_deflate=False,  # dense floats barely compress
        ws_ping_timeout=60,
        log_config=None,  # applying one would close the log files of a script that calls p.serve()
        log_level="warning",
        access_log=False,  # an address may hold the token
        timeout_graceful_shutdown=2,
    )
    return _Server(config)
