"""Starting the job of a why, unless it is running or the store has it."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress

import xxhash

from rikugan.core.errors import FileError, RikuganError, index_in
from rikugan.core.results.result import ProbeResult
from rikugan.core.version import __version__
from rikugan.methods.arguments import as_argument
from rikugan.recording.recording import Recording
from rikugan.server.errors import NotFoundError
from rikugan.server.features.discovery import dictionary_at
from rikugan.server.jobs.job import Job
from rikugan.server.session import Session
from rikugan.server.why.dictionaries import written_at
from rikugan.server.why.finding import why_named
from rikugan.server.why.messages import AskWhy
from rikugan.server.why.stages import StagedWhy


async def start_why(session: Session, asked: AskWhy) -> Job[ProbeResult]:
    rec = await session.recording(asked.recording)
    if rec.shape.task != "classify":
        at = -1 if asked.position is None else asked.position
        asked = asked.model_copy(update={"position": index_in(at, rec.n_positions, "position", negative=True)})
    inputs = await asyncio.to_thread(_digest_of_inputs, session, asked, rec)
    digest = _digest(inputs, asked.model_dump(mode="json", exclude={"id", "request", "model", "again"}))
    key, earlier = asked.id or f"why-{digest}", None
    while (running := session.jobs.get(key)) is not None and running.cancel.is_set():
        await running.changed.wait()
    if running is None and not asked.again:
        with suppress(NotFoundError, FileError):
            stored = (await why_named(session.jobs, key)).result
            earlier = stored if stored.metadata.get("digest") == digest else None
    job = Job[ProbeResult]("why", "why", key=key, model=rec.shape.fingerprint, subject=asked.recording, request=asked)
    job.result = earlier
    if earlier is not None and earlier.metadata["whole"]:
        job.end()
        return job
    held = await session.model_for(asked.model, asked.recording)
    if (running := session.jobs.get(key)) is not None and running.kind == "why" and asked.id is None:
        return running
    job.model = held.handle
    stages = StagedWhy(job, asked, held, held.prober.attach(rec), session.settings.folders, digest, inputs)
    return session.jobs.submit(job, stages.run)


async def open_on_why(session: Session) -> None:
    """Start each model's opening why as the model arrives, so that it is there when a page asks for it.

    A model that a script owns is left alone until a page does ask.
    """
    session.watchers.add(changed := asyncio.Event())
    started = set[str]()
    while await changed.wait():
        changed.clear()
        for asked in session.models.opening_whys():
            if asked.recording not in started:
                started.add(asked.recording)
                with suppress(RikuganError):  # the page then opens on the plain run
                    await start_why(session, asked)


def _digest_of_inputs(session: Session, asked: AskWhy, rec: Recording) -> str:
    """A recording's id is not enough, since a client may choose it again."""
    recipe, tensors = rec.recipe.pack()
    files = [dictionary_at(name, session.settings.folders) for name in asked.dictionaries]
    return _digest(
        [rec.token_ids[: (asked.position or 0) + 2], recipe["edits"], recipe["prompt_length"]],
        {name: as_argument(tensor).id for name, tensor in tensors.items()},
        [written_at(file) for file in files],
        [rec.shape.fingerprint, __version__],
    )


def _digest(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, default=str).encode())
