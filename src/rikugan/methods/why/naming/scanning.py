"""A quick scan of some units over a corpus: where each is largest and smallest, and how it is spread.

Only the few best places are kept, one a window, so memory doesn't grow with the corpus.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rikugan.core.errors import NumericalError
from rikugan.data.corpus import Window
from rikugan.engine import planning
from rikugan.engine.capture import capture_ordinary, kept_bytes
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.engine.sweep.kernels import fast_kernels
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

KEPT = 5


class Scanned(NamedTuple):
    """Some units of one site."""

    site: Site
    values: Callable[[Tensor], Tensor]
    """The site [token, width] -> [token, unit]"""


class Extremes(NamedTuple):
    """On the host. Along `sign`, first comes the activation and then its negative."""

    peaks: Tensor
    """[sign, place, unit], largest first. A zero is no place."""
    windows: Tensor
    positions: Tensor
    sums: Tensor
    """[2, unit]: of the activation, and of its square."""


@dataclass
class QuickScan:
    extremes: dict[Hashable, Extremes] = field(default_factory=dict)
    windows: dict[int, Window] = field(default_factory=dict)
    """Those that some place lies in, by number."""
    n_tokens: int = 0


def scan(
    binding: Binding,
    units: Mapping[Hashable, Scanned],
    windows: Iterable[Window],
    on_windows: Callable[[int], None],
    cancel: Cancel,
) -> QuickScan:
    """`on_windows` is told how many are done."""
    total, done, work = QuickScan(), 0, partial(_of_batch, binding, units, cancel)
    extra = kept_bytes(binding, {each.site for each in units.values()})
    numbered = enumerate(map(Encoded, windows))
    for some in planning.in_batches(binding, numbered, lambda item: item[1], work, extra=extra):
        for key, found in some.extremes.items():
            total.extremes[key] = _merged(total.extremes[key], found) if key in total.extremes else found
        used = {number for found in total.extremes.values() for number in found.windows.unique().tolist()}
        total.windows = {number: ids for number, ids in (total.windows | some.windows).items() if number in used}
        total.n_tokens, done = total.n_tokens + some.n_tokens, done + len(some.windows)
        on_windows(done)
    return total


def _of_batch(
    binding: Binding, units: Mapping[Hashable, Scanned], cancel: Cancel, batch: Sequence[tuple[int, Encoded]]
) -> QuickScan:
    """An encoder-decoder's units are scanned a side at a time."""
    sides: dict[range, dict[Hashable, Scanned]] = {}
    for key, each in units.items():
        sides.setdefault(binding.shape.own_positions(each.site, 1), {})[key] = each
    found = [_of_one_side(binding, own, cancel, batch) for own in sides.values()]
    extremes = {key: x for each in found for key, x in each.extremes.items()}
    return QuickScan(extremes, found[0].windows, found[0].n_tokens)


def _of_one_side(
    binding: Binding, units: Mapping[Hashable, Scanned], cancel: Cancel, batch: Sequence[tuple[int, Encoded]]
) -> QuickScan:
    numbers, prompts = torch.tensor([number for number, _ in batch]), [prompt for _, prompt in batch]
    with binding.using(), fast_kernels(binding):
        values, usable = capture_ordinary(binding, prompts, {each.site for each in units.values()}, cancel)
    if not (lengths := usable.sum(1)).any():
        return QuickScan(windows={number: prompt.ids for number, prompt in batch})
    places = pad_sequence([row.nonzero()[:, 0] for row in usable], batch_first=True)
    found = to_host([x for site, of in units.values() for x in _reduced(of(values[site]).float(), lengths.tolist())])
    extremes = {}
    for key, peaks, rows, at, sums in zip(units, found[::4], found[1::4], found[2::4], found[3::4], strict=True):
        if not sums.isfinite().all():
            raise NumericalError(f"{units[key].site.name} isn't finite on this corpus, so it has no top examples.")
        extremes[key] = Extremes(peaks, numbers[rows].int(), places[rows, at].int(), sums.double())
    return QuickScan(extremes, {number: prompt.ids for number, prompt in batch}, int(lengths.sum()))


def _reduced(values: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """[token, unit] -> the peaks, their rows, which ordinary token of its row each is, and the sums."""
    padded = pad_sequence(list(values.split(lengths)), batch_first=True)
    high, low = padded.max(1), padded.min(1)
    peaks, rows = torch.stack([high.values, -low.values]).clamp(min=0).topk(min(KEPT, len(lengths)), 1)
    sums = torch.stack([values.sum(0), values.square().sum(0)])
    return peaks, rows, torch.stack([high.indices, low.indices]).gather(1, rows), sums


def _merged(ours: Extremes, theirs: Extremes) -> Extremes:
    peaks, windows, positions = (torch.cat(pair, 1) for pair in zip(ours[:3], theirs[:3], strict=True))
    peaks, best = peaks.topk(min(KEPT, peaks.shape[1]), 1)
    return Extremes(peaks, windows.gather(1, best), positions.gather(1, best), ours.sums + theirs.sums)
