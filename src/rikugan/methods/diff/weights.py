"""How far each weight moved, in how many directions, and what the leading ones stand for, a layer at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.core.results.description import Fact, FigureSpec, Quantity, ResultDescription
from rikugan.core.text import visible
from rikugan.engine.runs import Cancel
from rikugan.methods.diff import spectra
from rikugan.methods.diff.layers import LayerPair, both_values, is_matrix, lora_factors, paired_layers, values_of
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.diff.results import DiffReport, summary
from rikugan.methods.diff.wording import DirectionSides, WeightDirection, add_words
from rikugan.model.adapted.effective import innermost

_LISTED, _WORDS_IN_A_CELL = 10, 4
_SIZE, _RANK = (
    {"title": "size of the change", "units": "share of the base's norm"},
    {"title": "effective rank of the change"},
)
_QUANTITIES = [
    Quantity.model_validate({"name": name, "scale": "positive", "ablatable": False, **said})
    for name, said in (("layer_size", _SIZE), ("layer_rank", _RANK), ("size", _SIZE), ("effective_rank", _RANK))
]
_FIGURES = [
    FigureSpec(name="layers", quantities=["layer_size", "layer_rank"], form="panels"),
    FigureSpec(name="largest", quantities=["size"], form="ranking", count=20),
]


class WeightChange(NamedTuple):
    name: str
    size: float
    ndim: int
    spectrum: spectra.Spectrum | None
    """Of a projection or an embedding that changed."""

    @property
    def rank(self) -> float:
        return math.nan if self.spectrum is None else self.spectrum.rank


def changes_of(pair: ModelPair, layer: LayerPair) -> Iterator[WeightChange]:
    device, factors = pair.tuned.device, lora_factors(layer)
    has_matrix = is_matrix(layer.tuned) or isinstance(innermost(layer.tuned.module), nn.Embedding)
    own = (
        ((name, x, x) for name, x in values_of(pair.base, layer.base).items()) if factors else both_values(pair, layer)
    )
    for name, before, after in own:
        if name == "weight" and has_matrix and before.ndim == 2:
            spectrum = spectra.of_factors(*factors) if factors else spectra.of_difference(before, after, device)
            moved = spectrum.norm if spectrum else 0.0
        else:
            spectrum, moved = None, spectra.norm_of(after, device, before)
        size = moved and (moved / whole if (whole := spectra.norm_of(before, device)) else math.inf)
        yield WeightChange(f"{layer.path}.{name}".lstrip("."), size, before.ndim, spectrum)


def weight_changes(pair: ModelPair, count: int, report: Report, cancel: Cancel) -> DiffReport:
    """`count` directions of each matrix are read as words."""
    layers, found, sides = paired_layers(pair), list[WeightChange](), list[DirectionSides]()
    for done, layer in enumerate(layers):
        stop_if_cancelled(cancel)
        report(Progress(done, len(layers), layer.path))
        for change in changes_of(pair, layer):
            found.append(change)
            sides += _sides(layer, change, count)
    add_words(pair.tuned, sides, report, cancel)
    directions = [each.direction for each in sides]
    sizes, ranks = torch.tensor([[x.size for x in found], [x.rank for x in found]])
    matrices, grids = _by_layer(pair, found)
    largest = sorted((x for x in found if x.size), key=lambda x: -x.size)
    facts = {"directions": [each.model_dump() for each in directions]} | _summary(largest, len(found), directions)
    return DiffReport(
        {"size": sizes.clone(), "effective_rank": ranks.clone(), **grids},
        dict.fromkeys(("size", "effective_rank"), ("weight",)) | dict.fromkeys(grids, ("layer", "matrix")),
        {"weight": [each.name for each in found], "matrix": matrices},
        pair.metadata("diff_weights") | facts,
        ResultDescription(
            title="How far each weight moved",
            quantities=_QUANTITIES,
            figures=_FIGURES,
            headline="size",
            facts=_facts(largest, directions),
        ),
    )


def _sides(layer: LayerPair, change: WeightChange, count: int) -> Iterator[DirectionSides]:
    if (spectrum := change.spectrum) is not None:
        for n, size in enumerate(spectrum.sizes[:count].tolist()):
            direction = WeightDirection(weight=change.name, number=n, share=min(1, (size / spectrum.norm) ** 2))
            yield DirectionSides(direction, layer.path, spectrum.reads[n], spectrum.writes[n])


def _by_layer(pair: ModelPair, changes: Sequence[WeightChange]) -> tuple[list[str], dict[str, Tensor]]:
    """The blocks' matrices by their names within a block, and their sizes and ranks [layer, matrix]."""
    cells = {
        (layer, change.name.removeprefix(prefix).removesuffix(".weight")): change
        for layer, prefix in enumerate(f"{block.whole.path}." for block in pair.tuned.parts.blocks)
        for change in changes
        if change.ndim > 1 and change.name.startswith(prefix)
    }
    names = list(dict.fromkeys(name for _, name in cells))
    grids = {
        name: torch.full((pair.tuned.shape.n_layers, len(names)), torch.nan) for name in ("layer_size", "layer_rank")
    }
    for (layer, name), change in cells.items():
        grids["layer_size"][layer, names.index(name)] = change.size
        grids["layer_rank"][layer, names.index(name)] = change.rank
    return names, grids


def _words(directions: Sequence[WeightDirection], weight: str) -> list[str]:
    """What the first of its directions that isn't noise reads, and likewise writes."""
    own = [each for each in directions if each.weight == weight]
    sides = ([each.reads for each in own], [each.writes for each in own])
    return [", ".join(map(visible, next(filter(None, side), [])[:_WORDS_IN_A_CELL])) for side in sides]


def _summary(moved: Sequence[WeightChange], total: int, directions: Sequence[WeightDirection]) -> dict[str, object]:
    """Those that moved most, and then some more that have words."""
    rows = [["Weight", "Change", "Rank", "Reads", "Writes"]]
    worded = [each for each in moved[_LISTED:] if any(_words(directions, each.name))]
    for each in (*moved[:_LISTED], *worded[:_LISTED]):
        rank = "" if math.isnan(each.rank) else f"{each.rank:.3g}"
        rows.append([each.name, f"{100 * each.size:.3g}%", rank, *_words(directions, each.name)])
    return summary([f"{len(moved):,} of {total:,} weights changed." if moved else "No weight changed."], rows, (1, 2))


def _facts(moved: Sequence[WeightChange], directions: Sequence[WeightDirection]) -> list[Fact]:
    worded = ((each.name, zip(("reads", "writes"), _words(directions, each.name), strict=True)) for each in moved)
    texts = ((name, "; ".join(f"{side} {words}" for side, words in sides if words)) for name, sides in worded)
    return [Fact(title=name, text=text) for name, text in texts if text][:_LISTED]
