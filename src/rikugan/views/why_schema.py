"""A why as plain data: what the page draws, a replay holds and the terminal prints.

A score is a part's activation × the linearised gradient, in the units of `WhyQuestion.units`. Positive speaks for the
target.
"""

from __future__ import annotations

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict

from rikugan.core.results.description import Notice
from rikugan.model.specs.tasks import Output

PartKind = Literal["token", "head", "neuron", "expert", "feature", "error", "answer"]
WhyStage = Literal["scores", "proof", "graph", "names"]
"""The last that is done. They come in this order."""
ProofFailure = Literal["no_small_set", "unlikely", "no_parts"]
"""The largest set tried fell short; the target is very unlikely as it is, or the part is off; nothing may be blamed."""
OWN_EMBEDDING, OTHER_EMBEDDING = UNNAMED_EMBEDDINGS = ("its own embedding", "the other embedding")
"""The `target` of an embedding that is compared with no text."""


class WhyPart(BaseModel):
    """One part of the model at one token.

    Args:
        kind: "token", "head", "neuron", "expert", "feature", a dictionary's "error", or the "answer".
        position: The token's position.
        layer: None for a token and the answer.
        index: Of a head, neuron, expert or feature, in its layer.
        site: For a feature or an error in a layer that has several dictionaries: the site that its own reads.
            For a neuron inside an expert: its site.

    Example:
        >>> assert rk.WhyPart(kind="neuron", layer=9, index=120, position=3).name == "neuron 9.120@3"
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: PartKind
    position: int
    layer: int | None = None
    index: int | None = None
    site: str | None = None

    @property
    def name(self) -> str:
        """Such as "neuron 13.1033@2" or "token@2"."""
        address = ".".join(str(number) for number in (self.layer, self.index) if number is not None)
        where = re.sub(r"^blocks\.\d+\.", "", self.site or "")
        return f"{where} {self.kind} {address}".strip() + f"@{self.position}"

    def __repr__(self) -> str:
        return f"<{self.name}>"


class ScoredPart(BaseModel):
    part: WhyPart
    score: float


class TokenChance(BaseModel):
    id: int
    token: str
    prob: float


class WhyQuestion(BaseModel):
    position: int
    """Where the prediction is made. A language model's target is what follows it."""
    target_ids: list[int]
    target: str
    prob: float
    against_ids: list[int] | None = None
    against: str | None = None
    against_prob: float | None = None
    likeliest: list[TokenChance]
    """The model's own first choices at `position`."""
    part: WhyPart | None = None
    """Given if the question is why this part was active, and not why the target was said."""
    units: str
    value: float
    """What is explained, in those units."""
    output: Output = "next_token"
    """What the model gives. Of an embedding, `target` is what it is compared with, and every `prob` a cosine."""


class RemovalTrial(BaseModel):
    """The real model, run with some parts set to zero."""

    size: int
    prob: float


class WhyProof(BaseModel):
    """For a question about a part, every `prob` outside `instead` is the share of its activation that is left."""

    found: bool
    """Whether a small set was found. If not, `culprits` is empty and the rest describes the largest set tried."""
    failure: ProofFailure | None = None
    culprits: list[WhyPart]
    """The most needed first."""
    each_needed: bool = False
    """Whether every culprit was put back in turn, and the others then fell short."""
    candidates: int
    """How many cells there were to choose from."""
    tried: int
    """The size of the largest set that was removed."""
    prob_without: float
    against_prob_without: float | None = None
    instead: list[TokenChance]
    """The model's first choices without them."""
    instead_at: int = 0
    """In place of which of the target's tokens: the one that lost the most."""
    curve: list[RemovalTrial]
    """Without the first 0, 1, 2, 4… of them, and without all."""
    random_probs: list[float]
    """The target's probability without as many random parts of like size, for each draw. Empty if there are too few."""
    random_size: float | None = None
    """The summed lengths of what those write to the stream, over the culprits'."""
    unrelated_kl: float | None
    """How far the same units, off at every token, move the predictions on unrelated text, in nats a token."""
    random_unrelated_kl: float | None = None
    """The same for the first draw of random parts."""


class PartExample(BaseModel):
    tokens: list[str]
    peak: int
    """The index of the token that the part is most active on."""
    activation: float


class PartReading(BaseModel):
    """What a part seems to mean. Unlike a proof, it is only a reading."""

    caption: str = ""
    """Its best short name. It is never made of noise."""
    caption_from: Literal["label", "words", "attention", "usual", "examples", "prompt"] | None = None
    """The first of these that there is. "usual": it is often as active as here. "prompt": only its token is known."""
    words: list[str] = []
    """What it writes, strongest first. Empty if they are noise."""
    source: Literal["jacobian", "push", "unembedding"] | None = None
    noise: bool = False
    """Whether its words stand out no more than a random direction's."""
    standout: float | None = None
    """How far its three strongest words stand above all others, in standard deviations."""
    threshold: float | None = None
    """The standout that it had to pass."""
    label: str | None = None
    """From an index."""
    examples: list[PartExample] = []
    examples_from: Literal["index", "scan"] | None = None
    examples_weak: bool = False
    """Whether none reaches half of its activation here, so that they may not show why it is active."""


class AttendedToken(BaseModel):
    position: int
    weight: float
    """In the pattern."""
    score: float
    """The part of the head's score that came from this token."""


class HeadStory(BaseModel):
    read: list[AttendedToken]
    query_causes: list[ScoredPart]
    key_causes: list[ScoredPart]
    """What made it look at the first of `read` and not at other tokens, through its query and through the keys.

    Scores are in attention logits. A cause at another token acts on that token's key.
    """


class WhyNode(BaseModel):
    id: str
    part: WhyPart
    score: float
    activation: float | None = None
    """For a head or an expert, its output along the answer's gradient."""
    culprit: bool = False
    unexplained: float | None = None
    """The share of its input that comes from parts outside the graph."""
    reading: PartReading | None = None
    story: HeadStory | None = None


class WhyEdge(BaseModel):
    source: str
    target: str
    weight: float
    """What the source adds to the target's activation along direct paths."""
    effect: float
    """The same in the answer's units, so that edges into different nodes compare."""


class NodeGroup(BaseModel):
    name: str
    nodes: list[str]


class WhyDiagram(BaseModel):
    nodes: list[WhyNode]
    """In forward order, with the answer last."""
    edges: list[WhyEdge]
    """Each node's strongest in and out come first, and then the others by their effect."""
    drawn: int = 0
    """How many of the first edges are worth drawing."""
    unexplained: float
    groups: list[NodeGroup] = []


class WhyReport(BaseModel):
    stage: WhyStage
    question: WhyQuestion
    tokens: list[str]
    """Those that the model read: up to `position`, and all but the last of the target's."""
    token_scores: list[float]
    token_shares: list[float]
    """The same over the sum of their sizes."""
    heads: list[ScoredPart]
    neurons: list[ScoredPart]
    """The strongest of each, for and against. Experts or features stand in for neurons."""
    proof: WhyProof | None = None
    diagram: WhyDiagram | None = None
    sentences: list[str]
    notices: list[Notice] = []
