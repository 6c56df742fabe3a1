"""Starting the job of a why, unless it is running or the store has it."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress

import xxhash

from rikugan.core.errors import ArgumentError, FileError, RikuganError, index_in
from rikugan.core.results.result import ProbeResult
from rikugan.core.version import __version__
from rikugan.methods.arguments import as_argument
from rikugan.model.inputs.captions import caption_in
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
    at = rec.answer_position if asked.position is None else asked.position
    asked = asked.model_copy(update={"position": index_in(at, rec.n_positions, "position", negative=True)})
    if not rec.shape.traits.reads_text and rec.shape.traits.output == "embedding":
        _require_no_file(asked.target)
    like = None if asked.like is None else await _compared_with(session, asked, rec)
    inputs = await asyncio.to_thread(_digest_of_inputs, session, asked, rec, like)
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
    stages = StagedWhy(job, asked, held, held.prober.attach(rec), session.settings.folders, digest, inputs, like)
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


def _require_no_file(target: object) -> None:
    """The library would read a text that ends like an image's name as that file, which a client may not ask for."""
    if isinstance(target, str) and caption_in(target) is None:
        raise ArgumentError("A page can't name a file. Run the other image, and compare the two runs.")


async def _compared_with(session: Session, asked: AskWhy, rec: Recording) -> Recording:
    if rec.shape.traits.output != "embedding":
        raise ArgumentError(f"Only embeddings are compared so, and {rec.shape.name} is {rec.shape.traits.noun}.")
    if asked.target is not None:
        raise ArgumentError("An embedding is compared with a text or with another run, and this names both.")
    return await session.readable(await session.model_for(asked.model, asked.recording), asked.like)


def _digest_of_inputs(session: Session, asked: AskWhy, rec: Recording, like: Recording | None) -> str:
    """A recording's id is not enough, since a client may choose it again."""
    recipe, tensors = rec.recipe.pack()
    files = [dictionary_at(name, session.settings.folders) for name in asked.dictionaries]
    read = rec.token_ids[: (asked.position or 0) + 2] if rec.shape.traits.generates else rec.token_ids
    return _digest(
        *([] if like is None else [like.embedding.tolist()]),
        [read, recipe["edits"], recipe["prompt_length"]],
        {name: as_argument(tensor).id for name, tensor in tensors.items()},
        [written_at(file) for file in files],
        [rec.shape.fingerprint, __version__],
    )


def _digest(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, default=str).encode())
