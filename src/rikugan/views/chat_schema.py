"""The types of what the Chat workspace draws. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from rikugan.model.inputs.replies import PartKind
from rikugan.recording.recipe import StopReason

LensId = Literal["jacobian", "tuned", "logit"]


class LensInfo(BaseModel):
    id: LensId
    title: str
    n_prompts: int | None
    """How many prompts fitted it. None for the logit lens, and for a file that doesn't say."""
    origin: str
    """Where it came from, as a sentence."""
    layers: list[int]
    """Up to nine, shallowest first."""
    depths: list[float]
    """The same, as fractions of the model's depth."""


class Word(BaseModel):
    id: int
    text: str
    prob: float
    """From a softmax over the whole vocabulary."""
    weight: float
    """1, or less for a word that this layer shows whatever the prompt is. The damped strength is prob × weight."""
    echo: bool
    """Whether the text up to this position already holds the word."""


class Column(BaseModel):
    """What the lens reads at one position."""

    position: int
    token: str
    """The token that the model was given there."""
    phase: Literal["reading", "generating"]
    template: bool
    """Whether the token is the chat template's own."""
    said: str | None
    """While generating: the token that the model chose there."""
    text: str
    """What that token adds to the reply. Empty for a stop token, and until a character is complete."""
    words: list[list[Word]]
    """For each layer: the six likeliest words and the six strongest after damping, by falling `prob`."""


class Section(BaseModel):
    """A stretch of a reply: its reasoning, its answer, a call of a tool, or the markers between those."""

    kind: PartKind
    text: str


class ThinkingChoice(BaseModel):
    name: str
    """off or on; or low, medium or high."""
    template_options: dict[str, bool | str]


class Words(BaseModel):
    """Consecutive columns of one recording, through one lens."""

    type: Literal["words"] = "words"
    request: int | None = None
    recording: str
    lens: LensInfo
    columns: list[Column]
    reply: str
    """The whole reply so far, without its stop token."""
    sections: list[Section] = []
    """`reply` taken apart, in order. Empty if it is all answer."""
    edited_layers: list[int] = []
    """Those that the reply's changes act on. A pruning plan is no change."""
    reused: int
    """How many positions came from the previous turn's cache."""
    stop_reason: StopReason | None
    notice: str | None
    final: bool
    """True on the last message that answers the request, after every lens is complete."""


class Trace(BaseModel):
    """One word at every layer of a lens and every position of a turn."""

    id: int
    text: str
    lens: LensInfo
    start: int
    prob: list[list[float]]
    """[layer][position − start]"""
    rank: list[list[int]]
    """In the whole vocabulary, from 1."""


class ChatReply(BaseModel):
    model_config = ConfigDict(extra="forbid")

    recording: str = Field(pattern=r"^[0-9a-zA-Z_-]{1,40}$")
    kind: Literal["original", "changed", "control"]
    label: str = Field(max_length=1000)
    """What was changed, in words."""
    parent: str | None
    """The recording that it branched from; for a control, the changed one that it matches."""
    position: int | None
    """The first position that was edited."""


class ChatImage(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str = Field(pattern=r"^[0-9a-zA-Z_-]{1,40}$")
    name: str = Field(max_length=1000)
    width: int = Field(ge=1)
    height: int = Field(ge=1)
    preview: str = Field(pattern=r"^[0-9a-zA-Z+/=]*$")
    """A small JPEG, in base64."""


class ChatTurn(BaseModel):
    model_config = ConfigDict(extra="forbid")

    user: str
    images: list[ChatImage] | None = None
    """Those of the user's message."""
    replies: list[ChatReply] = Field(min_length=1, max_length=100)
    chosen: int = Field(ge=0)
    """The reply that the chat goes on from."""


class ChatReplay(BaseModel):
    turns: list[ChatTurn]
    words: list[Words]
    """One whole message for each reply and lens."""
    models: dict[str, str] = {}
    """The model of each reply, by its recording."""
