"""The text that a part is most active on, with the sign that it has here: from an index, or else from a scan.

The package's own text is scanned once for all of a model's neurons, heads and experts. Any other text, and any
feature, is scanned for just the parts asked about. Either way the model runs without edits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rikugan.core.files import PathLike
from rikugan.core.progress import Progress, Report
from rikugan.data import neutral
from rikugan.data.corpus import Corpus, as_corpus
from rikugan.engine.runs import Cancel
from rikugan.methods.index.indexfile import IndexInfo
from rikugan.methods.index.reading import Index, find_indexes
from rikugan.methods.sae.coder import Coder, feature_codes
from rikugan.methods.why.naming.keeping import Remembered
from rikugan.methods.why.naming.scanning import KEPT, QuickScan, Scanned, scan
from rikugan.methods.why.naming.writes import Written
from rikugan.methods.why.scores import UNIT_KINDS
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site
from rikugan.views.why_schema import PartExample, PartReading

_WINDOW = 64
_BEFORE, _AFTER = 8, 3
_NEAR = 0.5
"""Of the part's activation here. An example below it may show nothing of why it is active."""
_USUAL_SIGMAS, _SELECTIVE_SIGMAS = 1.5, 5.0
"""The largest of a few thousand normal values is under four."""


class Exemplified(NamedTuple):
    reading: PartReading
    """With only the label and the examples."""
    usual: bool = False
    """Whether it is often as active as here."""
    selective: bool = True
    """False if its top examples are just the tail of an even spread, so that their tokens mean nothing."""


def examples_of(
    binding: Binding, parts: Sequence[Written], corpus: Any, folders: Iterable[PathLike], report: Report, cancel: Cancel
) -> list[Exemplified]:
    indexes = sorted(((x, x.info) for x in find_indexes(binding.shape, folders)), key=lambda pair: -pair[1].n_tokens)
    found = [_from_index(indexes, each) for each in parts]
    has_text = binding.vocabulary.tokenizer is not None
    waiting = [n for n, each in enumerate(found) if corpus is not None or (has_text and each.examples_from is None)]
    results = [Exemplified(reading) for reading in found]
    scanned = _from_scan(binding, [parts[n] for n in waiting], corpus, report, cancel) if waiting else []
    for n, each in zip(waiting, scanned, strict=True):
        results[n] = each._replace(reading=each.reading.model_copy(update={"label": found[n].label}))
    return results


def _reading(written: Written, examples: list[PartExample], source: Any, label: str | None = None) -> PartReading:
    weak = not examples or abs(examples[0].activation) < _NEAR * abs(written.activation)
    return PartReading(label=label, examples=examples, examples_from=source, examples_weak=weak)


def _example(tokens: Sequence[str], peak: int, activation: float) -> PartExample:
    first = max(0, peak - _BEFORE)
    return PartExample(tokens=list(tokens[first : peak + _AFTER + 1]), peak=peak - first, activation=activation)


def _from_index(indexes: Sequence[tuple[Index, IndexInfo]], written: Written) -> PartReading:
    """An index of z is of its single dimensions, so it says nothing of a head."""
    part, subject = written.part, (written.site.name, written.coder.digest if written.coder else None)
    own = [index for index, info in indexes if part.kind != "head" and (info.site, info.dictionary) == subject]
    if not own or part.index is None:
        return PartReading()
    unit, label = own[0].unit(part.index), next(filter(None, (x.labels.get(part.index) for x in own)), None)
    listed = (unit.bottom if written.activation < 0 else unit.top)[:KEPT]
    return _reading(written, [_example(x.tokens, x.peak, x.activation) for x in listed], "index", label)


def _from_scan(
    binding: Binding, parts: Sequence[Written], corpus: Any, report: Report, cancel: Cancel
) -> list[Exemplified]:
    chosen: dict[Hashable, list[int]] = {}
    for each in parts:
        chosen.setdefault(_key(each), []).append(each.part.index or 0)
    units = {_key(each): _units(binding, each.site, each.coder, chosen[_key(each)]) for each in parts}
    if corpus is not None:
        own = _scanned(binding, units, as_corpus(corpus), report, cancel)
        return [_of_unit(binding, x, own, chosen[_key(x)].index(x.part.index or 0)) for x in parts]

    kept = Remembered(binding, "scan")
    whole, wanted = kept.get(), {_key(each): units[_key(each)] for each in parts if each.coder is not None}
    if whole is None:
        wanted |= {x: _units(binding, x, None, None) for x in binding.shape.sites if x.kind in UNIT_KINDS}
    own = _scanned(binding, wanted, Corpus([neutral.varied_text()]), report, cancel) if wanted else whole
    whole = whole or kept.put(own)
    return [
        _of_unit(binding, x, whole, x.part.index or 0)
        if x.coder is None
        else _of_unit(binding, x, own, chosen[_key(x)].index(x.part.index or 0))
        for x in parts
    ]


def _scanned(
    binding: Binding, units: Mapping[Hashable, Scanned], corpus: Corpus, report: Report, cancel: Cancel
) -> QuickScan:
    total = corpus.count(binding, _WINDOW)
    report(Progress(0, total, "examples"))
    windows = corpus.windows(binding, _WINDOW)
    return scan(binding, units, windows, lambda done: report(Progress(done, total, "examples")), cancel)


def _key(written: Written) -> Hashable:
    return written.site if written.coder is None else written.coder.digest


def _units(binding: Binding, site: Site, coder: Coder | None, chosen: list[int] | None) -> Scanned:
    if coder is not None:
        return Scanned(site, partial(feature_codes, coder, features=chosen or []))
    n_heads = binding.shape.layers[site.layer or 0].n_heads if site.kind == sites.Z else None
    return Scanned(site, partial(_activations, n_heads, chosen))


def _activations(n_heads: int | None, chosen: list[int] | None, x: Tensor) -> Tensor:
    x = x if n_heads is None else x.float().unflatten(1, (n_heads, -1)).norm(dim=-1)
    return x if chosen is None else x[:, chosen]


def _of_unit(binding: Binding, written: Written, found: QuickScan, column: int) -> Exemplified:
    if not found.n_tokens:
        return Exemplified(_reading(written, [], "scan"))
    extremes, sign = found.extremes[_key(written)], -1 if written.activation < 0 else 1
    places = zip(*(x[int(sign < 0), :, column].tolist() for x in extremes[:3]), strict=True)
    examples = [
        _example(binding.vocabulary.labels(found.windows[window]), position, sign * peak)
        for peak, window, position in places
        if peak > 0
    ]
    mean, square = (extremes.sums[:, column] / found.n_tokens).tolist()
    spread = math.sqrt(max(0, square - mean**2))
    usual = sign * (written.activation - mean) < _USUAL_SIGMAS * spread
    selective = bool(examples) and sign * (examples[0].activation - mean) > _SELECTIVE_SIGMAS * spread
    return Exemplified(_reading(written, examples, "scan"), usual, selective)
