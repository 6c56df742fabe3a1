"""The types of everything that the page draws. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from rikugan.model.seq2seq.stacks import Role
from rikugan.model.specs.tasks import Output, Task
from rikugan.recording.recipe import StopReason
from rikugan.views.chat_schema import ChatReplay
from rikugan.views.why_schema import PartReading, WhyReport

ViewName = Literal["heat", "predictions", "attention", "heads", "mlp", "neurons", "sources", "stream"]
Normalization = Literal["none", "zscore_intra_layer"]


class Strict(BaseModel):
    """What a client sends: an unknown field is a mistake, not something to ignore."""

    model_config = ConfigDict(extra="forbid")


class Candidate(BaseModel):
    id: int
    token: str
    prob: float
    logit: float


class LayerInfo(BaseModel):
    name: str | None = None
    """In an encoder-decoder, such as "dec 0 cross"."""
    role: Role | None = None
    n_heads: int
    n_kv_heads: int
    d_mlp: int
    n_experts: int
    d_expert: int = 0
    """The neurons in each expert, if they have sites."""
    rescaled: bool
    no_attention: str | None
    """Why the layer has no pattern, if it has none."""
    no_neurons: str | None
    lacks: Literal["attn", "mlp"] | None = None
    """The half that the block doesn't have."""
    has_heads: bool = False
    """Whether its heads' outputs can be read and edited, as they may be with no pattern."""


class TraitsInfo(BaseModel):
    """See `model/specs/tasks.py`."""

    noun: str
    output: Output
    reads_text: bool
    reads_images: bool
    causal: bool
    generates: bool
    pooled: bool
    gives_words: bool


class ModelInfo(BaseModel):
    id: str
    revision: str | None
    family: str
    task: Task
    traits: TraitsInfo
    dtype: str
    fingerprint: str
    sampled_fingerprint: str | None = None
    """What the first release called this model, by which its investigations name their work."""
    n_parameters: int
    n_layers: int
    n_heads: int
    d_model: int
    d_mlp: int
    vocab_size: int
    context_length: int | None
    layers: list[LayerInfo]
    n_streams: int = 1
    """The stream's sites hold so many, side by side."""
    tower: list[LayerInfo] = []
    """The layers of its vision tower, if that has sites."""


class ImageInfo(BaseModel):
    """`TokenLayout`, for an image whose pixels are known."""

    width: int
    height: int
    preview: str
    thumbnail: str = ""
    """A much smaller JPEG, for a list of runs."""
    positions: list[int]
    boxes: list[list[float]]
    tiles: list[int]


class DescribedEdit(BaseModel):
    op: str
    text: str
    """Such as "head 9.9 set to zero at token 3"."""


class RecordingInfo(BaseModel):
    id: str
    model: ModelInfo
    tokens: list[str]
    token_ids: list[int]
    text: str
    continuation: str
    prompt_length: int
    source_length: int = 0
    """How many of the first tokens are an encoder-decoder's source."""
    n_positions: int
    n_frames: int
    answer_position: int
    """Where the output is read by default: the last position, the first mask, or 0 for a pooled head."""
    lean: bool = False
    edits: list[str]
    """As Python."""
    described_edits: list[DescribedEdit] = Field(default_factory=list)
    overridden: list[str] = Field(default_factory=list)
    """See `views/overrides.py`."""
    stop_reason: StopReason | None
    notice: str | None
    image: ImageInfo | None
    """Only in a batch that starts at position 0."""


class ViewQuery(Strict):
    """Positions are [start, stop), by default all. Views of one position take `position`, by default the last."""

    view: ViewName
    layer: int | None = None
    head: int | None = None
    start: int = Field(default=0, ge=0)
    stop: int | None = None
    position: int | None = None
    normalization: Normalization | None = None
    """By default only `mlp` is z-scored."""
    keys: Literal["all", "window"] = "all"
    """For `attention`. With "window", the keys outside [start, stop) are summed, except for token 0."""
    why: str | None = Field(default=None, max_length=40)
    """The id of a why, whose scores are then shown in the same layout."""


class BatchHeader(BaseModel):
    """Describes one float32 array. −∞ marks a cell with no value: masked, or unmatched in a comparison."""

    model: str
    hook: str
    hook_hf: str
    dtype: Literal["float32"] = "float32"
    shape: list[int]
    axes: list[str]
    timestep: int
    seq_position: int
    zoom_level: int
    normalization: Normalization
    view: ViewName
    recording: str
    start: int
    parts: list[str] | None = None
    """The names along the axis "part"."""
    mean: float | None = None
    std: float | None = None
    """Of the layer's raw values over the recording. Past 512 positions, they are estimated from a sample."""
    key_edges: list[int] | None = None
    """With `keys` "window": column c is the sum over the keys from `key_edges[c]` up to `key_edges[c + 1]`."""
    info: RecordingInfo | None = None
    predictions: dict[int, list[Candidate]] | None = None
    aligned: list[int | None] | None = None
    """In a comparison: for each position, the matching one of the other recording."""
    why: str | None = None
    units: str | None = None
    """Of that why's scores."""
    request: int | None = None
    final: bool = True


class Unit(Strict):
    """A layer, a head, a neuron, an expert, or an edge: one head's attention to the position `key`."""

    kind: Literal["layer", "head", "neuron", "expert", "edge"]
    layer: int
    index: int = 0
    key: int = 0


class Link(BaseModel):
    unit: Unit
    position: int
    via: str
    value: float


class LinkGroup(BaseModel):
    title: str
    meaning: str
    links: list[Link]


class TokenEffect(BaseModel):
    token: str
    effect: float


class Connections(BaseModel):
    upstream: list[LinkGroup]
    downstream: list[LinkGroup]
    promoted: list[TokenEffect]
    suppressed: list[TokenEffect]


class Histogram(BaseModel):
    edges: list[float]
    counts: list[int]


class Inspection(BaseModel):
    unit: Unit
    position: int
    quantity: str
    value: float
    z_score: float
    series: list[float]
    """The same quantity at every position; for an edge, at every key."""
    histogram: Histogram
    connections: Connections | None
    note: str | None
    """Why there are no connections, or what they leave out."""
    neurons: list[float] | None = None
    """For an expert that this token is routed to: the activations of its own neurons."""


class ReplayArray(BaseModel):
    header: BatchHeader
    stored_as: Literal["float32", "float16"]
    data: str
    """Little-endian values, deflated with zlib, in base64."""


class ReplayConnections(BaseModel):
    unit: Unit
    position: int
    connections: Connections
    reading: PartReading | None = None


class ReplayWhy(BaseModel):
    id: str
    """Its scores are the arrays `why/{id}/heat`, `why/{id}/heads/{layer}` and `why/{id}/mlp/{layer}`."""
    recording: str
    """The replay's own, or a reply of its chat."""
    drawn: bool
    """Whether it is of the recording whose views the replay holds. Only then has it scores."""
    report: WhyReport


class Replay(BaseModel):
    """A recording's views, complete enough to be explored with no server."""

    kind: Literal["replay"] = "replay"
    format_version: int
    info: RecordingInfo
    predictions: dict[int, list[Candidate]]
    arrays: dict[str, ReplayArray]
    connections: list[ReplayConnections]
    omitted: list[str]
    """What was left out or rounded to fit the size budget, in sentences."""
    chat: ChatReplay | None = None
    """For a chat: its turns. The other fields are then those of the reply that it ends on."""
    whys: list[ReplayWhy] = []
