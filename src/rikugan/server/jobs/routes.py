"""Starting, listing, cancelling and resuming jobs of every kind."""

from __future__ import annotations

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import RootModel
from starlette.responses import FileResponse

from rikugan.server.dependencies import SessionDep
from rikugan.server.jobs import service
from rikugan.server.jobs.messages import JobStatus
from rikugan.server.messages import JobRequest
from rikugan.server.probe.service import finished_result
from rikugan.server.saving.routes import download

router = APIRouter()


class JobBody(RootModel[JobRequest]):
    """What a job is to do. Its `type` is by default `probe`."""


@router.post("/jobs")
async def start_job(body: JobBody, session: SessionDep) -> JobStatus:
    """Answers at once."""
    return (await service.start(session, body.root)).status()


@router.get("/jobs")
async def list_jobs(session: SessionDep, ended: Annotated[int, Query(ge=0, le=1000)] = 50) -> list[JobStatus]:
    """Without results: those under way, oldest first, and then so many that have `ended`, newest first."""
    active = {job.id: job.status() for job in session.jobs.active()}
    earlier = await asyncio.to_thread(session.jobs.records.latest, ended) if ended else []
    return [*active.values(), *(status for status in earlier if status.id not in active)]


@router.get("/jobs/{key}")
async def job_status(key: str, session: SessionDep) -> JobStatus:
    return await service.status_of(session, key)


@router.delete("/jobs/{key}")
async def cancel_job(key: str, session: SessionDep) -> JobStatus:
    """Answers at once. A running job stops at its next step, and keeps what it has. One that has ended stays so."""
    session.jobs.cancel(key)
    return await service.status_of(session, key)


@router.post("/jobs/{key}/resume")
async def resume_job(key: str, session: SessionDep) -> JobStatus:
    """Go on from the checkpoint of a job that is `resumable`, also after a restart."""
    return (await service.resume(session, key)).status()


@router.get("/results/{key}/file", response_class=FileResponse)
@router.get("/probe/{key}/file", response_class=FileResponse)
async def result_file(key: str, session: SessionDep) -> FileResponse:
    """What a method's job made. `rk.ProbeResult.load` opens it."""
    result = await finished_result(session.jobs, key)
    return await download("result.safetensors", lambda path: result.save(path.parent))
