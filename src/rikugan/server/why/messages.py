"""The requests about a why. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from rikugan.server.common_messages import RecordingId, Request
from rikugan.views.schema import Strict
from rikugan.views.why_schema import WhyPart, WhyStage

MOST_NODES = 500
_Answer = Annotated[str, Field(max_length=2000)] | Annotated[list[int], Field(max_length=500)]


class AskWhy(Request):
    """The job of explaining one prediction of a recording, under that recording's edits."""

    type: Literal["why"] = "why"
    id: RecordingId | None = None
    """By default a digest of the question, so that asking again finds the answer."""
    recording: RecordingId
    position: int | None = None
    """Where the prediction is made. By default the last token that the model read, or the first mask."""
    target: _Answer | None = None
    """Text or token ids; for a classifier, a class's name or number. By default what the model said. For an
    embedding model, the text to compare with, and by default the recording's own embedding."""
    like: RecordingId | None = None
    """For an embedding model: the recording whose embedding it is compared with, in place of a `target`."""
    against: _Answer | None = None
    part: WhyPart | None = None
    """Explain why this part of the why was active, and not why the target was said."""
    nodes: int = Field(default=30, ge=1, le=MOST_NODES)
    proof_by: Literal["neuron", "head"] = "neuron"
    dictionaries: list[Annotated[str, Field(max_length=1000)]] = Field(default=[], max_length=256)
    """Files or folders inside the server's `--dir` folders. Their features stand in for neurons."""
    until: WhyStage = "names"
    again: bool = False
    """Work it out anew, even if the store has it."""


class ScaleParts(Strict):
    parts: list[WhyPart] = Field(min_length=1, max_length=4096)
    factor: float = Field(default=0, allow_inf_nan=False)
    """Zero removes them."""
