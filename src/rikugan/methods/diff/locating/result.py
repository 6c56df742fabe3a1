"""`d.locate`: its arguments, and its result."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Report
from rikugan.core.results.description import (
    Coordinate,
    Fact,
    FigureSpec,
    Interval,
    Notice,
    Quantity,
    ResultDescription,
)
from rikugan.core.results.notices import CodedText, code_of
from rikugan.engine import scoring
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.locating.measuring import DISAGREEMENT, ScoredPrompt
from rikugan.methods.diff.locating.mixture import DiffPart, WeightMixture
from rikugan.methods.diff.locating.search import ChangeSearch, HeldOutEffects
from rikugan.methods.diff.locating.verdict import Judgement, LocatedSet, Verdict, judged, shares_of
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.diff.results import DiffReport, summary
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.precision import HALVES

_FEWEST = 2
_ROUNDING_KL = 0.01
"""In half precision, any change of the weights moves a prediction by up to about this."""
_TITLES = {
    "removed": "each attention and MLP",
    "head_removed": "each head",
    "direction_removed": "each of the best directions",
    "outer_removed": "the weights before and after the blocks",
}
_AXES = {
    "removed": ("layer", "part"),
    "head_removed": ("layer", "head"),
    "direction_removed": ("direction",),
    "outer_removed": ("outer",),
}
_PARTS: Any = ("attention", "MLP")
_OUTER: Any = ("input", "output")


@dataclass(frozen=True, eq=False, repr=False)
class DiffLocation(DiffReport):
    """Made by `d.locate`. It is a `ProbeResult` that prints as its verdict, and a table of the sets that it tried."""

    _public_name = "DiffLocation"

    @property
    def verdict(self) -> Verdict:
        """One of "localised", "diffuse", "unclear" and, where the models don't differ on these prompts, "same"."""
        found: Verdict = self.metadata["verdict"]
        return found

    @property
    def sets(self) -> list[LocatedSet]:
        """The best small set of each `kind`: its `members`, what it `removed`, its `control`, and if it `holds`."""
        return [LocatedSet.model_validate(each) for each in self.metadata["sets"]]


def split(prompts: Sequence[Encoded], held_out: float | Sequence[Encoded], seed: int) -> tuple[list[Encoded], set[int]]:
    """All the prompts, and the places of those that are held out."""
    if isinstance(held_out, Sequence):
        every, places = [*prompts, *held_out], range(len(prompts), len(prompts) + len(held_out))
    elif 0 < held_out < 1:
        every = list(prompts)
        places = random.Random(seed).sample(range(len(prompts)), round(held_out * len(prompts)))  # type: ignore[assignment]
    else:
        raise ArgumentError(f"held_out is {held_out}. Give a share between 0 and 1, or the prompts themselves.")
    first: dict[Any, int] = {}
    for n, prompt in enumerate(every):
        if (earlier := first.setdefault((prompt.ids, id(prompt.media)), n)) != n:
            raise ArgumentError(
                f"Prompts {earlier} and {n} are the same, and would count as two tests. Give each once."
            )
    if min(len(places), len(every) - len(places)) < _FEWEST:
        raise ArgumentError(
            f"That leaves {len(every) - len(places)} prompts to choose on and {len(places)} to hold out. "
            f"Each takes at least {_FEWEST}, and a clear verdict often takes 8."
        )
    return every, set(places)


def locate(
    pair: ModelPair,
    prompts: Sequence[Encoded],
    held_out: set[int],
    metric: Any,
    *,
    head_layers: int,
    directions: bool,
    seed: int,
    report: Report,
    cancel: Cancel,
) -> DiffLocation:
    metrics = list(metric) if isinstance(metric, list | tuple) else [metric] * len(prompts)
    if len(metrics) != len(prompts):
        raise ArgumentError(
            f"There are {len(prompts)} prompts in all and {len(metrics)} metrics. Give one, or one each."
        )
    spacing = list[str]()
    scored = [
        ScoredPrompt(prompt, [DISAGREEMENT] if metric is None else scoring.terms_of(pair.tuned, own, prompt, spacing))
        for prompt, own in zip(prompts, metrics, strict=True)
    ]
    choosing, testing = ([x for n, x in enumerate(scored) if (n in held_out) == side] for side in (False, True))
    mixture = WeightMixture(pair)
    with pair.tuned.checking_around():
        effects = ChangeSearch(mixture, choosing, seed, report, cancel).run(testing, head_layers, directions=directions)
    gap, doubts = float(effects.gap.mean()), []
    if metric is None and gap < _ROUNDING_KL and any(binding.rounding in HALVES for binding in pair):
        doubts.append(CodedText("within_rounding", "So small a disagreement may be rounding. Load both in float32."))
    what = f"the disagreement of {gap:.3g} nats" if metric is None else f"the metric's gap of {gap:.3g}"
    judgement = judged(effects, what, doubts)
    facts: dict[str, Any] = {"verdict": judgement.verdict, "sets": [x.model_dump() for x in judgement.sets], "gap": gap}
    facts |= {"held_out": sorted(held_out), "metric": None if metric is None else repr(metric)}
    metadata = pair.metadata("diff_locate", prompts, [*judgement.notices, *dict.fromkeys(spacing)]) | facts
    return _result(mixture, effects, judgement, metadata)


def _result(
    mixture: WeightMixture, effects: HeldOutEffects, judgement: Judgement, metadata: dict[str, Any]
) -> DiffLocation:
    grids, directions = _grids(mixture, effects)
    tensors, axes, quantities = dict[str, Tensor](), dict[str, tuple[str, ...]](), []
    for name, removed in grids.items():
        names = (name, f"{name}_low", f"{name}_high")
        tensors |= dict(zip(names, (x.clone() for x in shares_of(removed, effects.gap)), strict=True))
        axes |= dict.fromkeys(names, _AXES[name])
        said = {"title": f"reverting {_TITLES[name]}", "units": "share of the gap removed", "scale": "signed"}
        ends = Interval(low=names[1], high=names[2])
        quantities.append(Quantity.model_validate({"name": name, "interval": ends, "ablatable": False, **said}))
    rows = [["Kind", "Removed", "At random", "Reverted"]]
    rows += [[x.kind, str(x.removed), f"{x.control.value:z.0%}", x.listing] for x in judgement.sets]
    figures = [FigureSpec(name="parts", quantities=["removed"]), FigureSpec(name="heads", quantities=["head_removed"])]
    figures.append(FigureSpec(name="directions", quantities=["direction_removed"], form="ranking"))
    return DiffLocation(
        tensors,
        axes,
        {"part": list(_PARTS), "outer": list(_OUTER), "direction": [f"{x.path} {x.index}" for x in directions]},
        metadata | summary([judgement.sentence], rows, (1, 2)),
        ResultDescription(
            title="Where the change lies",
            quantities=quantities,
            coordinates={"part": Coordinate(kind="category", title="part")},
            figures=[each for each in figures if each.quantities[0] in grids],
            notices=[Notice(code=code_of(x), text=str(x), prominent=True) for x in judgement.notices],
            facts=[Fact(title=f"The best {x[0]}", text=f"{x[3]}: {x[1]}; at random, {x[2]}") for x in rows[1:]],
            caption="" if judgement.sentence in judgement.notices else judgement.sentence,
        ),
    )


def _grids(mixture: WeightMixture, effects: HeldOutEffects) -> tuple[dict[str, Tensor], list[DiffPart]]:
    """[prompt, ...] for each quantity. An unchanged part has 0, and one that is absent or untried has NaN."""
    layers, zero = mixture.binding.shape.layers, torch.zeros_like(effects.gap)

    def of(part: DiffPart, whole: DiffPart | None = None) -> Tensor:
        unchanged = (whole or part) not in mixture.changed
        return effects.removed.get((part,), zero if unchanged else zero * torch.nan)

    parts = zero.new_full((len(zero), len(layers), len(_PARTS)), torch.nan)
    heads = zero.new_full((len(zero), len(layers), max(layer.n_heads for layer in layers)), torch.nan)
    for n, layer in enumerate(layers):
        for place in (place for place, has in enumerate((layer.has_attention, layer.has_mlp)) if has):
            parts[:, n, place] = of(DiffPart(kind=_PARTS[place], layer=n))
        for place, head in enumerate(mixture.heads_of(n)):
            heads[:, n, place] = of(head, DiffPart(kind="attention", layer=n))
    directions = [part for part in effects.alone if part.kind == "direction"]
    found = {"removed": parts} | ({} if heads.isnan().all() else {"head_removed": heads})
    found |= {"direction_removed": torch.stack([*map(of, directions)], 1)} if directions else {}
    return found | {"outer_removed": torch.stack([of(DiffPart(kind=kind)) for kind in _OUTER], 1)}, directions
