"""The pieces that the messages of every workspace are made of."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rikugan.core.call import Reference
from rikugan.core.errors import ArgumentError, RemedyAction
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


class AblationRequest(Strict):
    """Turn an edit that zeroes or skips into edits that put a mean, or another text's values, there."""

    recording: RecordingId | None = None
    edit: EditSpec
    mode: Literal["mean", "resample"]
    seed: int = 0


class RequestedEdit(EditSpec):
    made_by: AblationRequest | None = None
    """The request that gave its numbers. A script then computes them, where it would otherwise list them."""


class RemedyInfo(BaseModel):
    """Something that a client can ask for, which mends a problem's cause."""

    action: RemedyAction
    subject: str
    """The kind of lens, or the model's name."""


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    role: str
    content: str | list[TextPart] | None = None
    """It may be left out of a message that calls a tool."""
    reasoning_content: str | None = None
    """What the assistant thought before it answered. The chat template decides whether the model sees it again."""
    tool_calls: list[dict[str, Any]] | None = None
    name: str | None = None
    tool_call_id: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Attachment(Strict):
    """An image that `PUT /images` took."""

    id: str = Field(max_length=64)
    name: str = Field(default="image.png", max_length=255)
    tiles: bool | None = None


Attachments = Attachment | Annotated[list[Attachment], Field(min_length=1, max_length=64)]
"""One image, or several in the order in which the model reads them."""


def listed(given: Attachments | None) -> list[Attachment]:
    return given if isinstance(given, list) else [] if given is None else [given]


def images_of(given: Attachments | None) -> Reference | list[Reference] | None:
    """As `rk.Prompt` takes them."""
    named = [Reference("image", each.id, each.name) for each in listed(given)]
    return named if len(named) > 1 else next(iter(named), None)


def tiling_of(images: Iterable[Attachment]) -> bool | None:
    chosen = {each.tiles for each in images} - {None}
    if len(chosen) > 1:
        raise ArgumentError("The images of one prompt are all cut into tiles, or none is. Give them the same `tiles`.")
    return next(iter(chosen), None)


class PicturedMessage(ChatMessage):
    image: Attachments | None = None
    """The model reads these before the message's text."""

    def as_dict(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"image"})
        if self.image is None:
            return message
        content = message.get("content", [])
        text = [{"type": "text", "text": content}] if isinstance(content, str) else content
        images = [{"type": "image", "image": images_of(each)} for each in listed(self.image)]
        return message | {"content": [*images, *text]}


class CorpusChoice(Strict):
    """Consecutive windows of a corpus that `GET /corpora` lists."""

    source: str = Field(default="sampled", max_length=1000)
    window: int = Field(default=64, ge=2, le=32_768)
    windows: int = Field(default=4, ge=1, le=4096)
    skip: int = Field(default=0, ge=0, le=4096)
    """Windows left out at the start, so that two choices of one text can be apart."""


class PlanSpec(Strict):
    drop: list[Annotated[int, Field(ge=0)]] = Field(default=[], max_length=1000)
    heal: CorpusChoice | None = None
    """The text on which the cuts are repaired."""


class Request(Strict):
    request: int | None = None
    """Any number of the client's choice; every answer repeats it."""
    model: str | None = Field(default=None, max_length=1000)
    """A held model's handle or name. By default the one that made its `recording`, or else the current one."""
