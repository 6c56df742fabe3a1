"""The messages of Chat's routes. The page's TypeScript is generated from these."""

from __future__ import annotations

from pydantic import BaseModel, Field

from rikugan.server.common_messages import (
    RecordingId,
)
from rikugan.views.chat_schema import ChatTurn, LensId
from rikugan.views.schema import Strict


class Recommendation(BaseModel):
    """The chat model that suits this machine."""

    id: str
    size_mb: int
    on_disk: bool
    note: str
    fetch_lens: bool
    """Whether its lens is a download too: `POST /lenses/fetch`, once it is loaded."""


class ChatExport(Strict):
    turns: list[ChatTurn] = Field(min_length=1, max_length=1000)
    lenses: list[LensId] = Field(default=[], max_length=3)
    max_mb: float = 15.0
    whys: list[RecordingId] = Field(default=[], max_length=1000)
    """Those that are about one of its replies go in."""
