"""Greedy search (SLEB, Song et al., 2024): drop the layer whose loss is least, measure again, and repeat.

The first round tries every layer. Later ones try only those that were least harmful when they were last measured.
"""

from __future__ import annotations

from functools import partial

from rikugan.core.errors import ArgumentError, at_least
from rikugan.methods.pruning.measuring import CorpusPasses
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.pruning.scores import removals
from rikugan.model.stamp import ModelStamp

SHORTLIST = 12
CAVEAT = "The layers were chosen on this very text, and not healed. Evaluate the plan on other text."


def search(reading: CorpusPasses, count: int, shortlist: int | None, without: PrunePlan) -> PrunePlan:
    binding = reading.binding
    kept = without.kept(binding.shape)
    harm = {layer: 0.0 for layer in kept if not binding.parts.blocks[layer].deepstack}
    if at_least(count, 1, "The number of layers") > min(len(kept) - 1, len(harm)):
        most = f"{min(len(kept) - 1, len(harm))}{' more' * bool(without.drop)}"
        raise ArgumentError(f"{binding.shape.name} can lose at most {most} layers, not {count}.")
    shortlist, rounds = None if shortlist is None else at_least(shortlist, 1, "shortlist"), []
    for step in range(count):
        tried = sorted(harm, key=harm.__getitem__)[: shortlist if step else None]
        sums = reading.total(partial(removals, kept, tried), step, count, f"choosing layer {step + 1} of {count}")
        n, best = sums["answers"], int(sums["loss"].argmin())
        harm |= dict(zip(tried, ((sums["loss"] - sums["present_loss"]) / n).tolist(), strict=True))
        rounds.append({"layer": tried[best], "perplexity": float((sums["loss"][best] / n).exp())})
        kept.remove(tried[best])
        del harm[tried[best]]
    earlier = [made for made in without.history if made["step"] != "heal"]
    history = [*earlier, {**reading.step("search"), "shortlist": shortlist, "rounds": rounds}]
    drop = [*without.drop, *(int(found["layer"]) for found in rounds)]
    return PrunePlan(drop, None, ModelStamp.of(binding.shape), history)
