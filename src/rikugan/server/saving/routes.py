"""Exports, which the client downloads."""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fastapi import APIRouter
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, PlainTextResponse, Response

from rikugan.core.errors import PromptError
from rikugan.model.inputs.prompts import encode
from rikugan.server.common_messages import EditSpec
from rikugan.server.dependencies import Bench, RecordingKey
from rikugan.server.errors import NotFoundError
from rikugan.server.messages import Run, ScriptRequest, Step
from rikugan.server.saving.script import write_script
from rikugan.server.transport.mediatypes import media_type
from rikugan.server.workbench import Workbench
from rikugan.views import activations, html

router = APIRouter()
NOTES_HEADER = "Rikugan-Notes"


@router.get("/export/activations", response_class=FileResponse)
async def export_activations(
    bench: Bench,
    recording: RecordingKey,
    first: int = 0,
    last: int | None = None,
    format: activations.Format = "safetensors",
) -> FileResponse:
    rec = await bench.recording(recording)
    return await download(
        f"activations.{format}", lambda path: activations.write_activations(rec, path, first, last, format)
    )


@router.get("/export/recording", response_class=FileResponse)
async def export_recording(
    bench: Bench,
    recording: RecordingKey,
    format: Literal["rikugan", "html"] = "rikugan",
    max_mb: float = html.DEFAULT_MB,
) -> FileResponse:
    """For HTML, the header Rikugan-Notes lists what was left out to stay within `max_mb`."""
    rec = await bench.recording(recording)
    return await download(
        f"recording.{format}", rec.save if format == "rikugan" else lambda path: html.write_file(rec, path, max_mb)
    )


@router.post("/export/python", response_class=Response, responses={200: {"content": {"text/x-python": {}}}})
async def export_python(body: ScriptRequest, bench: Bench) -> PlainTextResponse:
    logged = {step.job.id for step in body.steps}
    others = (_step_from_recipe(bench, key) for key in dict.fromkeys(body.recordings) if key not in logged)
    steps = [*filter(None, others), *body.steps]
    script = await asyncio.to_thread(
        lambda: write_script([_with_text(bench, step) for step in steps], body.readings, body.probes, bench)
    )
    return PlainTextResponse(script, media_type="text/x-python")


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


def _step_from_recipe(bench: Workbench, key: str) -> Step | None:
    """For a recording that the tab didn't make: one run over its tokens has the same value at every position.

    None if it has an image, whose file the server doesn't know.
    """
    entry = bench.ring.recipe(key)
    if entry is None:
        raise NotFoundError(
            f"This server no longer has the recording {key}, and the tab's log doesn't say how it was made."
        )
    shape, recipe = entry.shape, entry.recipe
    if recipe.media is not None:
        return None
    edits = [EditSpec.model_validate(edit.to_dict()) for edit in recipe.edits]
    job = Run(id=key, prompt=list(recipe.token_ids[: recipe.n_positions]), edits=edits)
    return Step(model=shape.name, revision=shape.revision, dtype=shape.dtype, job=job)


def _with_text(bench: Workbench, step: Step) -> Step:
    """Text reads better than ids, where it gives exactly those ids."""
    held, job = bench.models.find(step.model), step.job
    ids = [token for token in job.prompt if isinstance(token, int)] if isinstance(job, Run) else []
    if ids and held is not None and (prober := held.prober).shape.name == step.model:
        with suppress(PromptError):
            text = prober.binding.vocabulary.text(encode(prober.binding, ids).ids)
            if list(encode(prober.binding, text).ids) == ids:
                return step.model_copy(update={"job": job.model_copy(update={"prompt": text})})
    return step
