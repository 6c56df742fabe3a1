"""Starting, watching and cancelling runs."""

from __future__ import annotations

from fastapi import APIRouter

from rikugan.server.jobs import max_tokens_of
from rikugan.server.messages import InferenceState, RunBody
from rikugan.server.routes import Bench

router = APIRouter(prefix="/inference")


@router.post("/run")
async def run(body: RunBody, bench: Bench) -> InferenceState:
    task = await bench.start(body)
    if not (max_tokens_of(body) is None if body.wait is None else body.wait):
        return InferenceState(state="running", recording=task.key)
    await task.wait()
    return task.state()


@router.get("/state")
async def state(bench: Bench) -> InferenceState:
    """Of the job that was asked for last."""
    return bench.state


@router.post("/cancel")
async def cancel(bench: Bench, recording: str | None = None) -> InferenceState:
    """Stop one job, or all. A generation keeps the tokens that it has."""
    bench.worker.cancel(recording)
    return bench.state
