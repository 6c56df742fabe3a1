"""The pieces that the messages of every workspace are made of."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field

from rikugan.views.schema import Strict

RecordingId = Annotated[str, Field(pattern=r"^[0-9a-zA-Z_-]{1,40}$")]


class Span(Strict):
    start: int | None = None
    stop: int | None = None


class EditSpec(Strict):
    """`Edit.to_dict()`"""

    site: str
    op: str
    positions: list[int] | Span | str | None = None
    heads: list[int] | None = None
    neurons: list[int] | None = None
    keys: list[int] | Span | str | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    tensors: dict[str, Any] = Field(default_factory=dict)


class ChatMessage(Strict):
    role: str
    content: str


class Attachment(Strict):
    """An image that `PUT /images` took."""

    id: str = Field(max_length=64)
    name: str = Field(default="image.png", max_length=255)
    tiles: bool | None = None


class Request(Strict):
    request: int | None = None
    """Any number of the client's choice; every answer repeats it."""
