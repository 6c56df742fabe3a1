"""The map of an index: run some windows as far as the site, and report only what could enter a list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rikugan.core.errors import NumericalError
from rikugan.core.memory import halving
from rikugan.engine.capture import capture_ordinary, seen_at
from rikugan.engine.planning import prompts_in_batches
from rikugan.jobs.executor import Shard, TaskContext
from rikugan.methods.index.bins import BINS, bins_of
from rikugan.methods.index.pictures import PictureWindow
from rikugan.methods.index.tally import (
    BOTTOM,
    SAMPLES,
    TOP,
    Entries,
    Findings,
    IndexSettings,
    places_in_group,
    rank_of,
    windows_of,
)
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.inputs.vision import MOST_IMAGES
from rikugan.model.sites import Site

_UNITS_IN_CACHE = 64
Offers = tuple[Tensor, Tensor, Tensor]
"""For each: a row of the activations, a unit, and its key."""


@dataclass(frozen=True)
class ShardTokens:
    """A shard's tokens end to end, with a gap as long as a context around each window."""

    ids: Tensor
    """−1 in a gap."""
    rows: Tensor
    """Each token's row of `values`; −1 if it is left out."""
    values: Tensor
    """[row, unit]"""
    at: Tensor
    """By row: where in `ids` it is."""
    window: Tensor
    position: Tensor


@dataclass(frozen=True, eq=False)
class Scan:
    site: Site
    dictionary: Dictionary | None
    n_units: int
    signed: bool
    settings: IndexSettings

    @property
    def bytes_per_token(self) -> int:
        """Its values, with their keys, bins and masks."""
        return 48 * self.n_units

    def __call__(self, worker: TaskContext, shard: Shard) -> list[Findings]:
        """Of the whole shard, or if that doesn't fit, of its parts."""

        def work(part: range) -> Findings:
            return self._find(
                worker, Shard(shard.windows[part.start : part.stop], shard.first + part.start, shard.hint)
            )

        return list(halving(work, [range(len(shard.windows))]))

    def _find(self, worker: TaskContext, shard: Shard) -> Findings:
        seen = self._see(worker, shard)
        if not len(seen.values):
            return Findings({}, torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long), 0)
        floors = {name: floor.to(seen.values.device) for name, floor in shard.hint.items()}
        # A dictionary's codes are mostly zero, so only the others are looked at. Both forms broadcast alike.
        cells = seen.values.nonzero(as_tuple=True) if self.dictionary is not None else None
        offers = {name: _peaks(seen, floors[name], name == TOP) for name in (TOP, BOTTOM) if name in floors}
        offers[SAMPLES] = self._samples(seen, floors[SAMPLES], cells)
        slots = self.settings.slots(signed=self.signed)
        lists = {name: self._entries(seen, found, slots[name]) for name, found in offers.items()}
        pictures = _with_pictures(shard, lists.values())
        return Findings(lists, *self._count(seen.values, cells), len(seen.values), pictures)

    def _values(self, worker: TaskContext, first: int, batch: Sequence[Encoded]) -> tuple[Tensor, list[list[bool]]]:
        """[token, unit], and for each window, which of its tokens those are."""
        found, usable = capture_ordinary(worker.binding, batch, [self.site], worker.cancel)
        values = found[self.site].float()
        if not values.sum(1).isfinite().all():
            raise NumericalError(
                f"{self.site.name} holds NaN or infinity in {worker.binding.shape.dtype}, in the windows from "
                f"{first} on. Load the model in float32 or bfloat16."
            )
        lengths = (len(seen_at(worker.binding, prompt, [self.site]).ids) for prompt in batch)
        rows = [row[:length] for row, length in zip(usable.tolist(), lengths, strict=True)]
        return values if self.dictionary is None else self.dictionary.encode(values).float(), rows

    def _see(self, worker: TaskContext, shard: Shard) -> ShardTokens:
        binding, gap = worker.binding, [-1] * self.settings.context
        found, chosen = [], list[bool]()
        order = sorted(range(len(shard.windows)), key=lambda n: len(shard.windows[n]))  # so that little is padded
        given, work = [shard.windows[n] for n in order], partial(self._values, worker, shard.first)
        prompts = (each.prompt if isinstance(each, PictureWindow) else Encoded(tuple(each)) for each in given)
        windows = [each[:-1] if isinstance(each, PictureWindow) else each for each in given]
        for values, usable in prompts_in_batches(binding, prompts, work, extra=self.bytes_per_token):
            found.append(values)
            for row in usable:
                chosen += [False] * len(gap) + row
        values = torch.cat(found)
        ids = torch.tensor([token for window in windows for token in (*gap, *window)] + gap)
        starts = torch.tensor([0, *(len(gap) + len(window) for window in windows)]).cumsum(0)
        mask = pad(torch.tensor(chosen), (0, len(gap)))
        at = mask.nonzero()[:, 0]
        window = torch.searchsorted(starts, at, right=True) - 1
        rows = torch.where(mask, mask.cumsum(0) - 1, -1)
        placed = (ids, rows, values, at, torch.tensor(order)[window] + shard.first, at - starts[window] - len(gap))
        return ShardTokens(*(x.to(values.device) for x in placed))

    def _samples(self, seen: ShardTokens, floor: Tensor, cells: tuple[Tensor, ...] | None) -> Offers:
        """The tokens with the largest hashes are a uniform sample. Each unit scrambles them in its own way."""
        seed, wanted = self.settings.seed, self.settings.samples
        of_token = _hashed(seed, (seen.window << 24) + seen.position)
        of_unit = _hashed(seed, -1 - torch.arange(self.n_units, device=floor.device))
        if cells is None:
            keys = of_token[:, None] ^ of_unit
            passing = (keys > floor).logical_and_(seen.values > 0)
            if int(passing.count_nonzero()) > 4 * wanted * self.n_units:  # the first shard, which meets no floor
                passing &= keys >= (keys * passing).T.contiguous().topk(wanted).values[:, -1]
            rows, units = passing.nonzero(as_tuple=True)
        else:
            rows, units = cells
            passing = ((of_token[rows] ^ of_unit[units]) > floor[units]) & (seen.values[cells] > 0)
            rows, units = rows[passing], units[passing]
        return rows, units, of_token[rows] ^ of_unit[units]

    def _entries(self, seen: ShardTokens, offers: Offers, slots: int) -> Entries:
        """Each unit's best offers, best first, in context."""
        rows, units, keys = offers
        rank = rank_of(keys, seen.window[rows])
        order = rank.argsort(descending=True, stable=True)
        order = order[units[order].argsort(stable=True)]
        order = order[places_in_group(units[order]) < slots]
        rows, units = rows[order], units[order]
        starts = seen.at[rows] - self.settings.before
        ids, sources = (x.unfold(0, self.settings.context, 1)[starts] for x in (seen.ids.int(), seen.rows))
        values = seen.values.take(sources * self.n_units + units[:, None]).masked_fill_(sources < 0, torch.nan)
        found = {
            "unit": units,
            "rank": rank[order],
            "position": seen.position[rows].int(),
            "ids": ids,
            "values": values,
        }
        return {name: x.cpu() for name, x in found.items()}

    def _count(self, values: Tensor, cells: tuple[Tensor, ...] | None) -> tuple[Tensor, Tensor]:
        width = BINS * (1 + self.signed)
        if cells is not None:
            used, counts = (cells[1] * width + bins_of(values[cells], signed=self.signed)).unique(return_counts=True)
            return used.cpu(), counts.cpu()
        step, found = _UNITS_IN_CACHE if values.is_cpu else self.n_units, []
        starts = torch.arange(step, dtype=torch.int32, device=values.device) * width
        for number, some in enumerate(values.split(step, 1)):
            flat = bins_of(some, signed=self.signed).add_(starts[: some.shape[1]])
            counts = flat.new_zeros(step * width).index_add_(0, flat.flatten(), (some != 0).flatten().int())
            used = counts.nonzero()[:, 0]
            found.append(torch.stack([used + number * step * width, counts[used].long()]))
        used, counts = torch.cat(found, 1).cpu()
        return used, counts


def _with_pictures(shard: Shard, lists: Iterable[Entries]) -> dict[int, bytes]:
    """Give each entry its `picture` and its `box`, and return those pictures."""
    windows = [each for each in shard.windows if isinstance(each, PictureWindow)]
    if not windows:
        return {}
    places = [window.places(number) for number, window in enumerate(windows, shard.first)]
    keys, boxes = (torch.cat(each) for each in zip(*places, strict=True))
    starts, used = torch.tensor([0, *(len(own) for own, _ in places)]).cumsum(0), set[int]()
    for entries in lists:
        at = starts[windows_of(entries["rank"]) - shard.first] + entries["position"]
        entries |= {"picture": keys[at], "box": boxes[at]}
        used |= set(keys[at].unique().tolist())
    return {key: windows[key // MOST_IMAGES - shard.first].packed(key) for key in used - {-1}}


def _peaks(seen: ShardTokens, floor: Tensor, largest: bool) -> Offers:
    """A window offers each unit its one extreme, the first if there are several. A float's bits order as it does."""
    lengths = seen.window.unique_consecutive(return_counts=True)[1]
    windows = [_extremes(x, largest) for x in seen.values.split(lengths.tolist())]
    peaks, from_end = (torch.stack(found) for found in zip(*windows, strict=True))
    keys = (peaks if largest else -peaks).view(torch.int32)
    which, units = (keys > floor).nonzero(as_tuple=True)
    return lengths.cumsum(0)[which] - from_end[which, units].long(), units, keys[which, units]


def _extremes(window: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """Each unit's, and how far from the end its first place is. `max(0)` gives both, but three times as slowly."""
    peak = window.amax(0) if largest else window.amin(0)
    at_peak = (window - peak if largest else peak - window).sign_().add_(1)
    return peak, at_peak.mul_(torch.arange(len(window), 0, -1, device=window.device).to(window)[:, None]).amax(0)


def _hashed(seed: int, numbers: Tensor) -> Tensor:
    """31 bits of SplitMix64, the same on every machine."""
    x = numbers.cpu().numpy().astype(np.uint64) + np.uint64(seed * 0xD1B54A32D192ED03 % 2**64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((x >> np.uint64(33)).astype(np.int32)).to(numbers.device)
