"""Exports, which the client downloads."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from fastapi import APIRouter
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, PlainTextResponse, Response

from rikugan.recording import saving
from rikugan.server.dependencies import RecordingKey, SessionDep
from rikugan.server.messages import ScriptRequest
from rikugan.server.saving.script import TabScript
from rikugan.server.transport.mediatypes import media_type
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
) -> FileResponse:
    """The header Rikugan-Notes lists what was left out: of HTML to stay within `max_mb`, or of a lean file."""
    rec = await session.recording(recording)

    def write(path: Path) -> list[str]:
        if format == "html":
            return html.write_file(rec, path, max_mb)
        plan = saving.plan([rec], lean, path)
        rec.save(path, lean=not plan.opens_whole)
        return [] if plan.opens_whole else [plan.message]

    return await download(f"recording.{format}", write)


@router.post("/export/python", response_class=Response, responses={200: {"content": {"text/x-python": {}}}})
async def export_python(body: ScriptRequest, session: SessionDep) -> PlainTextResponse:
    """The header Rikugan-Notes lists what the script leaves out or needs."""
    script = await asyncio.to_thread(TabScript, body, session)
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
