"""The messages of Explore's routes. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from rikugan.recording.recipe import StopReason
from rikugan.server.messages import Run
from rikugan.views.schema import Candidate


class UploadedImage(BaseModel):
    id: str
    width: int
    height: int
    preview: str


class RunBody(Run):
    wait: bool | None = None
    """Whether to answer only when the work is done. By default a run waits and a generation doesn't."""


class InferenceState(BaseModel):
    state: Literal["idle", "running", "complete", "cancelled", "failed"]
    recording: str | None = None
    n_frames: int = 0
    stop_reason: StopReason | None = None
    error: str | None = None


class RecordingEntry(BaseModel):
    id: str
    model: str
    n_tokens: int
    stored: bool
    """Whether it is in memory. If not, a request for it reads it from disk, or runs its recipe again."""


class FrameEntry(BaseModel):
    timestep: int
    seq_position: int
    timestamp: float | None
    """When the frame was computed, in seconds since 1970; None if that was before this server started."""
    token: str
    generated_token: str | None


class FrameDetail(FrameEntry):
    recording: str
    tokens: list[str]
    predictions: list[Candidate]
    block_heat: list[float]
