"""What a result says of itself. Figures, tables and the page are made from this, never from a name or a wording.

Fields that hold a tensor's name only point at it. The page's TypeScript is generated from these models.
"""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict

from rikugan.core.errors import ArgumentError
from rikugan.core.intervals import LEVEL

CoordinateKind = Literal[
    "example",
    "layer",
    "head",
    "neuron",
    "expert",
    "feature",
    "position",
    "span",
    "region",
    "token",
    "node",
    "edge",
    "number",
    "category",
]


class _Described(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Interval(_Described):
    """The tensors that hold the two ends of a confidence interval."""

    low: str
    high: str
    level: float = LEVEL


class Rounding(_Described):
    """In half precision, the tensors that say which values may be nothing but rounding."""

    limit: str
    """Each example's."""
    within: str
    """Whether the mean is within its own."""
    precision: str


class Divisor(_Described):
    """One example's values are divided by its `plus` − `minus`, two tensors with a number for each example."""

    plus: str
    minus: str


class ReferenceLine(_Described):
    value: float
    title: str


class Quantity(_Described):
    """One thing that was measured, and the tensors that hold it."""

    name: str
    """As `quantity=` takes it. It is also the tensor's name, unless `tensor` gives another."""
    title: str
    units: str = ""
    scale: Literal["signed", "positive", "share", "rank", "log", "spread", "auto"] = "auto"
    """Centred on zero; from zero; from 0 to 1; from 1, which is best; positive, over orders of magnitude; between its
    own extremes; or signed only if some value is negative."""
    role: Literal["finding", "total", "detail"] = "finding"
    """A finding is offered as a picture, a total is one number to quote beside it, and a detail is there on request."""
    tensor: str = ""
    """The values, with each example's own if it has an example axis."""
    mean: str | None = None
    """The tensor that sums up the examples, where that is more than their plain mean or has an interval."""
    interval: Interval | None = None
    """Of `mean`, or of a tensor without an example axis."""
    significant: str | None = None
    """Which means differ from zero, allowing for the number of cells."""
    count: str | None = None
    """How many examples have each cell."""
    rounding: Rounding | None = None
    divisor: Divisor | None = None
    reach: str | None = None
    """The most that each cell's mean could be."""
    confirmed: str | None = None
    """For an estimate: a tensor that is a number where the cell was also measured exactly."""
    by_layer: str | None = None
    """The same values for each layer alone, from which `layer=` picks."""
    at: dict[str, int] = {}
    """Axes of the tensor that are held at one index."""
    over: Literal["image", "text"] | None = None
    """Only the entries of the last axis that lie on the image, or only the others. They are painted in place."""
    worded: bool = False
    """Whether a cell shows its top word, in place of its number."""
    example_titles: list[str] = []
    """If the title differs between examples."""
    lines: list[ReferenceLine] = []
    group: str | None = None
    """The page shows the findings of one group side by side."""
    block: Literal["attn", "mlp"] | None = None
    """The half of a layer that a cell stands for."""
    ablatable: bool = True
    """Whether switching a cell's part off tests what the cell shows."""

    def model_post_init(self, _: object) -> None:
        self.__dict__["tensor"] = self.tensor or self.name

    def tensor_names(self) -> list[str]:
        interval = [self.interval.low, self.interval.high] if self.interval else []
        rounding = [self.rounding.limit, self.rounding.within] if self.rounding else []
        divisor = [self.divisor.plus, self.divisor.minus] if self.divisor else []
        named = [self.tensor, self.mean, self.significant, self.count, self.reach, self.confirmed, self.by_layer]
        return [name for name in (*named, *interval, *rounding, *divisor) if name]


class ImageLayout(_Described):
    """An image, and the box in pixels of each token that stands for a part of it."""

    positions: list[int]
    boxes: list[list[float]]
    tiles: list[int]
    size: list[int]
    preview: str
    """A JPEG, in base64."""
    sinks: list[int] = []


class Entries(_Described):
    """What lies along an axis. Each list has an item for each entry, and None is the plain case."""

    size: int | None = None
    """How many entries a short example has. The rest of the axis is padding."""
    labels: list[str] | None = None
    """In place of the result's own."""
    numbers: list[float] | None = None
    """What each entry is called by: a layer's real number, a position, a strength. By default its index."""
    tokens: list[str] | None = None
    positions: list[int | None] | None = None
    """The token of the clean prompt that each stands for. On an axis of positions, by default its number."""
    heads: list[list[int]] | None = None
    """The query heads that each shared K or V serves."""
    boxes: list[list[float]] | None = None
    """Of regions, on `image`."""
    image: ImageLayout | None = None
    sinks: list[int] = []
    """The indices of attention sinks, which set neither the colours nor the ranking."""


class Coordinate(_Described):
    """What one axis runs over."""

    kind: CoordinateKind
    title: str
    note: str | None = None
    """Such as whose tokens these are."""
    entries: Entries = Entries()
    by_example: list[Entries] = []
    """If examples have entries of their own."""
    comparable: bool = True
    """Whether an entry means the same in every example, so that they have a mean."""
    log: bool = False
    """Whether numbers are spaced by their logarithms."""
    missing: dict[str, str] = {}
    """By label, why an entry has no values."""
    tensor: str | None = None
    """One that holds the entries' numbers or ids."""

    def entries_of(self, example: int | None) -> Entries:
        """An example's own, on top of those that all share."""
        if example is None or not self.by_example:
            return self.entries
        return self.entries.model_copy(update={k: v for k, v in self.by_example[example] if v is not None})


class GraphNode(_Described):
    name: str
    kind: Literal["embed", "token", "head", "mlp", "neuron", "expert", "feature", "error", "logits"]
    layer: int | None = None
    index: int | None = None
    """Of a head, neuron, expert or feature, in its layer."""
    position: int | None = None


class GraphInput(_Described):
    """Where edges arrive. Heads that share a K or V share an input."""

    name: str
    kind: Literal["q", "k", "v", "stream"]
    nodes: list[int]


class SparseGraph(_Described):
    """Edges as parallel tensors, with one entry for each edge that there is."""

    nodes: list[GraphNode]
    """In forward order."""
    weight: str
    """The quantity on the edges."""
    source: str = "source"
    """The tensor of indices into `nodes`."""
    target: str = "target"
    """The tensor of indices into `inputs`; or with no inputs, into `nodes`."""
    inputs: list[GraphInput] = []
    joins: str | None = None
    """The tensor with the size of the smallest subgraph that holds each edge. Without it, the strongest come first."""
    curve: str | None = None
    """A quantity that was measured on subgraphs, along an axis of their sizes."""
    opening: int = 60
    """The size that the page shows first."""
    note: str = ""
    """How the curve was measured."""


class TopWords(_Described):
    """The likeliest words of each cell: two tensors whose last axis runs over them."""

    ids: str
    scores: str
    vocabulary: dict[str, str]


class ImageReply(_Described):
    """An answer about an image, token by token, beside the answer without it. The first three name tensors."""

    ids: str
    logprob: str
    control_logprob: str
    tokens: list[str]
    text: str
    control_text: str
    image: ImageLayout | None


class FigureSpec(_Described):
    """A figure that `plot` draws by name."""

    name: str
    quantities: list[str]
    form: Literal["single", "panels", "curves", "sum", "ranking", "strongest", "histogram", "numbers"] = "single"
    """One of the quantities, by default the first; each in a panel; all on one plot; as bars with their running sum;
    the largest cells as bars; the entries of the last axis that peak highest; its values' counts; or single numbers."""
    along: str | None = None
    """The axis that curves run along, where there are several."""
    count: int | None = None
    """How many cells, entries or edges are drawn by default."""
    title: str = ""
    """In place of the result's."""
    label: str = ""
    """What the quantities have in common, for the axis that they share."""
    absent: str = ""
    """What to do if the result lacks the quantities."""


class Notice(_Described):
    """A reason to doubt a result. Programs read the code, which stays; people read the text, which may change."""

    code: str
    text: str
    prominent: bool = False
    """Whether figures carry it too."""


class Fact(_Described):
    """A line about how the result was made."""

    title: str
    text: str
    by_example: list[str] = []


class Coverage(_Described):
    """How far a method that takes its examples in order has come."""

    finished: int
    begun: bool
    """Whether the next has any value yet."""


class ResultDescription(_Described):
    """All of the above for one result. Whatever a method leaves out is filled in from its tensors and axes."""

    title: str = ""
    quantities: list[Quantity] = []
    """The first finding is the one on show."""
    coordinates: dict[str, Coordinate] = {}
    """By axis."""
    figures: list[FigureSpec] = []
    """The first is `plot`'s default."""
    headline: str | None = None
    """The quantity that tables hold by default, if not the first."""
    graph: SparseGraph | None = None
    words: TopWords | None = None
    reply: ImageReply | None = None
    notices: list[Notice] = []
    facts: list[Fact] = []
    caption: str = ""
    targets: list[str] = []
    """What is explained in each example, in words."""
    prompts: list[list[int]] = []
    """Each example's clean prompt, as ids."""
    paired: bool = False
    """Whether corrupt prompts were read too."""
    coverage: Coverage | None = None

    def quantity(self, name: str | None = None) -> Quantity:
        """By its name, or by default the one on show."""
        if not self.quantities:
            raise ArgumentError("This result has no tensors, so there is nothing to show.")
        if name is None:
            return next((each for each in self.quantities if each.role == "finding"), self.quantities[0])
        for each in self.quantities:
            if each.name == name:
                return each
        known = ", ".join(each.name for each in self.quantities)
        raise ArgumentError(f"quantity is {name!r:.80}, but this result has {known}.")

    def tensor_names(self) -> set[str]:
        """Every tensor that has a part in the description."""
        names: list[str | None] = [name for each in self.quantities for name in each.tensor_names()]
        names += [each.tensor for each in self.coordinates.values()]
        names += [self.graph.source, self.graph.target, self.graph.joins] if self.graph else []
        names += [self.words.ids, self.words.scores] if self.words else []
        names += [self.reply.ids, self.reply.logprob, self.reply.control_logprob] if self.reply else []
        return {name for name in names if name}
