"""The messages of the Prune workspace. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from rikugan.server.common_messages import CorpusChoice, PlanSpec, RecordingId, Request
from rikugan.views.schema import Strict

Stated = Annotated[str, Field(min_length=1)]


class Act(Strict):
    """One committed change to a plan, for an export's provenance. It has no time, so that exports repeat."""

    actor: str = Field(max_length=40)
    input: str = Field(max_length=40)
    action: str = Field(max_length=200)


class Prune(Request):
    """A job whose result is a `PruneResult`. What was measured before is answered at once."""

    type: Literal["prune"]
    id: RecordingId | None = None
    """For `cancel`."""
    task: Literal["block_influence", "angular_distance", "damage", "measure", "evaluate", "search", "export"]
    """`measure` is the quick part of `evaluate`. `export` evaluates too, for the model card."""
    corpus: CorpusChoice = CorpusChoice()
    plan: PlanSpec = PlanSpec()
    """For `damage` and `search`, the layers that are gone already. The two cosine scores ignore it."""
    count: int = Field(default=1, ge=1, le=1000)
    """How many more layers `search` chooses."""
    folder: str = Field(default="", max_length=255)
    """For `export`: a new folder inside the server's first `--dir`."""
    acts: list[Act] = Field(default=[], max_length=10_000)


class Evidence(BaseModel):
    """The measurement behind a number."""

    model: Stated
    revision: str | None
    fingerprint: Stated
    corpus: Stated
    corpus_digest: Stated
    n_tokens: int = Field(ge=1)
    self_sampled: bool
    caveat: Stated


class LayerScores(BaseModel):
    evidence: Evidence
    score: list[float | None]
    """By layer of the whole model. For damage, the KL from the whole model, and None where a layer is gone."""
    perplexity: list[float | None] | None
    """For damage."""


class Quality(BaseModel):
    evidence: Evidence
    perplexity: float
    original_perplexity: float
    kl: float
    top1_agreement: float
    held_out: bool
    n_parameters: int
    original_n_parameters: int
    healed: list[int]
    """The kept layers whose MLP was corrected."""


class Sample(BaseModel):
    prompt: str
    original: str
    pruned: str


class Mechanism(BaseModel):
    kind: str
    removed: list[str]
    """Heads, as layer.head."""
    weakened: list[str]
    """Heads that were kept, but now score under half as much. They have their numbers in the whole model."""
    of: int
    best_before: float
    best_after: float


class Behaviour(BaseModel):
    speedup: float
    samples: list[Sample]
    mechanisms: list[Mechanism]


class Round(BaseModel):
    layer: int
    perplexity: float


class Found(BaseModel):
    evidence: Evidence
    rounds: list[Round]


class Exported(BaseModel):
    folder: str
    files: list[str]
    size_bytes: int
    python: str = ""
    """How transformers loads it."""


class PruneResult(BaseModel):
    """Each task fills its own fields: `evaluate` fills quality and behaviour, and `export` those and exported."""

    scores: LayerScores | None = None
    quality: Quality | None = None
    behaviour: Behaviour | None = None
    found: Found | None = None
    exported: Exported | None = None
    notices: list[str] = []
    """Such as a cut that can't be healed."""


class Prunable(BaseModel):
    problem: str | None
    """Why this model can't be pruned."""
    layer_parameters: list[int]
    fixed: list[int]
    """Layers that can't be removed."""
    export_folder: str


class CorpusEntry(BaseModel):
    source: str
    """For `CorpusChoice`."""
    name: str
    kind: Literal["sampled", "upload", "file"]
    size_bytes: int | None
