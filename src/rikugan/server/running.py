"""Running the application under uvicorn."""

from __future__ import annotations

from collections.abc import Callable

import uvicorn

from rikugan.server.app import create_app
from rikugan.server.settings import Settings
from rikugan.server.workbench import Workbench


def build(settings: Settings, on_start: Callable[[Workbench], None]) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(settings, on_start),
        loop="auto",  # uvloop wherever it exists
        ws_max_size=200 * 1024 * 1024,
        ws_per_message_deflate=False,  # dense floats barely compress
        ws_ping_timeout=60,
        log_level="warning",
        access_log=False,  # an address may hold the token
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(config)
