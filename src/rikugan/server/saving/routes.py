"""Exports, which the client downloads."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, PlainTextResponse, Response

from rikugan.recording import saving
from rikugan.server.dependencies import RecordingKey, SessionDep
from rikugan.server.saving.messages import ScriptRequest
from rikugan.server.saving.script import TabScript
from rikugan.server.transport.mediatypes import media_type
from rikugan.server.why.exporting import about
from rikugan.server.why.finding import whys_named
from rikugan.views.export import activations, html

router = APIRouter()
NOTES_HEADER = "Rikugan-Notes"
_MOST_NOTES = 10


@router.get("/export/activations", response_class=FileResponse)
async def export_activations(
    session: SessionDep,
    recording: RecordingKey,
    first: int = 0,
    last: int | None = None,
    format: activations.Format = "safetensors",
) -> FileResponse:
    rec = await session.recording(recording)
    return await download(
        f"activations.{format}", lambda path: activations.write_activations(rec, path, first, last, format)
    )


@router.get("/export/recording", response_class=FileResponse)
async def export_recording(
    session: SessionDep,
    recording: RecordingKey,
    format: Literal["rikugan", "html"] = "rikugan",
    max_mb: float = html.DEFAULT_MB,
    lean: bool | None = None,
    why: Annotated[list[str] | None, Query(max_length=1000)] = None,
) -> FileResponse:
    """The header Rikugan-Notes lists what was left out: of HTML to stay within `max_mb`, or of a lean file.

    HTML holds each `why` that is about this recording. Failing that, one of its last prediction, if that is cheap.
    """
    rec = await session.recording(recording)
    named, missing = await whys_named(session.jobs, why or [])

    def write(path: Path) -> list[str]:
        if format == "html":
            whys, notes = about(rec, named)
            if whys or not session.settings.opening_why:
                return [*html.write_file(rec, path, max_mb, whys=whys), *missing, *notes]
            return [*rec.to_html(path, max_mb=max_mb), *missing, *notes]
        plan = saving.plan([rec], lean, path)
        rec.save(path, lean=not plan.opens_whole)
        return [] if plan.opens_whole else [plan.message]

    return await download(f"recording.{format}", write)


@router.post("/export/python", response_class=Response, responses={200: {"content": {"text/x-python": {}}}})
async def export_python(body: ScriptRequest, session: SessionDep) -> PlainTextResponse:
    """The header Rikugan-Notes lists what the script leaves out or needs."""
    whys, missing = await whys_named(session.jobs, body.whys)
    script = await asyncio.to_thread(TabScript, body, session, whys)
    script.notes += missing
    return PlainTextResponse(
        str(script), media_type="text/x-python", headers={NOTES_HEADER: json.dumps(script.notes[:_MOST_NOTES])}
    )


async def download(name: str, write: Callable[[Path], Sequence[str] | None]) -> FileResponse:
    """Written outside the views' thread, so that scrubbing goes on meanwhile."""
    folder = tempfile.TemporaryDirectory(prefix="rikugan-")
    try:
        notes = await asyncio.to_thread(write, Path(folder.name) / name)
    except BaseException:
        folder.cleanup()
        raise
    headers = {NOTES_HEADER: json.dumps(notes or [])}
    return FileResponse(
        Path(folder.name) / name,
        headers=headers,
        filename=name,
        media_type=media_type(name),
        background=BackgroundTask(folder.cleanup),
    )
