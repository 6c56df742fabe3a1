"""Starting, watching and cancelling runs."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request

from rikugan.model.inputs.images import preview, read_image
from rikugan.server.dependencies import SessionDep
from rikugan.server.explore.messages import InferenceState, RunBody, UploadedImage
from rikugan.server.explore.requests import max_tokens_of
from rikugan.server.session import inference_state
from rikugan.store.images import put_image

router = APIRouter()


@router.put("/images")
async def upload_image(request: Request, session: SessionDep) -> UploadedImage:
    """The body is the image's file."""

    def put(data: bytes) -> UploadedImage:
        image, key = read_image(data), put_image(session.store, data)
        return UploadedImage(id=key, width=image.width, height=image.height, preview=preview(image))

    return await asyncio.to_thread(put, await request.body())


@router.post("/inference/run")
async def run(body: RunBody, session: SessionDep) -> InferenceState:
    job = await session.start(body)
    if not (max_tokens_of(body) is None if body.wait is None else body.wait):
        return InferenceState(state="running", recording=job.id)
    await job.wait()
    return inference_state(job)


@router.get("/inference/state")
async def state(session: SessionDep) -> InferenceState:
    """Of the job that was asked for last."""
    return session.state


@router.post("/inference/cancel")
async def cancel(session: SessionDep, recording: str | None = None) -> InferenceState:
    """Stop one job, or all. A generation keeps the tokens that it has."""
    session.jobs.cancel(recording)
    return session.state
