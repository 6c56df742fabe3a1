"""What Chat needs beside the socket: a model to start with, lenses, and a word's trace."""

from __future__ import annotations

import asyncio
import threading

from fastapi import APIRouter

from rikugan.core.errors import ArgumentError
from rikugan.core.memory import free_memory
from rikugan.core.progress import stop_if_cancelled
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.files.published import published_for
from rikugan.model.loading import catalog, hub
from rikugan.model.loading.loader import choose_device
from rikugan.server.chat import transcripts
from rikugan.server.dependencies import Bench
from rikugan.server.messages import FitRequest, Recommendation, Status
from rikugan.views.chat_schema import LensId, Trace

router = APIRouter()
_ROOM_TO_RUN = 1.3


@router.get("/chat/recommended")
async def recommended(bench: Bench) -> Recommendation:
    """The large model where a GPU can hold it, counting what the present model would free."""
    device, large = choose_device(bench.settings.options.device), catalog.LARGE_CHAT
    fits = device.type != "cpu" and free_memory(device) + bench.host.held_bytes > _ROOM_TO_RUN * large.download_mb * 1e6
    entry = large if fits else catalog.SMALL_CHAT
    return Recommendation(
        id=entry.id,
        size_mb=entry.download_mb + catalog.LARGE_CHAT_LENS_MB * fits,
        on_disk=entry.id in await asyncio.to_thread(hub.on_disk),
        note=entry.note,
        fetch_lens=published_for(entry.id) is not None,
    )


@router.get("/chat/trace")
async def trace(
    bench: Bench,
    recording: str | None = None,
    lens: LensId | None = None,
    token: int | None = None,
    word: str | None = None,
) -> Trace:
    """Give the word as a `token` id or as text."""
    chosen = word if token is None else token
    if chosen is None or None not in (token, word):
        raise ArgumentError("Give either token=, an id, or word=, its text.")
    reader, rec = bench.host.require_lenses().reader(lens), await bench.readable(recording)
    return await asyncio.to_thread(transcripts.trace, reader, rec, chosen)


@router.post("/lenses/fit")
async def fit(body: FitRequest, bench: Bench) -> Status:
    """Start or resume a fit, and answer at once. Every status tells how far it is."""
    bench.host.require_lenses().start_fit(bench.jobs, body)
    return bench.status()


@router.post("/lenses/fit/cancel")
async def cancel_fit(bench: Bench) -> Status:
    if (job := bench.host.require_lenses().fit) is not None:
        bench.jobs.cancel(job.id)
        await asyncio.to_thread(job.join)
    return bench.status()


@router.post("/lenses/fetch")
async def fetch(bench: Bench) -> Status:
    """Download the loaded model's published lens."""
    lenses = bench.host.require_lenses()
    given_up = threading.Event()  # when the server stops, which would otherwise wait for the whole download
    try:
        await asyncio.to_thread(
            locations.download, bench.host.require().shape.name, lambda *_: stop_if_cancelled(given_up)
        )
    finally:
        given_up.set()
    await asyncio.to_thread(lenses.look_again)
    bench.announce()
    return bench.status()
