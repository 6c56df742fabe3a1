"""Greedy search (SLEB, Song et al., 2024): drop the layer whose loss is least, measure again, and repeat.

The first round tries every layer. Later ones try only those that were least harmful when they were last measured.
A model that predicts no words has no loss, so its damage counts instead.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from rikugan.core.errors import ArgumentError, at_least
from rikugan.methods.pruning.measuring import CorpusPasses
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.pruning.predictions import measure_of
from rikugan.methods.pruning.scores import removals
from rikugan.model.seq2seq.stacks import Stacks
from rikugan.model.stamp import ModelStamp

SHORTLIST = 12
CAVEAT = "The layers were chosen on this very text, and not healed. Evaluate the plan on other text."


def search(reading: CorpusPasses, count: int, shortlist: int | None, without: PrunePlan) -> PrunePlan:
    binding = reading.binding
    kept = without.kept(binding.shape)
    harm = {layer: 0.0 for layer in kept if not binding.parts.blocks[layer].deepstack}
    spare, unit = min(len(kept) - 1, len(harm)), "layers"
    if (stacks := binding.stacks) is not None:  # a block goes by its first layer, and each stack keeps one
        harm = {layer: 0.0 for layer in kept if stacks.layers_of_block(layer)[0] == layer}
        spare, unit = len(harm) - 2, "blocks"
    if at_least(count, 1, "The number of layers") > spare:
        most = f"{spare}{' more' * bool(without.drop)}"
        raise ArgumentError(f"{binding.shape.name} can lose at most {most} {unit}, not {count}.")
    shortlist, rounds = None if shortlist is None else at_least(shortlist, 1, "shortlist"), []
    for step in range(count):
        if stacks is not None:
            harm = {x: each for x, each in harm.items() if _has_company(stacks, x, harm)}
        tried = sorted(harm, key=harm.__getitem__)[: shortlist if step else None]
        sums = reading.total(partial(removals, kept, tried), step, count, f"choosing layer {step + 1} of {count}")
        n, best = sums["answers"], int(sums["loss"].argmin())
        harm |= dict(zip(tried, ((sums["loss"] - sums["present_loss"]) / n).tolist(), strict=True))
        left, words = sums["loss"][best] / n, binding.traits.gives_words
        figure = {"perplexity": float(left.exp())} if words else {measure_of(binding.shape): float(left)}
        rounds.append({"layer": tried[best], **figure})
        gone = (tried[best],) if stacks is None else stacks.layers_of_block(tried[best])
        kept = [layer for layer in kept if layer not in gone]
        del harm[tried[best]]
    earlier = [made for made in without.history if made["step"] != "heal"]
    history = [*earlier, {**reading.step("search"), "shortlist": shortlist, "rounds": rounds}]
    drop = [layer for layer in range(binding.shape.n_layers) if layer not in kept]
    return PrunePlan(drop, None, ModelStamp.of(binding.shape), history)


def _has_company(stacks: Stacks, layer: int, others: Iterable[int]) -> bool:
    """Whether its stack has another block."""
    return any(other != layer and (other < stacks.n_encoder) == (layer < stacks.n_encoder) for other in others)
