"""How faithful GPT-2's indirect-object circuit is, on pairs with names that it wasn't chosen on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import torch

import rikugan as rk
from benchmarks.measure import Figure, ratio
from examples.ioi_pairs import pairs
from rikugan.methods.circuits.selection import Selection

TRAIN, HELD_OUT = 36, 48
SIZES = (0, 100, 0.005, 0.01, 0.02, 0.03, 0.1, 1.0)
HEADS = {(9, 9), (9, 6), (10, 7)}


def figures() -> Iterator[Figure]:
    p = rk.load("gpt2")
    yield from _found(p, "swap", "connected")
    yield from _found(p, "abc", "grown")
    some = pairs(12, 0, "swap")
    prompts = [torch.tensor([p.processor.encode(pair.clean)], device=p.model.device) for pair in some]

    @torch.no_grad()
    def plain() -> object:
        return [p.model(ids).logits.cpu() for ids in prompts]

    name = "EAP-IG's time for all 32,491 edges, over one plain forward of each prompt"
    yield ratio(name, lambda: p.causal.eap_ig(5).run(some, progress=False), plain, 2)


def _found(p: rk.Prober, corruption: Literal["abc", "swap"], selection: Selection) -> Iterator[Figure]:
    train, held_out = pairs(TRAIN, 0, corruption), pairs(HELD_OUT, 0, corruption, "held_out")
    found = p.causal.eap_ig(5).discover(train, held_out=held_out, sizes=SIZES, selection=selection, progress=False)
    circuit, name = p.causal.circuit(found, fraction=0.03), f"{corruption} pairs, {selection}"
    at = found["size"].tolist().index(len(circuit))
    value = float(found["faithfulness"][at])
    yield Figure(f"Held-out faithfulness of 3% of the edges: {name}", value, at_least=0.5, note=_curve(found))
    yield Figure(f"Of the heads 9.9, 9.6 and 10.7, those in it: {name}", len(HEADS & set(circuit.heads)), at_least=3)
    ends = (found["faithfulness"][[0, -1]] - torch.tensor([0, 1])).abs().max()
    yield Figure(f"Distance from 0 with no edges, and from 1 with all: {name}", float(ends), at_most=1e-4)
    yield Figure(f"Each pair's error at 3%, as RMS over the mean gap: {name}", _error(found, at))
    other: Selection = "magnitude" if selection == "connected" else "connected"
    plainer = p.causal.faithfulness(found, [100, 0.01, 0.03], selection=other).run(held_out, progress=False)
    note = f"{_curve(plainer)}; each pair's error {_error(plainer, -1):.2f}"
    yield Figure(f"The same scores at 3%: {corruption} pairs, {other}", float(plainer["faithfulness"][-1]), note=note)


def _error(found: rk.ProbeResult, at: int) -> float:
    """A mean near 1 can hide pairs that are far off on both sides."""
    gap = (found["clean_score"] - found["corrupt_score"]).mean().abs()
    return float((found["circuit_score"][:, at] - found["clean_score"]).square().mean().sqrt() / gap)


def _curve(found: rk.ProbeResult) -> str:
    columns = (found[name].tolist() for name in ("size", "faithfulness", "faithfulness_low", "faithfulness_high"))
    return "; ".join(f"{n:,} edges {x:.2f} [{low:.2f}, {high:.2f}]" for n, x, low, high in zip(*columns, strict=True))
