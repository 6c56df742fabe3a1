"""The messages of the Diff workspace. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from rikugan.methods.diff.scanning import Trigger
from rikugan.methods.repair.report import RepairReport
from rikugan.model.shape import ModelShape
from rikugan.server.common_messages import ChatMessage, CorpusChoice, RecordingId, Request
from rikugan.server.probe.page_messages import ResultData, TensorData
from rikugan.server.prune.messages import Exported
from rikugan.views.why_schema import TokenChance

MOST_EXAMPLES = 1000
Example = str | list[int] | list[ChatMessage]
DiffTask = Literal[
    "scan", "at", "reply", "weights", "activations", "locate", "undo", "correct", "bake", "hold", "export"
]
OF_A_PAIR: tuple[DiffTask, ...] = ("scan", "at", "weights", "activations", "locate", "undo")
REPAIRS: tuple[DiffTask, ...] = ("undo", "correct", "bake")


class Diff(Request):
    """A job whose result is a `DiffResult`. Its `model` is the tuned one."""

    type: Literal["diff"]
    id: RecordingId | None = None
    task: DiffTask
    """`reply` continues a prompt. `hold` holds a repaired model beside the others, or without `repair`, an adapter's
    base. The rest are the library's calls of those names."""
    base: str | None = Field(default=None, max_length=1000)
    """A held model's handle or name, for the tasks that compare two."""
    corpus: CorpusChoice = CorpusChoice(source="built-in", window=64, windows=64)
    """What is scanned. For a repair, the text on which the model should stay as it is."""
    text: str | None = Field(default=None, max_length=1_000_000)
    """In place of the corpus's source."""
    prompts: list[Example] = Field(default=[], max_length=MOST_EXAMPLES)
    """`at` and `reply` take one."""
    keep: list[Example] = Field(default=[], max_length=MOST_EXAMPLES)
    """Prompts whose answers a repair should leave alone."""
    answer: str | None = Field(default=None, max_length=2000)
    """For `correct`."""
    recording: RecordingId | None = None
    """For `bake`: the run or reply whose edits are folded into the weights."""
    max_tokens: int = Field(default=16, ge=1, le=1000)
    repair: RecordingId | None = None
    """For `hold` and `export`: the job that made it."""
    folder: str = Field(default="", max_length=255)
    """For `export`: a new folder inside the server's first `--dir`."""
    adapter: bool = False


class NamedModel(BaseModel):
    handle: str
    name: str
    revision: str | None
    dtype: str

    @classmethod
    def of(cls, shape: ModelShape) -> NamedModel:
        return cls(handle=shape.fingerprint, name=shape.name, revision=shape.revision, dtype=shape.dtype)


class Derivation(BaseModel):
    """How a held model is made from another, whose weights it shares."""

    parent: NamedModel
    repair: str | None
    """The job that made the repair. None for an adapter's base."""

    @property
    def name(self) -> str:
        return f"{self.parent.name} " + ("without its adapter" if self.repair is None else f"+ repair {self.repair}")


class ScanSummary(BaseModel):
    corpus: str
    n_tokens: int
    n_windows: int
    windows_a_page: int
    mean_kl: float
    most_kl: float
    triggers: list[Trigger]
    notices: list[str]


class ScanWindow(BaseModel):
    """Each list has an item for each token: of the prediction that is made there."""

    number: int
    ids: list[int]
    tokens: list[str]
    kl: list[float]
    base: list[TokenChance]
    tuned: list[TokenChance]


class ScanContext(BaseModel):
    """A window up to one of its tokens."""

    window: int
    ids: list[int]
    tokens: list[str]
    kl: float


class ComparedPrompt(BaseModel):
    ids: list[int]
    tokens: list[str]
    base: list[TokenChance]
    tuned: list[TokenChance]
    """Each model's likeliest next tokens."""
    last_kl: float
    first: int
    """The position at which `kl` and `drift` begin. Of a long prompt they hold only the end."""
    sinks: list[int]
    kl: TensorData
    drift: dict[str, TensorData]
    """By their names in `d.at`. The last axis of each is the positions."""


class Continuation(BaseModel):
    ids: list[int]
    tokens: list[str]
    text: str
    ended: bool
    """Whether the model stopped by itself."""
    chances: list[TokenChance]
    """For its first token."""


class DiffResult(BaseModel):
    """It names the models that it is of. Each task fills its own fields."""

    task: DiffTask
    tuned: NamedModel
    base: NamedModel | None = None
    data: ResultData | None = None
    """For `weights`, `activations` and `locate`."""
    sentences: list[str] = []
    table: list[list[str]] = []
    """What the library prints. The first row is the header."""
    scan: ScanSummary | None = None
    compared: ComparedPrompt | None = None
    reply: Continuation | None = None
    report: RepairReport | None = None
    held: NamedModel | None = None
    exported: Exported | None = None


class DiffPlace(BaseModel):
    export_folder: str
