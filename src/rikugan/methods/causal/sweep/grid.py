"""What every sweep shares: a grid of experiments, run on each example, and summed up with error bars."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from rikugan.core import intervals, metrics
from rikugan.core.edit import Edit
from rikugan.core.errors import ClusterError, EditError, NumericalError, RikuganWarning
from rikugan.core.memory import require_memory
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.core.results.notices import CodedText
from rikugan.core.results.result import ProbeResult
from rikugan.engine.edits.placing import place_all
from rikugan.engine.runs import Cancel, Edits
from rikugan.engine.sweep.baseline import Baseline
from rikugan.engine.sweep.sweeping import Sweep
from rikugan.jobs.choosing import Cluster, executor_for
from rikugan.jobs.executor import TaskContext
from rikugan.methods.causal.inputs.examples import Case, Direction, Example, Examples
from rikugan.methods.causal.sweep import rounding
from rikugan.methods.causal.sweep.checkpoint import SweepState, checkpoint_of
from rikugan.methods.descriptions.sweeps import described_sweep
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

Cell = tuple[Any, ...]
"""An index into the grid."""
Measured = Iterator[tuple[list[Cell], Tensor]]
"""Some cells and their scores at a time."""
NO_CONTRAST = CodedText(
    "no_contrast", "The clean and corrupt prompts' scores don't clearly differ, so read `effect`, not `normalized`."
)
_LARGEST_CELLS = 10
_NEARLY_ALL = 0.05


class SweepKeywords(TypedDict, total=False):
    """The options of every sweep's `run`."""

    edits: Edits
    """In force in the baseline and in every experiment, but not in the source's run."""
    progress: Reporting
    cancel: Cancel
    cluster: Cluster


@dataclass(frozen=True)
class Grid:
    method: str
    labels: dict[str, list[str]]
    """By axis, in order."""
    facts: dict[str, Any] = field(default_factory=dict)
    base_sites: Collection[Site] = ()
    source_sites: Collection[Site] = ()
    null_scores: Callable[[Trial], Tensor] | None = None
    """For cells that are estimated, not run: in place of `Trial.null_scores`, a row of its own for each cell."""
    reach: Callable[[Trial], Measured] | None = None
    """For prompts that don't match token for token: each layer's score with all that can be patched there."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels.values()))


class Trial:
    """One case of one example: the runs of both prompts, from which its experiments start."""

    def __init__(self, worker: TaskContext, job: _Job, number: int, example: Example, case: Case) -> None:
        binding, cancel, grid = worker.binding, worker.cancel, job.grid
        self.binding, self.number, self.example, self.case = binding, number, example, case
        common = self.placed(job.edits)
        self.base = Baseline(binding, case.base, grid.base_sites, common, forks=True, cancel=cancel)
        self.source = None if case.source is None else Baseline(binding, case.source, grid.source_sites, cancel=cancel)
        self.clean = self.source if self.source is not None and job.direction == "denoise" else self.base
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

    def null_scores(self) -> Tensor:
        """[experiment], of some that change only the rounding."""
        variants = (self.placed(edit) for edit in rounding.nudges(self.binding, len(self.case.base.ids)))
        return torch.cat(list(self.sweep().scores(variants, self.case.term, self.reference)))


class _Scored(NamedTuple):
    score: Tensor
    ends: Tensor
    """The unedited score, and the source's."""
    edits: list[str]
    packed: bool
    controls: dict[str, Tensor]
    """Scores that the cells are judged against, where there is a need: "null" and "reach"."""


@dataclass(frozen=True, eq=False)
class _Job:
    """The map of a sweep. A shard is one example."""

    grid: Grid
    experiment: Callable[[Trial], Measured]
    direction: Direction | None
    edits: Edits

    def __call__(self, worker: TaskContext, shard: tuple[int, Example]) -> _Scored:
        (number, example), shape = shard, self.grid.shape
        found, so_far = _Scored(torch.full(shape, torch.nan), torch.zeros(2), [], True, {}), torch.zeros(shape)
        for step, case in enumerate(example.cases):
            trial, done = Trial(worker, self, number, example, case), 0
            found = found._replace(edits=found.edits or [repr(edit) for edit in trial.base.edits])
            for side, run in enumerate((trial.base, trial.source)):
                found.ends[side] += 0 if run is None else _finite(run.score(case.term, trial.reference), number)
            for measured, scores in self.experiment(trial):
                _finite(scores, number)
                for cell, value in zip(measured, scores, strict=True):
                    so_far[cell] += value
                    if case is example.cases[-1]:
                        found.score[cell] = so_far[cell]
                done += scores.numel()
                worker.within((step + done / math.prod(shape)) / len(example.cases), number, found)
            for name, scores in self._controls(trial):
                found.controls[name] = found.controls.get(name, 0) + _finite(scores, number)
            found = found._replace(packed=found.packed and all(sweep.packed for sweep in trial.sweeps))
        return found

    def _controls(self, trial: Trial) -> Iterator[tuple[str, Tensor]]:
        if rounding.is_coarse(trial.binding):
            yield "null", (self.grid.null_scores or Trial.null_scores)(trial)
        if self.grid.reach is not None:
            yield "reach", torch.cat([scores for _, scores in self.grid.reach(trial)])


def run_grid(
    binding: Binding,
    examples: Examples,
    grid: Grid,
    experiment: Callable[[Trial], Measured],
    **options: Unpack[SweepKeywords],
) -> ProbeResult:
    """A cell that an example doesn't have stays NaN."""
    n, cells = len(examples), math.prod(grid.shape)
    require_memory(24 * n * cells, "These scores", "Sweep fewer layers or units at a time.")
    edits, cluster = options.get("edits"), options.get("cluster")
    job = _Job(grid, experiment, examples.direction, list(edits) if isinstance(edits, Iterator) else edits)
    if cluster is not None:
        _require_built_in(examples)
    score, ends = torch.full((n, *grid.shape), torch.nan), torch.full((2, n), torch.nan)
    facts = examples.metadata(binding, grid.method) | grid.facts | {"engine": "packed"}
    controls: dict[str, Tensor] = {}
    state = SweepState(score, ends, controls, facts)
    so_far_summed = partial(summarize, examples, grid, score, ends, facts, {}, finished=False)

    def note(share: float, number: int, found: _Scored) -> None:
        score[number], ends[:, number], facts["edits"] = found.score, found.ends, facts["edits"] or found.edits
        facts["engine"] = facts["engine"] if found.packed else "whole"
        facts["n_finished"] = number + int(share >= 1)
        report(Progress(number + share, n, "", so_far_summed))

    with (
        executor_for(binding, cluster, options.get("cancel")) as executor,
        reporting(options.get("progress", True), "Examples") as report,
        checkpoint_of(binding) as checkpoint,
    ):
        state.restore(checkpoint, binding)
        with closing(executor.map(job, islice(enumerate(examples), state.n_finished, None), note)) as results:
            for (number, _), found in results:
                for name, scores in found.controls.items():
                    effects = scores - found.ends[0]
                    kept = rounding.limit_of(effects) if name == "null" else effects
                    controls.setdefault(name, torch.zeros(n, *kept.shape))[number] = kept
                note(1, number, found)
                state.n_finished = number + 1
                checkpoint.reached(partial(state.write, binding))
    result = summarize(examples, grid, score, ends, facts, controls, finished=True)
    for notice in result.metadata["notices"][len(facts["notices"]) :]:
        warnings.warn(notice, RikuganWarning, stacklevel=4)
    return result


def _require_built_in(examples: Examples) -> None:
    for metric in (example.metric for example in examples):
        if isinstance(metric, metrics.Function) or type(metric).__module__ != metrics.__name__:
            raise ClusterError(
                f"The metric {metric!r:.80} is your own Python code, which may rest on things that workers don't have. "
                "Use a built-in one, such as rk.LogitDiff, rk.LogProb or rk.KL, or leave out cluster=."
            )


def _finite(scores: Tensor, number: int) -> Tensor:
    if not scores.isfinite().all():
        raise NumericalError(
            f"A score of example {number} is NaN or infinite. "
            "Look at the metric, the size of the edits, and the precision."
        )
    return scores


def summarize(
    examples: Examples,
    grid: Grid,
    score: Tensor,
    ends: Tensor,
    facts: dict[str, Any],
    controls: dict[str, Tensor],
    *,
    finished: bool,
) -> ProbeResult:
    """`ends` holds each example's unedited score, and its source's; `controls`, its limit of rounding and its reach."""
    cells, (baseline, source) = tuple(grid.labels), ends.clone()
    effect = score - baseline.reshape(-1, *[1] * len(cells))
    named = {"score": score.clone(), "effect": effect, "baseline": baseline}
    axes = {"score": ("example", *cells), "effect": ("example", *cells), "baseline": ("example",)}
    count, notices = (~score.isnan()).sum(0), list(facts["notices"])
    mean = intervals.ratio_of_means(effect, intervals=finished)
    summed = dict(zip(("mean_effect", "effect_low", "effect_high"), mean, strict=True))
    limit = controls.get("null")
    if examples.direction is not None:
        gap = source - baseline if examples.direction == "denoise" else baseline - source
        ratio = intervals.ratio_of_means(effect, gap, intervals=finished)
        summed |= dict(zip(("normalized", "normalized_low", "normalized_high"), ratio, strict=True))
        named["source_score"], axes["source_score"] = source, ("example",)
        if finished and rounding.lacks_contrast(
            baseline, source, facts["precision"], None if grid.null_scores else limit
        ):
            notices.append(NO_CONTRAST)
        if "reach" in controls:
            reach = intervals.ratio_of_means(controls["reach"], gap, intervals=False).value
            summed["reach"] = reach.repeat_interleave(count.numel() // len(reach)).reshape(count.shape)
            notices += [] if NO_CONTRAST in notices else _short_reach(reach, grid.labels.get("layer"))
    if finished and (lacking := int(((count > 0) & (count < len(examples))).sum())):
        text = f"{lacking} cells are missing from some examples, and are means of the rest: see the table's `count`."
        notices.append(CodedText("missing_cells", text))
    summed["count"] = count
    if finished:
        summed["significant"] = intervals.significant(effect)
    if limit is not None:
        limit = (limit if grid.null_scores else limit.reshape(-1, *[1] * len(cells))).expand_as(effect)
        named["rounding"], axes["rounding"] = limit.where(~effect.isnan(), torch.nan), axes["effect"]
        summed["within_rounding"] = rounding.within_rounding(effect, limit)
        summed["significant"] &= ~summed["within_rounding"]
        notices += _lost_in_rounding(mean.value, summed["within_rounding"], facts["precision"])
    labels = {"example": [example.label for example in examples], **grid.labels}
    metadata = facts | {"notices": notices, "interval": {"level": intervals.LEVEL, "method": "t"}}
    return described_sweep(ProbeResult(named | summed, axes | dict.fromkeys(summed, cells), labels, metadata))


def _short_reach(reach: Tensor, layers: Sequence[str] | None) -> list[str]:
    worst = int((reach.abs() - 1).abs().nan_to_num(0).argmax())
    if not abs(abs(float(reach[worst])) - 1) > _NEARLY_ALL:
        return []
    where = f" at layer {layers[worst]}" if layers and layers[worst].isdecimal() else ""
    text = (
        f"The prompts don't match token for token, so patching all that does match{where} moves the score by "
        f"{float(reach[worst]):.2f} of the gap, not by the whole. Read each cell against its `reach`."
    )
    return [CodedText("short_reach", text)]


def _lost_in_rounding(mean: Tensor, marked: Tensor, precision: str) -> list[str]:
    """Small cells are nearly always within rounding, and their marks say enough. The largest deserve a notice."""
    sizes = mean.abs().nan_to_num(0).flatten()
    largest = sizes.topk(min(_LARGEST_CELLS, int(sizes.count_nonzero()))).indices
    if not (lost := int(marked.flatten()[largest].sum())):
        return []
    text = (
        f"Rounding in {precision} could explain {lost} of the {len(largest)} largest effects. "
        "Only a model that is loaded in float32 can measure them."
    )
    return [CodedText("within_rounding", text)]
