"""`rikugan serve`"""

from __future__ import annotations

import asyncio
import gc
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rikugan.cli.options.common import USUAL, Host, Model, NoBrowser, Port, Token, loads_a_model, say, show
from rikugan.core.errors import CancelledError, finite_number
from rikugan.model.loading.catalog import DEFAULT_MODEL
from rikugan.model.loading.options import LoadOptions
from rikugan.server.settings import Settings
from rikugan.server.transport.address import claim, url_of
from rikugan.store.artifacts import DEFAULT_BUDGET_BYTES

if TYPE_CHECKING:
    from rikugan.server.session import Session


@loads_a_model
def serve(
    model: Model = DEFAULT_MODEL,
    host: Host = "127.0.0.1",
    port: Port = None,
    no_browser: NoBrowser = False,
    token: Token = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Let pages from this origin connect. May be repeated.")
    ] = None,
    folders: Annotated[
        list[Path] | None,
        typer.Option("--dir", help="A folder that clients may use; by default the current one. May be repeated."),
    ] = None,
    ring_mb: Annotated[
        float | None,
        typer.Option(min=0, help="Memory for recordings that aren't on show. By default a quarter of what is free."),
    ] = None,
    store_mb: Annotated[
        float, typer.Option(min=0, help="Disk for results and recordings. Past it, the least recently used go.")
    ] = DEFAULT_BUDGET_BYTES // 10**6,
    ack_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds until a client that doesn't acknowledge is dropped.")
    ] = 30,
    no_why: Annotated[
        bool, typer.Option("--no-why", help="Open on a plain run, without working out why it says what it says.")
    ] = False,
    loading: LoadOptions = USUAL,
) -> None:
    """Load a model and open it in the browser."""
    finite_number(ring_mb or 0, "--ring-mb")
    finite_number(store_mb, "--store-mb")
    finite_number(ack_timeout, "--ack-timeout")
    asked = Settings(
        model=model,
        options=loading,
        host=host,
        port=port,
        token=token,
        allowed_origins=tuple(allow_origin or ()),
        folders=tuple(folder.expanduser() for folder in folders or [Path.cwd()]),
        ring_bytes=None if ring_mb is None else int(ring_mb * 1e6),
        store_bytes=int(store_mb * 1e6),
        ack_timeout=ack_timeout,
        opening_why=not no_why,
    )
    listener, settings = claim(asked)
    say("Starting…")
    from rikugan.api.loading import require_text_tower
    from rikugan.model.adapted.quantising import settings_of
    from rikugan.model.loading.loader import choose_device, locate, parse_dtype

    # A mistake in these ends the command here. The long download shows in the page.
    choose_device(loading.device)
    parse_dtype(loading.dtype or "auto")
    if loading.quantize is not None:
        settings_of(loading.quantize)
    require_text_tower(locate(model, **loading.source), loading.labels)
    reports: list[asyncio.Task[None]] = []

    async def load(session: Session) -> None:
        try:
            await session.models.load(model).wait()
            say(f"{model} is ready.")
        except CancelledError:
            pass
        except Exception as error:
            say(f"Error: {error}\nThe server is still running, and can load another model from the page.")

    say(f"Loading {model}. Press Ctrl+C to stop.")
    run_server(listener, settings, lambda session: reports.append(asyncio.create_task(load(session))), no_browser)


def run_server(listener: socket.socket, settings: Settings, begin: Callable[[Session], None], no_browser: bool) -> None:
    from rikugan.server.transport.running import build

    def on_start(session: Session) -> None:
        gc.set_threshold(2000)  # the imports are done, and a server must not sit on garbage
        begin(session)
        show(f"Rikugan is at {url_of(settings)}")

    with suppress(KeyboardInterrupt):
        build(replace(settings, open_browser=not no_browser), on_start).run([listener])
