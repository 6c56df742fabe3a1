"""What every sweep shares: a grid of experiments, run on each example, and summed up with error bars."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import EditError, NumericalError, RikuganWarning, require_known
from rikugan.core.memory import require_memory
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.core.result import ProbeResult
from rikugan.engine.baseline import Baseline
from rikugan.engine.placing import place_all
from rikugan.engine.runs import Cancel, Edits
from rikugan.engine.sweeping import Sweep
from rikugan.methods.causal import bootstrap
from rikugan.methods.causal.examples import Case, Example, Examples
from rikugan.model.binding import Binding
from rikugan.model.prompts import Encoded
from rikugan.model.sites import Site

Cell = tuple[Any, ...]
"""An index into the grid."""
Measured = Iterator[tuple[list[Cell], Tensor]]
"""Some cells and their scores at a time."""


class Running(TypedDict, total=False):
    """The options of every sweep's `run`."""

    edits: Edits
    """In force in the baseline and in every experiment, but not in the source's run."""
    progress: Reporting
    cancel: Cancel


@dataclass(frozen=True)
class Grid:
    method: str
    labels: dict[str, list[str]]
    """By axis, in order."""
    facts: dict[str, Any] = field(default_factory=dict)
    base_sites: Collection[Site] = ()
    source_sites: Collection[Site] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels.values()))


class Trial:
    """One case of one example: the runs of both prompts, from which its experiments start."""

    def __init__(
        self, binding: Binding, grid: Grid, examples: Examples, number: int, case: Case, options: Running
    ) -> None:
        self.binding, self.number, self.case, cancel = binding, number, case, options.get("cancel")
        self.example: Example = examples.items[number]
        common = self.placed(options.get("edits"))
        self.base = Baseline(binding, case.base, grid.base_sites, common, forks=True, cancel=cancel)
        self.source = None if case.source is None else Baseline(binding, case.source, grid.source_sites, cancel=cancel)
        self.clean = self.source if self.source is not None and examples.direction == "denoise" else self.base
        self.reference = self.clean.logits(case.term) if case.term.needs_reference else None
        self.sweeps: list[Sweep] = []

    def placed(self, edits: Edits) -> tuple[Edit, ...]:
        """Negative positions count from the end of the prompt, not of the answer after it."""
        prompt: Encoded = self.example.base
        try:
            return place_all(edits, self.binding.shape, prompt, len(self.case.base.ids))
        except EditError as error:
            if not self.case.term.suffix:
                raise
            raise EditError(
                f"{error} Here an answer of several tokens is fed after the prompt, as if generated."
            ) from None

    def sweep(self, **options: bool) -> Sweep:
        self.sweeps.append(Sweep(self.base, **options))
        return self.sweeps[-1]

    def measure(self, experiments: Iterable[tuple[Cell, Edits]], **options: bool) -> Measured:
        waiting: deque[Cell] = deque()

        def variants() -> Iterator[Sequence[Edit]]:
            for cell, edits in experiments:
                waiting.append(cell)
                yield self.placed(edits)

        for scores in self.sweep(**options).scores(variants(), self.case.term, self.reference):
            yield [waiting.popleft() for _ in scores], scores


def run_grid(
    binding: Binding,
    examples: Examples,
    grid: Grid,
    experiment: Callable[[Trial], Measured],
    **options: Unpack[Running],
) -> ProbeResult:
    """A cell that an example doesn't have stays NaN."""
    require_known(options, Running.__optional_keys__, " What to sweep is chosen in the call that makes the method.")
    n, cells = len(examples), math.prod(grid.shape)
    require_memory(24 * n * cells, "These scores", "Sweep fewer layers or units at a time.")
    if isinstance(edits := options.get("edits"), Iterator):
        options["edits"] = list(edits)
    score, ends = torch.full((n, *grid.shape), torch.nan), torch.zeros(2, n)
    facts = examples.metadata(binding, grid.method) | grid.facts | {"engine": "packed"}
    so_far_summed = partial(summarize, examples, grid, score, ends, facts, finished=False)

    with reporting(options.get("progress", True), "Examples") as report:
        for number, example in enumerate(examples):
            so_far = torch.zeros(grid.shape)
            for step, case in enumerate(example.cases):
                trial, done = Trial(binding, grid, examples, number, case, options), 0
                facts["edits"] = facts["edits"] or [repr(edit) for edit in trial.base.edits]
                for side, run in enumerate((trial.base, trial.source)):
                    ends[side, number] += 0 if run is None else _finite(run.score(case.term, trial.reference), number)
                for measured, scores in experiment(trial):
                    _finite(scores, number)
                    for cell, value in zip(measured, scores, strict=True):
                        so_far[cell] += value
                        if case is example.cases[-1]:
                            score[number][cell] = so_far[cell]
                    done += scores.numel()
                    report(Progress(number + (step + done / cells) / len(example.cases), n, "", so_far_summed))
                facts["engine"] = facts["engine"] if all(sweep.packed for sweep in trial.sweeps) else "whole"
    result = summarize(examples, grid, score, ends, facts, finished=True)
    for notice in result.metadata["notices"][len(facts["notices"]) :]:
        warnings.warn(notice, RikuganWarning, stacklevel=3)
    return result


def _finite(scores: Tensor, number: int) -> Tensor:
    if not scores.isfinite().all():
        raise NumericalError(
            f"A score of example {number} is NaN or infinite. "
            "Look at the metric, the size of the edits, and the precision."
        )
    return scores


def summarize(
    examples: Examples, grid: Grid, score: Tensor, ends: Tensor, facts: dict[str, Any], *, finished: bool
) -> ProbeResult:
    """`ends` holds each example's unedited score, and its source's."""
    cells, (baseline, source) = tuple(grid.labels), ends.clone()
    effect = score - baseline.reshape(-1, *[1] * len(cells))
    named = {"score": score.clone(), "effect": effect, "baseline": baseline}
    axes = {"score": ("example", *cells), "effect": ("example", *cells), "baseline": ("example",)}
    count = (~score.isnan()).sum(0)
    summed = dict(
        zip(
            ("mean_effect", "effect_low", "effect_high"),
            bootstrap.ratio_of_means(effect, intervals=finished),
            strict=True,
        )
    )
    notices = list(facts["notices"])
    if examples.direction is not None:
        gap = source - baseline if examples.direction == "denoise" else baseline - source
        ratio = bootstrap.ratio_of_means(effect, gap, intervals=finished)
        summed |= dict(zip(("normalized", "normalized_low", "normalized_high"), ratio, strict=True))
        named["source_score"], axes["source_score"] = source, ("example",)
        mean, low, high = bootstrap.ratio_of_means(gap)
        if finished and (abs(mean) < 1e-5 or low <= 0 <= high):
            notices.append(
                "The clean and corrupt prompts' scores don't clearly differ, so read `effect`, not `normalized`."
            )
    if finished and (lacking := int(((count > 0) & (count < len(examples))).sum())):
        notices.append(f"{lacking} cells are missing from some examples, and are means of the rest: see `count`.")
    summed["count"] = count
    interval = {"level": bootstrap.LEVEL, "resamples": bootstrap.RESAMPLES}
    labels = {"example": [example.label for example in examples], **grid.labels}
    metadata = facts | {"notices": notices, "interval": interval}
    return ProbeResult(named | summed, axes | dict.fromkeys(summed, cells), labels, metadata)
