"""Choosing, on some prompts, the fewest parts, heads and directions that hold a change; and testing them on others.

Parts and heads are ranked by reverting each alone, and directions by integrated gradients. Every set is then run.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.core.results.notices import CodedText
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.layers import is_matrix
from rikugan.methods.diff.locating.measuring import MixtureRuns, ScoredPrompt
from rikugan.methods.diff.locating.mixture import DiffPart, WeightMixture
from rikugan.methods.diff.weights import changes_of

SetKind = Literal["parts", "heads", "directions"]
Patch = tuple[DiffPart, ...]
_ENOUGH, _AS_GOOD = 0.9, 0.02
_FEW = 8
"""A set of parts or of heads is small if it has at most one in this many."""
_MOST_HEADS, _MOST_DIRECTIONS, _OF_A_MATRIX = 8, 16, 8
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DRAWS = 4
LEAST_GAP = 1e-6


class ChosenSet(NamedTuple):
    kind: SetKind
    members: Patch
    share: float
    """What it removed on the prompts that chose it."""
    controls: list[Patch]


class HeldOutEffects(NamedTuple):
    gap: Tensor
    """[prompt]"""
    removed: dict[Patch, Tensor]
    """[prompt], for each that was run."""
    alone: list[DiffPart]
    """Those that were reverted one by one."""
    sets: list[ChosenSet]
    everything: Patch
    notices: list[str]


class ChangeSearch:
    def __init__(
        self, mixture: WeightMixture, choosing: Sequence[ScoredPrompt], seed: int, report: Report, cancel: Cancel
    ) -> None:
        self._mixture, self._choosing, self._report, self._cancel = mixture, choosing, report, cancel
        self._runs, self._random = MixtureRuns(mixture, report, cancel), random.Random(seed)
        self._alone, self._sets, self._notices = list[DiffPart](), list[ChosenSet](), list[str]()

    def run(self, held_out: Sequence[ScoredPrompt], head_layers: int, *, directions: bool) -> HeldOutEffects:
        shape, changed = self._mixture.binding.shape, list(self._mixture.changed)
        parts, gap = self._ranked(changed, "parts")
        if changed and gap.abs().max() > LEAST_GAP:
            self._choose("parts", parts, parts, math.ceil((2 + sum(len(x.outputs) for x in shape.layers)) / _FEW))
            self._choose_heads([x.layer or 0 for x in parts if x.kind == "attention"], head_layers)
            if directions:
                self._choose_directions(float(gap.sum().sign()))
        sets = (patch for each in self._sets for patch in (each.members, *each.controls))
        patches = list(dict.fromkeys([*((part,) for part in self._alone), *sets, tuple(changed)]))
        found = self._runs.reverted(held_out, patches, "held-out prompts")
        removed = dict(zip(patches, found.removed.T, strict=True))
        return HeldOutEffects(found.gap, removed, self._alone, self._sets, tuple(changed), self._notices)

    def _ranked(self, parts: Sequence[DiffPart], detail: str) -> tuple[list[DiffPart], Tensor]:
        found = self._runs.reverted(self._choosing, [(part,) for part in parts], detail)
        self._alone += parts
        return [parts[n] for n in found.shares.argsort(descending=True, stable=True).tolist()], found.gap

    def _choose(self, kind: SetKind, ranked: Sequence[DiffPart], pool: Sequence[DiffPart], most: int) -> None:
        """The controls are drawn from the rest of `pool`, all of which changed too."""
        most = min(most, len(ranked))
        patches = [tuple(ranked[:size]) for size in sorted({most, *(size for size in _SIZES if size < most)})]
        shares = self._runs.reverted(self._choosing, patches, f"sets of {kind}").shares
        best = int((shares >= min(_ENOUGH, float(shares.max()) - _AS_GOOD)).nonzero()[0])
        others = [part for part in pool if part not in patches[best]]
        size = min(len(patches[best]), len(others))
        controls = [tuple(self._random.sample(others, size)) for _ in range(_DRAWS)]
        self._sets.append(ChosenSet(kind, patches[best], float(shares[best]), controls))

    def _choose_heads(self, layers: Sequence[int], count: int) -> None:
        by_layer = [heads for layer in layers if (heads := self._mixture.heads_of(layer))]
        if tried := [head for heads in by_layer[:count] for head in heads]:
            total = sum(layer.n_heads for layer in self._mixture.binding.shape.layers)
            pool = [head for heads in by_layer for head in heads]
            self._choose("heads", self._ranked(tried, "heads")[0], pool, min(_MOST_HEADS, math.ceil(total / _FEW)))

    def _choose_directions(self, sign: float) -> None:
        if not (pool := self._directions()):
            return
        try:
            scores = sign * self._runs.attributed(self._choosing, pool)
        except UnsupportedModelError as error:
            self._notices.append(CodedText("no_directions", f"Directions were left out. {error}"))
            return
        ranked = [pool[n] for n in torch.argsort(scores.nan_to_num(0), descending=True, stable=True).tolist()]
        self._alone += ranked[:_MOST_DIRECTIONS]
        self._choose("directions", ranked, pool, _MOST_DIRECTIONS)

    def _directions(self) -> list[DiffPart]:
        """The leading ones of every projection that changed, from the first block on."""
        mixture, found = self._mixture, []
        layers = [(part, x) for part, own in mixture.changed.items() if part.kind != "input" for x in own]
        for done, (part, layer) in enumerate(layers):
            stop_if_cancelled(self._cancel)
            self._report(Progress(done, len(layers), "finding directions"))
            with suppress(UnsupportedModelError):  # it is not one matrix, and counts with its part alone
                changes = changes_of(mixture.pair, layer) if is_matrix(layer.tuned) else ()
                for spectrum in (each.spectrum for each in changes if each.spectrum is not None):
                    mixture.spectra[layer.path] = spectrum
                    numbers = range(min(_OF_A_MATRIX, len(spectrum.sizes)))
                    found += [DiffPart(kind="direction", layer=part.layer, index=n, path=layer.path) for n in numbers]
        return found
