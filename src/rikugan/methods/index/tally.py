"""What an index knows so far, in tables of a fixed size, and the merge of one shard's findings into them.

Every list of examples keeps the entries of highest rank. A rank is a key (the activation, or for samples a seeded
hash) followed by the window's number reversed, so no two tie and the order of merging can't matter.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from rikugan.core.errors import LARGEST, at_least
from rikugan.methods.index.bins import BINS

TOP, BOTTOM, SAMPLES = "top", "bottom", "samples"
_LAST_WINDOW = 2**32 - 1
Entries = dict[str, Tensor]
"""`rank` (0 in an empty slot), `position`, and around it `ids` (−1 past the window) and `values` (NaN if left out).
An index of images adds the peak's `box`, and the key of its `picture` (−1 for a word)."""


@dataclass(frozen=True)
class IndexSettings:
    top: int = 20
    """How many of the largest activations are kept; for signed units, also how many of the most negative."""
    samples: int = 40
    before: int = 16
    """Tokens of context."""
    after: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            most = 2**64 if name == "seed" else LARGEST
            object.__setattr__(self, name, at_least(getattr(self, name), int(name in (TOP, SAMPLES)), name, most))

    @property
    def context(self) -> int:
        return self.before + 1 + self.after

    def slots(self, *, signed: bool) -> dict[str, int]:
        return {TOP: self.top, SAMPLES: self.samples} | ({BOTTOM: self.top} if signed else {})

    def bytes_per_unit(self, *, signed: bool) -> int:
        return sum(self.slots(signed=signed).values()) * (12 + 8 * self.context) + 8 * BINS * (1 + signed)


@dataclass(frozen=True)
class Findings:
    """Of one shard. Each list has a `unit` for each entry, in rising order, and no more for one than it has slots."""

    lists: dict[str, Entries]
    cells: Tensor
    """Flat indices into the table of counts."""
    counts: Tensor
    n_tokens: int
    pictures: dict[int, bytes] = field(default_factory=dict)


def rank_of(keys: Tensor, windows: Tensor) -> Tensor:
    return (keys.long() << 32) | (_LAST_WINDOW - windows)


def window_of(rank: int) -> int:
    return _LAST_WINDOW - (rank & _LAST_WINDOW)


def windows_of(ranks: Tensor) -> Tensor:
    return _LAST_WINDOW - (ranks & _LAST_WINDOW)


def places_in_group(groups: Tensor) -> Tensor:
    """For sorted labels, how many of the same label come before each."""
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)


@dataclass
class Tally:
    lists: dict[str, Entries]
    """Tables [unit, slot], in no order."""
    counts: Tensor
    """[unit, bin]"""
    n_tokens: int = 0
    torn: bool = False
    """True from the start of a merge until its caller has noted the shard, so that half of one is never saved."""
    pictures: dict[int, bytes] = field(default_factory=dict)

    @classmethod
    def blank(cls, n_units: int, settings: IndexSettings, *, signed: bool, images: bool = False) -> Tally:
        def table(slots: int) -> Entries:
            places = (
                {"picture": torch.full((n_units, slots), -1), "box": torch.zeros(n_units, slots, 4)} if images else {}
            )
            return places | {
                "rank": torch.zeros(n_units, slots, dtype=torch.long),
                "position": torch.zeros(n_units, slots, dtype=torch.int32),
                "ids": torch.full((n_units, slots, settings.context), -1, dtype=torch.int32),
                "values": torch.zeros(n_units, slots, settings.context),
            }

        lists = {name: table(slots) for name, slots in settings.slots(signed=signed).items()}
        return cls(lists, torch.zeros(n_units, BINS * (1 + signed), dtype=torch.long))

    def floors(self) -> dict[str, Tensor]:
        """By list and unit, the key that a later window must beat. An older floor only lets more through."""
        return {name: (table["rank"].amin(1) >> 32).int() for name, table in self.lists.items()}

    def merge(self, found: Findings) -> Tally:
        self.torn = True
        for name, entries in found.lists.items():
            _admit(self.lists[name], entries)
        self.counts.view(-1).index_add_(0, found.cells, found.counts)
        self.n_tokens += found.n_tokens
        self.pictures |= found.pictures
        return self

    def drop_unused_pictures(self) -> None:
        used = {
            key for table in self.lists.values() if "picture" in table for key in table["picture"].unique().tolist()
        }
        self.pictures = {key: packed for key, packed in self.pictures.items() if key in used}

    def sort(self) -> None:
        """Best first, in place."""
        for table in self.lists.values():
            order = table["rank"].argsort(dim=1, descending=True, stable=True)
            flat = (order + order.shape[1] * torch.arange(len(order))[:, None]).flatten()
            table.update({name: x.flatten(0, 1).index_select(0, flat).view_as(x) for name, x in table.items()})


def _admit(table: Entries, offered: Entries) -> None:
    """Pair each unit's best offer with its worst slot, its second best with the second worst, and so on."""
    touched, group = offered["unit"].unique_consecutive(return_inverse=True)
    worst, slots = table["rank"][touched].sort(dim=1, stable=True)
    place = places_in_group(group)
    (better,) = (offered["rank"] > worst[group, place]).nonzero(as_tuple=True)
    target = (offered["unit"] * slots.shape[1] + slots[group, place])[better]
    for name, column in table.items():
        column.flatten(0, 1).index_copy_(0, target, offered[name].index_select(0, better))
