"""What a plan costs on the user's own task: each pair's metric on the whole model and on the pruned one.

The change is taken within each pair, so its interval is much narrower than those of the two means.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import NumericalError
from rikugan.core.intervals import ratio_of_means
from rikugan.core.metrics import LogitDiff
from rikugan.core.progress import Progress, Report
from rikugan.core.results.result import ProbeResult
from rikugan.engine import planning, scoring
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.engine.runs import Cancel
from rikugan.methods.causal.inputs.examples import Case, Examples
from rikugan.methods.descriptions.pruning import described_pair_cost
from rikugan.model.binding.binding import Binding


def pair_cost(
    whole: Binding, pruned: Binding, examples: Examples, facts: dict[str, Any], report: Report, cancel: Cancel
) -> ProbeResult:
    cases = [(number, case) for number, example in enumerate(examples) for case in example.cases]
    cases.sort(key=lambda each: len(each[1].base.ids))

    def work(batch: Sequence[tuple[int, Case]]) -> tuple[Tensor, Tensor]:
        own = [case for _, case in batch]
        sides = zip(own, _logits(whole, own, cancel), _logits(pruned, own, cancel), strict=True)
        found = [case.term.score(torch.stack([before, after]), before) for case, before, after in sides]
        return torch.tensor([number for number, _ in batch]), torch.stack(found).float().cpu()

    scores, done = torch.zeros(len(examples), 2), 0
    share = max(len(scoring.rows_of(whole, case.base, case.term)) / len(case.base.ids) for _, case in cases)
    for numbers, found in planning.in_batches(whole, cases, lambda each: each[1].base, work, logits=2 * share):
        scores.index_add_(0, numbers, found)
        report(Progress(done := done + len(numbers), len(cases)))
    if not scores.isfinite().all():
        raise NumericalError(f"A score of these pairs isn't finite in {whole.shape.dtype}. Load the model in float32.")
    return _summary(scores, examples, examples.metadata(whole, "prune.evaluate_pairs") | facts)


def _logits(binding: Binding, cases: Sequence[Case], cancel: Cancel) -> Sequence[Tensor]:
    """For each case, the rows [row, vocab] that its term reads."""
    rows = [scoring.rows_of(binding, case.base, case.term) for case in cases]
    normalized = capture(binding, [case.base for case in cases], [FINAL], positions=rows, cancel=cancel).values[FINAL]
    with binding.using():
        return binding.outputs_of_each(normalized.split([*map(len, rows)]))


def _summary(scores: Tensor, examples: Examples, metadata: dict[str, Any]) -> ProbeResult:
    before, after = scores.unbind(1)
    tensors = {"original_score": before, "score": after, "change": after - before}
    axes: dict[str, tuple[str, ...]] = dict.fromkeys(tensors, ("example",))
    for name, values in list(tensors.items()):
        tensors |= dict(zip((f"{name}_mean", f"{name}_low", f"{name}_high"), ratio_of_means(values), strict=True))
    if all(isinstance(example.metric, LogitDiff) for example in examples):
        metadata = metadata | {"original_n_right": int((before > 0).sum()), "n_right": int((after > 0).sum())}
    labels = {"example": [example.label for example in examples]}
    return described_pair_cost(ProbeResult(tensors, dict.fromkeys(tensors, ()) | axes, labels, metadata))


def pair_figures(cost: ProbeResult) -> dict[str, Any]:
    """As plain JSON. One pair has no interval, so its ends are None."""

    def estimate(name: str) -> dict[str, float | None]:
        found = {part: cost[f"{name}_{part}"] for part in ("mean", "low", "high")}
        return {part: float(value) if value.isfinite() else None for part, value in found.items()}

    counts = {name: cost.metadata.get(name) for name in ("original_n_right", "n_right")}
    means = {"whole": estimate("original_score"), "pruned": estimate("score"), "change": estimate("change")}
    return {"n_pairs": len(cost["score"]), "metric": cost.metadata["metric_name"], **means, **counts}
