"""The messages about indexes of neurons and features. The page's TypeScript is generated from these."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from rikugan.server.common_messages import CorpusChoice, RecordingId, Request
from rikugan.views.schema import Strict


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
    images: bool = False
    """Whether its corpus held images, whose patches are then its examples."""
    explained_variance: float | None
    l0: float | None
    warning: str | None
    """That the dictionary fits poorly. Show it before any chart."""


class DictionaryEntry(BaseModel):
    name: str
    """As `BuildIndex.dictionary` takes it. Whether it fits the model is found when it is loaded."""
    size_bytes: int
    is_set: bool = False
    """Transcoders for every layer. A why takes them, and an index doesn't."""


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
    """Its `source` may also be "images:" and a folder inside the server's `--dir` folders, which is read whole."""
    rebuild: bool = False
