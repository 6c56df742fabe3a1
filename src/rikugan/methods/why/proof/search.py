"""The search for the fewest parts. Gradients propose them, and runs of the real model decide.

1. The best of the plain and of the linearised gradient are removed one at a time, and ordered by their exact effects.
2. The shortest start of that order that suffices is found.
3. A third of it stays removed, the gradient is taken again on that model, and step 2 is repeated.
4. Each part is put back in turn, and those that aren't needed are dropped.

Every step fits what it tries to what is left of the budget. So the set is small, but a smaller one may exist.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice, zip_longest

import numpy as np

from rikugan.methods.why.proof.ranking import GRADIENT_COST, MOST_CULPRITS, Ranking, ranking
from rikugan.methods.why.proof.trials import Outcome, Trials
from rikugan.views.why_schema import WhyPart

Parts = Sequence[WhyPart]
_SINGLES = 16
"""From each gradient."""
_SINGLES_COST, _PREFIXES_COST, _DROPPING_COST = 2.5, 1.5, 3.0
"""In forwards: the most for the sets of one pass, and what is set aside for step 4."""
_LINEAR_WEIGHT = 0.3
"""The plain gradient foretells most removals better. The linearised one finds the few that it misses."""
_MOST_PREFIXES = 8
_ROUGHLY, _CLOSELY = 2.3, 1.05
"""How near, as a ratio, a size that suffices must be to one that doesn't."""


class CulpritSearch:
    def __init__(self, trials: Trials, budget: float) -> None:
        """`budget` is how many forwards `trials` may have spent when the search ends."""
        self._trials, self._budget = trials, budget
        self.sufficient: list[Parts] = []
        """Each is smaller than the one before, and has its strongest parts first."""
        self.largest: Parts = []
        self.each_needed = False

    def run(self, linear: Ranking) -> None:
        trials = self._trials
        plain = ranking(trials, [], linear=False)
        exact = self._singles(linear, plain)
        missed = {part: effect - plain.get(part, 0) for part, effect in exact.items()}
        order = _ordered(
            {part: max(plain.get(part, 0), _LINEAR_WEIGHT * linear.get(part, 0)) for part in plain | linear} | exact
        )
        kept: Parts = []
        self._shorten(order, 0, roughly=True)
        while self._left > GRADIENT_COST + _PREFIXES_COST + _DROPPING_COST and len(self._best) > len(kept) + 2:
            best = self._best
            kept = best[: len(kept) + (len(best) - len(kept)) // 3]
            plain = ranking(trials, kept, linear=False)
            effects = {part: plain.get(part, 0) + missed.get(part, 0) for part in plain | missed if part not in kept}
            self._shorten([*kept, *_ordered(effects)], len(kept), roughly=True)
        if self.sufficient:
            self._shorten(self._best, 0, roughly=False)
        while self.sufficient and self._drop():
            pass

    @property
    def _left(self) -> float:
        return self._budget - self._trials.spent

    @property
    def _best(self) -> Parts:
        return self.sufficient[-1] if self.sufficient else self.largest

    def _singles(self, *rankings: Ranking) -> dict[WhyPart, float]:
        """The exact effects of the best of each ranking."""
        trials = self._trials
        proposed = dict.fromkeys(chain(*zip_longest(*(islice(each, _SINGLES) for each in rankings))))
        sets = self._affordable(([part] for part in proposed if part), _SINGLES_COST)
        outcomes = self._try(sets, "removing parts one at a time")
        return {part: trials.before.score - each.score for (part,), each in zip(sets, outcomes, strict=True)}

    def _shorten(self, order: Parts, low: int, *, roughly: bool) -> None:
        """Narrow down the shortest start of `order` that suffices, if it is longer than `low` and beats the best."""
        trials, high = self._trials, min(len(order), len(self._best) - 1 if self.sufficient else MOST_CULPRITS)
        floor = low
        while True:
            for size in range(high, low, -1):
                if outcome := trials.known.get(frozenset(order[:size])):
                    low, high = (low, size - 1) if trials.suffices(outcome) else (max(low, size), high)
            if high <= low or (self.sufficient and self._left < _PREFIXES_COST):
                return
            if self.sufficient and low > floor and low * (_ROUGHLY if roughly else _CLOSELY) >= high:
                return
            self._try([order[:size] for size in self._sizes(order, low, high)], "removing sets of parts")

    def _sizes(self, order: Parts, low: int, high: int) -> list[int]:
        """Those to try next: many where they share a pass cheaply, and otherwise by halving."""
        count = int(_PREFIXES_COST / max(self._trials.cost(order[:high]), _PREFIXES_COST / _MOST_PREFIXES))
        if count < 3 and not self.sufficient:
            return [high]
        spaced = (
            np.geomspace(low + 1, high, count) if count >= 3 else np.geomspace(low + 1, high, max(1, count) + 2)[1:-1]
        )
        return sorted({*spaced.round().astype(int).tolist()})

    def _drop(self) -> bool:
        """Put each part back, the weakest first, and drop as many as can go. Whether to look again."""
        trials, best = self._trials, self._best
        spare = self._affordable(([x for x in best if x != part] for part in reversed(best)), self._left - 1)
        outcomes = trials.run(spare, "putting parts back")
        levels = {({*best} - {*rest}).pop(): each.log_level for rest, each in zip(spare, outcomes, strict=True)}
        ordered = [part for part in best if part not in levels] + sorted(levels, key=lambda part: -levels[part])
        if not (needless := sum(map(trials.suffices, outcomes))):
            self.sufficient[-1], self.each_needed = ordered, len(spare) == len(best)
            return False
        self.sufficient.append(ordered[:-1])
        shorter = self._affordable((ordered[:-count] for count in range(2, needless + 1)), self._left - 1)
        self._try(shorter, "putting parts back")
        return True

    def _affordable(self, sets: Iterable[Parts], forwards: float) -> list[Parts]:
        found = []
        for parts in sets:
            if (cost := self._trials.cost(parts)) <= max(0, forwards):
                found.append(parts)
                forwards -= cost
        return found

    def _try(self, sets: Sequence[Parts], detail: str) -> list[Outcome]:
        outcomes = self._trials.run(sets, detail)
        for parts, outcome in sorted(zip(sets, outcomes, strict=True), key=lambda x: (len(x[0]), x[1].log_level)):
            self.largest = parts if len(parts) >= len(self.largest) else self.largest
            if self._trials.suffices(outcome) and not (self.sufficient and len(parts) >= len(self._best)):
                self.sufficient.append(parts)
        return outcomes


def _ordered(effects: Mapping[WhyPart, float]) -> list[WhyPart]:
    return sorted((part for part in effects if effects[part] > 0), key=lambda part: -effects[part])
