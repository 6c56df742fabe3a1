"""`rk.Index`: a folder that `p.index` wrote. It needs no model, and always shows what is in the folder now."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, FileError, RikuganWarning, at_least, index_in
from rikugan.core.files import PathLike
from rikugan.core.limits import MOST_STEPS
from rikugan.core.positions import PositionsLike
from rikugan.methods.index import indexfile, labels, matching, using
from rikugan.methods.index.indexfile import IndexInfo, Opened, Spellings
from rikugan.methods.index.units import IndexedUnit, unit_from
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.methods.sae.editing import AFTER_FIRST
from rikugan.methods.steering import Rethought
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.api import Prober

_SHOWN_TOKENS = 3


@dataclass(frozen=True)
class UnitSummary:
    unit: int
    label: str | None
    density: float
    maximum: float
    tokens: list[str]
    """What its top examples most often peak on."""
    share: float | None = None
    """From a search: the share of its top examples that peak on the text."""
    matched: list[list[str]] = field(default_factory=list)
    """From a search: the tokens that spell the text in those examples, the commonest spelling first."""


class _Edition:
    """The small tables of one version of the file."""

    def __init__(self, file: Opened) -> None:
        self.name, self.info, self.tensors = file.edition, file.info, file.shared()
        self.spelling = Spellings(*(self.tensors[f"tokens/{name}"] for name in ("ids", "ends", "bytes")))

    def matches(self, file: Opened, query: str) -> dict[int, dict[int, tuple[int, ...]]]:
        """By unit and then by top example, the tokens that spell the query around that example's peak."""
        word, peaks, spell = matching.plain(query), self.tensors["peaks/ids"], self.spelling.bytes_of
        parts = [token for token in self.spelling.ids.tolist() if matching.may_be_part(spell(token), word)]
        places = torch.isin(peaks, torch.tensor(parts, dtype=peaks.dtype)).nonzero()
        pieces = {token: spell(token) for token in parts}
        found: dict[int, dict[int, tuple[int, ...]]] = {}
        for (unit, example), ids in zip(places.tolist(), file.top_tokens(places).tolist(), strict=True):
            if run := matching.run_spelling(word, [pieces.get(token) for token in ids], self.info.settings.before):
                found.setdefault(unit, {})[example] = tuple(ids[run])
        return found

    def summary(self, unit: int, label: str | None, runs: Collection[tuple[int, ...]] | None = None) -> UnitSummary:
        """`runs` are a search's matches among this unit's top examples."""
        peaks = Counter(token for token in self.tensors["peaks/ids"][unit].tolist() if token >= 0)
        tokens = [self.spelling.label(token) for token, _ in peaks.most_common(_SHOWN_TOKENS)]
        density = int(self.tensors["positive"][unit]) / max(1, self.info.n_tokens)
        share = None if runs is None else len(runs) / max(1, peaks.total())
        matched = [self.spelling.labels(run) for run, _ in Counter(runs or ()).most_common()]
        return UnitSummary(unit, label, density, float(self.tensors["peaks/values"][unit, 0]), tokens, share, matched)


class Index:
    def __init__(self, folder: PathLike) -> None:
        path = Path(folder).expanduser()
        self.folder = path.parent if path.name == indexfile.INDEX else path
        self._held: _Edition | None = None
        with indexfile.opened(self.folder):
            pass

    @property
    def info(self) -> IndexInfo:
        with indexfile.opened(self.folder) as file:
            return file.info

    def __len__(self) -> int:
        return self.info.n_units

    def unit(self, unit: int, quantiles: int = 4) -> IndexedUnit:
        """Its examples, density and histogram. The samples are split into so many `quantiles`."""
        with indexfile.opened(self.folder) as file:
            edition, number = self._edition(file), index_in(unit, file.info.n_units, "unit")
            rows = file.unit(number, int(edition.tensors["checksums"][number]))
        label = self.labels.get(number)
        return unit_from(
            number, rows, edition.info, edition.spelling, label, at_least(quantiles, 1, "quantiles", MOST_STEPS)
        )

    @property
    def density(self) -> Tensor:
        """[unit]: the share of tokens on which each is above zero."""
        edition = self._newest()
        return (edition.tensors["positive"].double() / max(1, edition.info.n_tokens)).float()

    def summaries(self, units: Iterable[int]) -> list[UnitSummary]:
        edition, named = self._newest(), self.labels
        numbers = [index_in(unit, edition.info.n_units, "unit") for unit in units]
        return [edition.summary(unit, named.get(unit)) for unit in numbers]

    def search(self, token: str, count: int = 20) -> list[UnitSummary]:
        """Units whose label holds the text, then those whose top examples peak on it, most often first.

        A text of several tokens matches a peak on any of them, where the example holds them all. Case and spaces
        around it don't count. Among units that peak on it as often, the stronger comes first.
        """
        if not isinstance(token, str) or not token:
            raise ArgumentError(f"Search for some text, such as a word, not {token!r:.80}.")
        named, count = self.labels, at_least(count, 1, "count")
        with indexfile.opened(self.folder) as file:
            edition = self._edition(file)
            found = edition.matches(file, token)
        if edition.info.warning:
            warnings.warn(edition.info.warning, RikuganWarning, stacklevel=2)
        values = edition.tensors["peaks/values"].numpy()
        order = sorted(found, key=lambda unit: (-len(found[unit]), -values[unit, list(found[unit])].max()))
        by_label = [n for n, text in named.items() if 0 <= n < len(values) and token.strip() and _holds(text, token)]
        return [
            edition.summary(unit, named.get(unit), found.get(unit, {}).values())
            for unit in list(dict.fromkeys([*by_label, *order]))[:count]
        ]

    @property
    def labels(self) -> dict[int, str]:
        return labels.read(self.folder)

    def label(self, unit: int, text: str) -> None:
        """Name a unit, or with an empty text take its name away."""
        labels.write(self.folder, index_in(unit, len(self), "unit"), text)

    def values(self, rec: Recording, positions: PositionsLike = None) -> Tensor:
        """[pos, unit]: every unit's value on a recording of the same model."""
        return using.values_on(self, rec, positions).values

    def edit(
        self,
        unit: int,
        *,
        clamp: float | None = None,
        steer: float | None = None,
        positions: PositionsLike = AFTER_FIRST,
    ) -> Edit:
        """Hold a unit at a value, or add to it. `clamp=0` ablates it."""
        return using.edit_of(self, unit, clamp, steer, positions)

    def steer(
        self, p: Prober, x: Any, unit: int, strength: float = 1.0, *, position: int | None = None, **options: Any
    ) -> Rethought:
        """The reply to a prompt or recording with the unit raised, beside the original and a random control.

        `strength` is in its robust maxima. `options` are `max_tokens`, `control`, `seed` and `cancel`.
        """
        return Rethought.of(p, x, lambda rec: using.steering_plan(self, rec, unit, strength, position), **options)

    @cached_property
    def dictionary(self) -> Dictionary | None:
        """The folder's own copy. None for an index of neurons."""
        if (digest := self.info.dictionary) is None:
            return None
        found = Dictionary.read(self.folder / indexfile.DICTIONARY)
        if found.digest != digest:
            raise FileError(f"{self.folder / indexfile.DICTIONARY} is not the dictionary that this index was built on.")
        return found

    def _newest(self) -> _Edition:
        with indexfile.opened(self.folder) as file:
            return self._edition(file)

    def _edition(self, file: Opened) -> _Edition:
        held = self._held
        if held is None or held.name != file.edition:
            held = self._held = _Edition(file)
        return held

    def __repr__(self) -> str:
        info = self.info
        state = f"{info.n_units:,} units over {info.n_tokens:,} tokens{'' if info.complete else ', unfinished'}"
        if info.warning:
            state += ", made by an earlier Rikugan"
        return f"<Index of {info.subject}: {state}>"


def _holds(label: str, query: str) -> bool:
    return matching.plain(query) in label.casefold()
