"""What Chat needs beside the socket: a model to start with, lenses, a word's trace, and the export."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Sequence

from fastapi import APIRouter
from starlette.responses import FileResponse

from rikugan.core.errors import ArgumentError, OtherModelError
from rikugan.core.memory import free_memory
from rikugan.core.progress import stop_if_cancelled
from rikugan.methods.lenses import locations, transcripts
from rikugan.methods.lenses.files.published import published_for
from rikugan.model.loading import catalog, hub
from rikugan.model.loading.loader import choose_device
from rikugan.server.chat.messages import ChatExport, Recommendation
from rikugan.server.dependencies import Held, Maker, SessionDep
from rikugan.server.errors import NoModelError
from rikugan.server.models.messages import Status
from rikugan.server.saving.routes import download
from rikugan.server.session import Session
from rikugan.server.why.exporting import of_replies
from rikugan.server.why.finding import whys_named
from rikugan.views.chat_schema import ChatReplay, LensId, Trace, Words
from rikugan.views.export import html

router = APIRouter()
_ROOM_TO_RUN = 1.3


@router.get("/chat/recommended")
async def recommended(session: SessionDep) -> Recommendation:
    """The large model where a GPU can hold it, counting what the present model would free."""
    device, large = choose_device(session.settings.options.device), catalog.LARGE_CHAT
    freed = 0 if (held := session.models.current) is None else held.n_bytes
    fits = device.type != "cpu" and free_memory(device) + freed > _ROOM_TO_RUN * large.download_mb * 1e6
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
    session: SessionDep,
    held: Maker,
    recording: str | None = None,
    lens: LensId | None = None,
    token: int | None = None,
    word: str | None = None,
) -> Trace:
    """Give the word as a `token` id or as text."""
    chosen = word if token is None else token
    if chosen is None or None not in (token, word):
        raise ArgumentError("Give either token=, an id, or word=, its text.")
    reader, rec = held.lenses.reader(lens), await session.readable(held, recording)
    return await asyncio.to_thread(transcripts.trace, reader, rec, chosen)


@router.post("/export/chat", response_class=FileResponse)
async def export_chat(body: ChatExport, session: SessionDep) -> FileResponse:
    """One HTML file with every reply's words, as its own model reads them. Explore gets the chat's last reply."""
    if any(turn.chosen >= len(turn.replies) for turn in body.turns):
        raise ArgumentError("A turn's `chosen` is not one of its replies.")
    keys = dict.fromkeys(reply.recording for turn in body.turns for reply in turn.replies)
    recordings = {key: await session.recording(key) for key in keys}
    words = [each for key in keys for each in await _whole_words(session, key, body.lenses)]
    chat = ChatReplay(turns=body.turns, words=words, models={key: rec.shape.name for key, rec in recordings.items()})
    last = body.turns[-1].replies[body.turns[-1].chosen].recording
    named, missing = await whys_named(session.jobs, body.whys)
    drawn, others = of_replies(recordings, last, named)
    return await download(
        "chat.html", lambda path: html.write_file(recordings[last], path, body.max_mb, chat, drawn, others) + missing
    )


async def _whole_words(session: Session, key: str, kinds: Sequence[str]) -> list[Words]:
    """Through those of the lenses that its model has, or else its best."""
    try:
        rec = await session.readable(held := await session.model_for(None, key), key)
    except (NoModelError, OtherModelError):
        if stored := await session.stored_words(key, kinds):
            return stored
        raise
    own = [lens.id for lens in held.lenses.infos if lens.id in kinds]
    return [await asyncio.to_thread(transcript.whole, rec) for transcript in held.lenses.transcripts(key, own)]


@router.post("/lenses/fetch")
async def fetch(session: SessionDep, held: Held) -> Status:
    """Download the model's published lens."""
    given_up = threading.Event()  # when the server stops, which would otherwise wait for the whole download
    try:
        await asyncio.to_thread(locations.download, held.shape.name, lambda *_: stop_if_cancelled(given_up))
    finally:
        given_up.set()
    await asyncio.to_thread(held.lenses.look_again)
    session.announce()
    return session.status()
