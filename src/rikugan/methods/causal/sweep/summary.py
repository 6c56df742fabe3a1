"""A sweep's scores summed up over its examples, with error bars and notices."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.core import intervals
from rikugan.core.results.notices import CodedText
from rikugan.core.results.result import ProbeResult
from rikugan.methods.causal.inputs.examples import Examples
from rikugan.methods.causal.sweep import rounding
from rikugan.methods.causal.sweep.checkpoint import SweepState
from rikugan.methods.causal.sweep.trials import Grid
from rikugan.methods.descriptions.sweeps import described_sweep

NO_CONTRAST = CodedText(
    "no_contrast", "The clean and corrupt prompts' scores don't clearly differ, so read `effect`, not `normalized`."
)
_LARGEST_CELLS = 10
_NEARLY_ALL = 0.05


def summarize(examples: Examples, grid: Grid, state: SweepState, *, finished: bool) -> ProbeResult:
    """What an example wasn't run for is NaN."""
    cells, (baseline, source), facts = tuple(grid.labels), state.ends.clone(), state.facts
    effect, gap, controls = state.effect(), state.gap(), state.controls if finished else {}
    named = {"score": state.score.clone(), "effect": effect, "baseline": baseline}
    axes = {"score": ("example", *cells), "effect": ("example", *cells), "baseline": ("example",)}
    count, notices = (~effect.isnan()).sum(0), list(facts["notices"])
    mean = intervals.ratio_of_means(effect, intervals=finished)
    summed = dict(zip(("mean_effect", "effect_low", "effect_high"), mean, strict=True))
    limit, taken = controls.get("null"), state.order[: state.n_finished]
    if gap is not None:
        ratio = intervals.ratio_of_means(effect, gap, intervals=finished)
        summed |= dict(zip(("normalized", "normalized_low", "normalized_high"), ratio, strict=True))
        named["source_score"], axes["source_score"] = source, ("example",)
        of_gap = None if grid.null_scores or limit is None else limit[taken]
        if finished and rounding.lacks_contrast(baseline[taken], source[taken], facts["precision"], of_gap):
            notices.append(NO_CONTRAST)
        if "reach" in controls:
            reach = intervals.ratio_of_means(controls["reach"], gap, intervals=False).value
            summed["reach"] = reach.repeat_interleave(count.numel() // len(reach)).reshape(count.shape)
            notices += [] if NO_CONTRAST in notices else _short_reach(reach, grid.labels.get("layer"))
    summed["count"] = count
    if finished:
        notices += _missing_cells(count, state.offered)
        summed["significant"] = intervals.significant(effect.where(_beyond_copies(examples, effect), torch.nan))
    if limit is not None:
        limit = (limit if grid.null_scores else limit.reshape(-1, *[1] * len(cells))).expand_as(effect)
        named["rounding"], axes["rounding"] = limit.where(~effect.isnan(), torch.nan), axes["effect"]
        summed["within_rounding"] = rounding.within_rounding(effect, limit)
        summed["significant"] &= ~summed["within_rounding"]
        notices += _lost_in_rounding(mean.value, summed["within_rounding"], facts["precision"])
    labels = {"example": [example.label for example in examples], **grid.labels}
    metadata = facts | {"notices": notices, "interval": {"level": intervals.LEVEL, "method": "t"}}
    return described_sweep(ProbeResult(named | summed, axes | dict.fromkeys(summed, cells), labels, metadata))


def _beyond_copies(examples: Examples, effect: Tensor) -> Tensor:
    """The cells that two different examples have. Copies of one differ by rounding, which is no spread to judge by."""
    numbers = dict[object, int]()
    own = [numbers.setdefault((x.prompts_key, repr(x.metric)), len(numbers)) for x in examples]
    which, absent = torch.tensor(own, dtype=torch.int32).reshape(-1, *[1] * (effect.ndim - 1)), effect.isnan()
    return which.masked_fill(absent, len(numbers)).amin(0) < which.masked_fill(absent, -1).amax(0)


def _missing_cells(count: Tensor, offered: Tensor) -> list[str]:
    if not (lacking := int(((count > 0) & (count < offered)).sum())):
        return []
    text = f"{lacking} cells are missing from some examples, and are means of the rest: see the table's `count`."
    return [CodedText("missing_cells", text)]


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
