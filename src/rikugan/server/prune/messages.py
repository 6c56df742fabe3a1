"""The messages of the Prune workspace. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from rikugan.methods.registry.requests import MetricName
from rikugan.server.common_messages import CorpusChoice, PlanSpec, RecordingId, Request
from rikugan.server.probe.messages import MOST_PAIRS, PairSpec
from rikugan.views.schema import Strict

Stated = Annotated[str, Field(min_length=1)]


class Act(Strict):
    """One committed change to a plan, for an export's provenance. It has no time, so that exports repeat."""

    actor: str = Field(max_length=40)
    input: str = Field(max_length=40)
    action: str = Field(max_length=200)


class DistillSpec(Strict):
    """A budget of tokens, from a corpus that `GET /corpora` lists. The other fields are `CorpusChoice`'s."""

    tokens: int = Field(ge=4, le=1_000_000_000)
    source: str = Field(default="sampled", max_length=1000)
    window: int = Field(default=64, ge=2, le=32_768)
    skip: int = Field(default=0, ge=0, le=4096)


class Prune(Request):
    """A job whose result is a `PruneResult`. What was measured before is answered at once."""

    type: Literal["prune"]
    id: RecordingId | None = None
    """For `cancel`."""
    task: Literal[
        "block_influence", "angular_distance", "damage", "measure", "evaluate", "search", "export", "distill", "pairs"
    ]
    """`measure` is the quick part of `evaluate`. `distill` measures too, and `export` evaluates for the model card."""
    corpus: CorpusChoice = CorpusChoice()
    plan: PlanSpec = PlanSpec()
    """For `damage` and `search`, the layers that are gone already. The two cosine scores ignore it."""
    count: int = Field(default=1, ge=1, le=1000)
    """How many more layers `search` chooses."""
    folder: str = Field(default="", max_length=255)
    """For `export`: a new folder inside the server's first `--dir`."""
    acts: list[Act] = Field(default=[], max_length=10_000)
    distill: DistillSpec | None = None
    """With this, `evaluate`, `pairs` and `export` are of the distilled model. What is left to train is done first."""
    pairs: list[PairSpec] = Field(default=[], max_length=MOST_PAIRS)
    metric: MetricName = "auto"


class Evidence(BaseModel):
    """The measurement behind a number."""

    model: Stated
    revision: str | None
    fingerprint: Stated
    corpus: Stated
    corpus_digest: Stated
    n_tokens: int = Field(ge=1)
    n_texts: int | None = None
    """For a classifier or an embedding model, which reads a text at a time."""
    self_sampled: bool
    caveat: Stated


class LayerScores(BaseModel):
    evidence: Evidence
    score: list[float | None]
    """By layer of the whole model. For damage, the `measure`, and None where a layer is gone."""
    perplexity: list[float | None] | None
    """For damage to a model that predicts words."""
    measure: Literal["kl", "cosine_distance", "logit_change"] = "kl"
    """What damage is, as in `Quality`."""


class Quality(BaseModel):
    evidence: Evidence
    perplexity: float | None = None
    """Only a model that predicts words has one."""
    original_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None
    cosine_distance: float | None = None
    """In place of the KL and the agreement, for an embedding: 1 − the cosine with the whole model's."""
    logit_change: float | None = None
    """In their place for a head with no softmax: the mean size of a logit's change."""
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
    perplexity: float | None = None
    """Or else the damage, under its name in `Quality`."""
    kl: float | None = None
    cosine_distance: float | None = None
    logit_change: float | None = None


class Found(BaseModel):
    evidence: Evidence
    rounds: list[Round]


class CurvePoint(BaseModel):
    """On the held-out windows of the text that is trained on."""

    tokens: int
    kl: float
    perplexity: float
    original_perplexity: float


class Distillation(BaseModel):
    curve: list[CurvePoint]
    trained_tokens: int | None
    """At the point that was kept. None until it ends."""


class MeanScore(BaseModel):
    mean: float
    low: float | None
    """Of a 95% interval, which one pair doesn't have."""
    high: float | None


class PairCost(BaseModel):
    fingerprint: Stated
    n_pairs: int
    metric: str
    whole: MeanScore
    pruned: MeanScore
    change: MeanScore
    original_n_right: int | None
    """For logit differences, how many are above zero."""
    n_right: int | None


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
    distillation: Distillation | None = None
    pairs: PairCost | None = None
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
