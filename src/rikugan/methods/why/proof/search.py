"""The search for the fewest parts. Gradients propose them, and runs of the real model decide."""

from __future__ import annotations

from collections.abc import Sequence

from rikugan.methods.why.proof.ranking import MOST_CULPRITS, Ranking, ranking
from rikugan.methods.why.proof.trials import Trials, prefixes
from rikugan.views.why_schema import WhyPart

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def search(trials: Trials, linear: Ranking) -> list[Sequence[WhyPart]]:
    """Sets that suffice, smallest first; or else the largest that was tried."""
    plain = ranking(trials, [], linear=False)
    order = sorted(linear | plain, key=lambda part: -linear.get(part, 0) - plain.get(part, 0))[:MOST_CULPRITS]
    sets = prefixes(order, _SIZES)
    found = [x for x, outcome in zip(sets, trials.run(sets, "removing"), strict=True) if trials.suffices(outcome)]
    return found or sets[-1:]
