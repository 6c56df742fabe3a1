"""The messages about indexes of neurons and features. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from rikugan.server.common_messages import CorpusChoice, RecordingId, Request
from rikugan.views.schema import Strict, TokenEffect


class IndexEntry(BaseModel):
    id: str
    site: str
    output_site: str
    """Where its edits act: the site, or what a transcoder predicts."""
    layer: int | None
    units: str
    """The dictionary's kind, or "neurons"."""
    n_units: int
    signed: bool
    corpus: str
    n_tokens: int
    complete: bool
    explained_variance: float | None
    l0: float | None
    warning: str | None
    """That the dictionary fits poorly. Show it before any chart."""


class DictionaryEntry(BaseModel):
    name: str
    """As `BuildIndex.dictionary` takes it. Whether it fits the model is found when it is loaded."""
    size_bytes: int


class UnitSummary(BaseModel):
    unit: int
    label: str | None
    density: float
    maximum: float
    tokens: list[str]
    """What its top examples most often peak on."""
    share: float | None
    """From a search: the share of its top examples that peak on the text."""
    matched: list[list[str]]
    """From a search: the tokens that spell the text in those examples, the commonest spelling first."""


class ActiveUnit(UnitSummary):
    value: float


class ActiveUnits(BaseModel):
    position: int
    ordinary: bool
    """False on attention sinks and special tokens, which indexes and most dictionaries leave out."""
    n_active: int
    error: float | None
    """How much of the site the dictionary misses here, as a share of its norm."""
    units: list[ActiveUnit]
    """The largest in magnitude."""


class UnitExample(BaseModel):
    activation: float
    tokens: list[str]
    activations: list[float | None]
    peak: int
    window: int
    position: int


class UnitQuantile(BaseModel):
    low: float
    high: float
    share: float
    examples: list[UnitExample]


class UnitHistogram(BaseModel):
    edges: list[float]
    counts: list[int]
    below: int
    above: int


class UnitCard(BaseModel):
    """`Index.unit`, and for a feature the tokens that it promotes."""

    unit: int
    label: str | None
    density: float
    negative_density: float
    maximum: float
    minimum: float
    robust_maximum: float
    robust_minimum: float
    histogram: UnitHistogram
    top: list[UnitExample]
    bottom: list[UnitExample]
    quantiles: list[UnitQuantile]
    promoted: list[TokenEffect] = []
    suppressed: list[TokenEffect] = []
    series: list[float | None] | None = None
    """Its value at each position of `recording`, if one was named."""


class Label(Strict):
    text: str = Field(max_length=500)
    """Empty takes the label away."""


class BuildIndex(Request):
    """The job of indexing a site's neurons, or a dictionary's features. The same request resumes."""

    type: Literal["index"]
    id: RecordingId | None = None
    """For `cancel`."""
    site: str | None = Field(default=None, max_length=200)
    dictionary: str | None = Field(default=None, max_length=1000)
    """A file or folder inside the server's `--dir` folders."""
    corpus: CorpusChoice
    rebuild: bool = False
