"""One unit of an index, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from rikugan.core.text import printable
from rikugan.methods.index import bins
from rikugan.methods.index.indexfile import IndexInfo, lists_in
from rikugan.methods.index.pictures import MARK, ExampleImage, example_image
from rikugan.methods.index.tally import BOTTOM, SAMPLES, TOP, Entries, window_of
from rikugan.model.inputs.labels import Vocabulary

_OUTLIER = 4


@dataclass(frozen=True)
class ActivatingExample:
    activation: float
    tokens: list[str]
    pieces: list[str]
    """The same as running text: a character that spans tokens is whole in the last. The peak's is never empty."""
    token_ids: list[int]
    activations: list[float | None]
    """The unit's value on each token. None on attention sinks and special tokens."""
    peak: int
    """Which of `tokens` this is an example of."""
    window: int
    position: int
    """Of that token in its window. In an index of images, a window is one input."""
    image: ExampleImage | None = None
    """If the token is part of an image: a thumbnail, and its box."""

    @property
    def token(self) -> str:
        return self.tokens[self.peak]

    def __str__(self) -> str:
        if self.image is not None:
            box = ", ".join(f"{edge:.0f}" for edge in self.image.box)
            return f"{self.activation:9.3g}  {printable(self.image.name) or f'input {self.window}'} at ({box})"
        text = "".join(f"«{token}»" if n == self.peak else token for n, token in enumerate(self.pieces))
        return f"{self.activation:9.3g}  " + printable(text).replace("\n", "↵").replace("\t", "⇥")


@dataclass(frozen=True)
class Quantile:
    low: float
    high: float
    share: float
    """Of the unit's positive activations."""
    examples: list[ActivatingExample]


@dataclass(frozen=True, repr=False)
class IndexedUnit:
    """What an index holds of one neuron or feature. It prints as its examples."""

    unit: int
    label: str | None
    density: float
    """The share of tokens on which it is above zero."""
    negative_density: float
    maximum: float
    minimum: float
    """Zero if it is never negative, as `maximum` is if it is never positive."""
    robust_maximum: float
    """Where colours should saturate: the largest top example within 4 times their upper quartile."""
    robust_minimum: float
    histogram: bins.ActivationHistogram
    top: list[ActivatingExample]
    bottom: list[ActivatingExample]
    quantiles: list[Quantile]
    """Highest first."""

    def text(self, count: int = 10) -> str:
        """Lay out the unit's examples for a terminal.

        Args:
            count: How many top examples to show. Each other kind gets a third as many.

        Returns:
            A line for each example, under headings.

        Example:
            >>> print(rk.Index("my-index").unit(12).text(count=3))
        """
        named = f" “{printable(self.label)}”" if self.label else ""
        lines = [f"Unit {self.unit}{named}: above zero on {self.density:.3%} of tokens, at most {self.maximum:.3g}"]
        groups = [(f"From {part.low:.3g} to {part.high:.3g}", part.examples) for part in self.quantiles]
        for title, examples in (("Top", self.top), *groups, ("Most negative", self.bottom)):
            shown = examples[:count] if examples is self.top else examples[: max(1, count // 3)]
            lines += [title, *map(str, shown)] if shown else []
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()


def unit_from(
    number: int,
    rows: Mapping[str, Tensor],
    info: IndexInfo,
    spelling: Vocabulary,
    label: str | None,
    n_quantiles: int,
    pictures: Mapping[int, bytes],
) -> IndexedUnit:
    found = {
        name: _examples(entries, info.settings.before, spelling, pictures) for name, entries in lists_in(rows).items()
    }
    top, bottom, counts = found[TOP], found.get(BOTTOM, []), rows["counts"].long()
    positive, negative = int(counts[: bins.BINS].sum()), int(counts[bins.BINS :].sum())
    maximum, minimum = (examples[0].activation if examples else 0.0 for examples in (top, bottom))
    highest, lowest = _robust(top), _robust(bottom)
    quantiles = [
        Quantile(low, min(high, maximum), n / positive, [x for x in found[SAMPLES] if low <= x.activation < high])
        for low, high, n in reversed(bins.quantiles(counts, n_quantiles))
    ]
    return IndexedUnit(
        unit=number,
        label=label,
        density=positive / max(1, info.n_tokens),
        negative_density=negative / max(1, info.n_tokens),
        maximum=maximum,
        minimum=minimum,
        robust_maximum=highest,
        robust_minimum=lowest,
        histogram=bins.histogram(counts, lowest, highest),
        top=top,
        bottom=bottom,
        quantiles=quantiles,
    )


def _robust(extremes: Sequence[ActivatingExample]) -> float:
    values = [example.activation for example in extremes]
    if len(values) < 2:
        return sum(values, 0.0)
    usual = abs(values[max(1, len(values) // 4)])
    return next(value for value in values if abs(value) <= _OUTLIER * usual)


def _examples(
    entries: Entries, before: int, spelling: Vocabulary, pictures: Mapping[int, bytes]
) -> list[ActivatingExample]:
    found = []
    columns = (entries[name].tolist() for name in ("rank", "position", "ids", "values"))
    for slot, (rank, position, ids, values) in enumerate(zip(*columns, strict=True)):
        key = int(entries["picture"][slot]) if "picture" in entries else -1
        if rank and key in pictures:  # its neighbours in reading order would say nothing
            image, value = example_image(pictures[key], key, entries["box"][slot].tolist()), values[before]
            found.append(
                ActivatingExample(value, [MARK], [MARK], [ids[before]], [value], 0, window_of(rank), position, image)
            )
        elif rank:
            peak = min(position, before)
            kept = [token for token in ids if token >= 0]
            shown = [None if math.isnan(value) else value for value in values[before - peak :][: len(kept)]]
            tokens, pieces = spelling.labels(kept), spelling.additions(kept)
            pieces[peak] = pieces[peak] or tokens[peak]
            found.append(
                ActivatingExample(values[before], tokens, pieces, kept, shown, peak, window_of(rank), position)
            )
    return found
