"""The search for the fewest parts. Gradients propose them, and runs of the real model decide.

1. The best of the plain and of the linearised gradient are removed one at a time, and ordered by their exact effects.
2. The shortest start of that order that suffices is found.
3. A third of it stays removed, the gradient is taken again on that model, and step 2 is repeated.
4. Each part is put back in turn, and those that aren't needed are dropped.

Every step fits what it tries to what is left of the budget. So the set is small, but a smaller one may exist.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest

import numpy as np

from rikugan.methods.why.proof.ranking import GRADIENT_COST, MOST_CULPRITS, Ranking, linear_ranking, plain_ranking
from rikugan.methods.why.proof.trials import Parts, RemovalOutcome, RemovalTrials
from rikugan.views.why_schema import WhyPart

_SINGLES = 16
"""From each gradient."""
_SINGLES_COST, _PREFIXES_COST, _DROPPING_COST = 2.5, 1.5, 3.0
"""In forwards: the most for the sets of one pass, and what is set aside for step 4."""
_LINEAR_WEIGHT = 0.3
"""The plain gradient foretells most removals better. The linearised one finds the few that it misses."""
_MOST_PREFIXES = 8
_SPARES = (0, 1, 4, 16)
_ROUGHLY, _CLOSELY = 2.3, 1.05
"""How near, as a ratio, a size that suffices must be to one that doesn't."""


class CulpritSearch:
    def __init__(self, trials: RemovalTrials, budget: float) -> None:
        """`budget` is how many forwards `trials` may have spent when the search ends."""
        self._trials, self._budget = trials, budget
        self._sufficient: list[Parts] = []
        """Each is smaller than the one before, and has its strongest parts first."""
        self._largest: Parts = []
        self.each_needed = False

    def run(self, linear: Ranking) -> None:
        trials = self._trials
        plain = plain_ranking(trials, []) or linear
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
            plain = plain_ranking(trials, kept) or linear_ranking(trials, kept)
            effects = {part: plain.get(part, 0) + missed.get(part, 0) for part in plain | missed if part not in kept}
            self._shorten([*kept, *_ordered(effects)], len(kept), roughly=True)
        if self._sufficient:
            self._shorten(self._best, 0, roughly=False)
        while self._sufficient and self._drop():
            pass

    def candidates(self) -> list[Parts]:
        """The best set, and then with a few more parts: in half precision, an ordinary run rounds otherwise."""
        best = self._best
        spare = [part for part in self._largest if part not in best]
        return [[*best, *spare[:count]] for count in sorted({min(count, len(spare)) for count in _SPARES})]

    @property
    def _left(self) -> float:
        return self._budget - self._trials.spent

    @property
    def _best(self) -> Parts:
        return self._sufficient[-1] if self._sufficient else self._largest

    def _singles(self, *rankings: Ranking) -> dict[WhyPart, float]:
        """The exact effects of the best of each ranking."""
        trials = self._trials
        proposed = dict.fromkeys(chain(*zip_longest(*(islice(each, _SINGLES) for each in rankings))))
        sets = trials.affordable(([part] for part in proposed if part), _SINGLES_COST)
        outcomes = self._try(sets, "removing parts one at a time")
        return {part: trials.before.score - each.score for (part,), each in zip(sets, outcomes, strict=True)}

    def _shorten(self, order: Parts, low: int, *, roughly: bool) -> None:
        """Narrow down the shortest start of `order` that suffices, if it is longer than `low` and beats the best."""
        trials, high = self._trials, min(len(order), len(self._best) - 1 if self._sufficient else MOST_CULPRITS)
        floor = low
        while True:
            for size in range(high, low, -1):
                if outcome := trials.known.get(frozenset(order[:size])):
                    low, high = (low, size - 1) if trials.suffices(outcome) else (max(low, size), high)
            if high <= low or (self._sufficient and self._left < _PREFIXES_COST):
                return
            if self._sufficient and low > floor and low * (_ROUGHLY if roughly else _CLOSELY) >= high:
                return
            self._try([order[:size] for size in self._sizes(order, low, high)], "removing sets of parts")

    def _sizes(self, order: Parts, low: int, high: int) -> list[int]:
        """Those to try next: many where they share a pass cheaply, and otherwise by halving."""
        count = int(_PREFIXES_COST / max(self._trials.cost(order[:high]), _PREFIXES_COST / _MOST_PREFIXES))
        if count < 3 and not self._sufficient:
            return [high]
        spaced = (
            np.geomspace(low + 1, high, count) if count >= 3 else np.geomspace(low + 1, high, max(1, count) + 2)[1:-1]
        )
        return sorted({*spaced.round().astype(int).tolist()})

    def _drop(self) -> bool:
        """Put each part back, the weakest first, and drop as many as can go. Whether to look again."""
        trials, best = self._trials, self._best
        spare = trials.affordable(([x for x in best if x != part] for part in reversed(best)), self._left - 1)
        outcomes = trials.run(spare, "putting parts back")
        levels = {({*best} - {*rest}).pop(): each.log_level for rest, each in zip(spare, outcomes, strict=True)}
        ordered = [part for part in best if part not in levels] + sorted(levels, key=lambda part: -levels[part])
        if not (needless := sum(map(trials.suffices, outcomes))):
            self._sufficient[-1], self.each_needed = ordered, len(spare) == len(best)
            return False
        self._sufficient.append(ordered[:-1])
        shorter = trials.affordable((ordered[:-count] for count in range(2, needless + 1)), self._left - 1)
        self._try(shorter, "putting parts back")
        return True

    def _try(self, sets: Sequence[Parts], detail: str) -> list[RemovalOutcome]:
        outcomes = self._trials.run(sets, detail)
        for parts, outcome in sorted(zip(sets, outcomes, strict=True), key=lambda x: (len(x[0]), x[1].log_level)):
            self._largest = parts if len(parts) >= len(self._largest) else self._largest
            if self._trials.suffices(outcome) and not (self._sufficient and len(parts) >= len(self._best)):
                self._sufficient.append(parts)
        return outcomes


def _ordered(effects: Mapping[WhyPart, float]) -> list[WhyPart]:
    return sorted((part for part in effects if effects[part] > 0), key=lambda part: -effects[part])
