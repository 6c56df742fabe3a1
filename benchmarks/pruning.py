"""Six of SmolLM2's 30 layers, chosen and healed on one book and scored on another. It needs `../shared`."""

from __future__ import annotations

from collections.abc import Iterator

import rikugan as rk
from benchmarks.measure import SHARED, Figure
from rikugan.methods.pruning.distilling.distilled import curve_points


def figures() -> Iterator[Figure]:
    if not SHARED.is_dir():
        return
    prune, book = rk.load("HuggingFaceTB/SmolLM2-135M-Instruct").prune, SHARED / "corpus" / "pride-and-prejudice.txt"
    held_out = rk.Corpus(SHARED / "corpus" / "the-time-machine.txt", 256, 4)
    plan = prune.search(6, rk.Corpus(book, 256, 4))
    plain, healed = (prune.evaluate(x, held_out).metadata for x in (plan, prune.heal(plan, rk.Corpus(book, 256, 24))))
    note = f"layers {list(plan.drop)}; unhealed {plain['perplexity']:.1f}, whole {plain['original_perplexity']:.1f}"
    lowest = prune.block_influence(rk.Corpus(book, 256, 4))["score"].argsort()[:6].sort().values.tolist()
    by_influence = prune.evaluate(lowest, held_out, quick=True).metadata["perplexity"]
    yield Figure("Perplexity without the six lowest by Block Influence", by_influence, note=f"layers {lowest}")
    yield Figure("Perplexity without 6 of 30 layers", healed["perplexity"], at_most=50, note=note)


def distilling() -> Iterator[Figure]:
    """With the defaults, from the plan that `figures` finds. It takes about an hour of one core."""
    if not SHARED.is_dir():
        return
    prune, book = rk.load("HuggingFaceTB/SmolLM2-135M-Instruct").prune, SHARED / "corpus" / "pride-and-prejudice.txt"
    small = prune.distill(prune.heal([4, 5, 12, 16, 17, 18], rk.Corpus(book, 256, 24)), book)
    for point in curve_points(small.curve):
        note = "perplexity {perplexity:.1f}, whole {original_perplexity:.1f}".format(**point)
        yield Figure(f"Held-out KL after {point['tokens']:,} tokens", point["kl"], note=note)
    found = prune.evaluate(small, rk.Corpus(SHARED / "corpus" / "the-time-machine.txt", 256, 4), quick=True).metadata
    note = "{n_tokens:,} tokens read, {trained_tokens:,} trained on".format(**small.record)
    yield Figure("Perplexity without 6 of 30 layers, distilled", found["perplexity"], at_most=43, note=note)
