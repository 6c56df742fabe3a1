"""What a plan really costs and saves, measured on the pruned model itself beside the original."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import RikuganWarning
from rikugan.core.metrics import divergence
from rikugan.core.progress import stop_if_cancelled
from rikugan.data.corpus import Window
from rikugan.data.overlap import TextOverlap
from rikugan.engine import runs
from rikugan.jobs.executor import TaskContext
from rikugan.methods.attention.heads import KINDS, HeadScores
from rikugan.methods.layers import stream_site
from rikugan.methods.pruning.measuring import CorpusPasses, Measured, Sums, window_digest
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.pruning.predictions import (
    WindowPredictions,
    answer_text,
    damage_of,
    measure_of,
    outputs_of,
    words_in,
)
from rikugan.methods.pruning.quiz import quiz_of
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.framing import closed
from rikugan.model.inputs.prompts import Encoded
from rikugan.recording.recipe import Sampling

_CAVEAT = "This is one corpus. Perplexity can hold while a skill is lost, so test the tasks that you care about."
_NO_ANSWERS = (
    "This is one corpus, and the figures compare with the whole model, not with right answers. Test the tasks that you "
    "care about."
)
_CLEAR_SCORE = 0.4
_OPENING, _WRITTEN, _SAMPLES = 12, 20, 3


def evaluate(reading: CorpusPasses, plan: PrunePlan, pruned: Binding, digest: str, *, quick: bool = False) -> Measured:
    whole, words = reading.binding, reading.binding.traits.gives_words
    openings: list[Window] = []
    shared, made_on, overlap = set[str](), plan.windows_read, TextOverlap(whole, plan.history)

    def work(worker: TaskContext, ids: Sequence[int]) -> Sums:
        openings.extend([closed(whole, ids, _OPENING if words else None)] * (len(openings) < _SAMPLES))
        shared.update({window_digest(ids)} & made_on)
        overlap.add(ids)
        return (_compared if words else _drifted)(whole, pruned, ids, worker.cancel)

    sums = reading.total(work)
    n, measure = sums["answers"], measure_of(whole.shape)
    losses = {"perplexity": "after", "original_perplexity": "before"} if words else {}
    tensors = {name: (sums[loss] / n).exp() for name, loss in losses.items()} | {measure: sums[measure] / n}
    if "same" in sums:
        tensors["top1_agreement"] = sums["same"] / n
    same = any(step.get("corpus_digest") == reading.facts["corpus_digest"] for step in plan.history)
    held_out = not (shared or overlap.found or same)
    if not held_out:
        warnings.warn("The plan was made on this very text, so these figures flatter it.", RikuganWarning, stacklevel=3)
    facts: dict[str, Any] = {name: float(value) for name, value in tensors.items()}
    facts |= {"n_parameters": pruned.shape.n_parameters, "original_n_parameters": whole.shape.n_parameters}
    if not quick:
        facts |= _writing(whole, pruned, openings, reading.cancel)
        facts["mechanisms"] = _mechanisms(whole, pruned, plan, reading.cancel)
    facts |= {"drop": list(plan.drop), "plan_digest": digest, "held_out": held_out}
    return reading.result("evaluate", _CAVEAT if words else _NO_ANSWERS, tensors, (), **facts)


def _compared(whole: Binding, pruned: Binding, ids: Sequence[int], cancel: runs.Cancel) -> Sums:
    """Over one window: the loss "before" and "after", the KL, and how often the top token is the "same"."""
    quiz = quiz_of(whole, ids)
    sides = [WindowPredictions.of(side, quiz.ids, cancel) for side in (whole, pruned)]

    def measure(positions: range) -> Tensor:
        before, after = (side.log_probs(positions) for side in sides)
        first = quiz.positions.index(positions.start)
        answers = torch.tensor(quiz.answers[first : first + len(positions)], device=before.device)[:, None]
        losses = [-x.gather(1, answers).sum() for x in (before, after)]
        same = (before.argmax(-1) == after.argmax(-1)).sum(dtype=before.dtype)
        return torch.stack([*losses, divergence(before, after).sum(), same])

    sums = sides[0].summed(measure, quiz.positions).cpu()
    return dict(zip(("before", "after", "kl", "same"), sums, strict=True)) | {
        "answers": torch.tensor(len(quiz.answers))
    }


def _drifted(whole: Binding, pruned: Binding, ids: Sequence[int], cancel: runs.Cancel) -> Sums:
    """Over one text: the damage, and where classes compete, how often the top one is the "same"."""
    before, after = (outputs_of(side, ids, cancel) for side in (whole, pruned))
    measure = measure_of(whole.shape)
    same = {"same": (before.argmax(-1) == after.argmax(-1)).sum()} if measure == "kl" else {}
    return {measure: damage_of(whole.shape, before, after), "answers": torch.tensor(len(before)), **same}


def _writing(whole: Binding, pruned: Binding, openings: Sequence[Window], cancel: runs.Cancel) -> dict[str, Any]:
    """Continuations, filled masks or classes by both, back to back. The speed-up is the median ratio of their times."""
    samples, ratios = [], []
    for ids in openings:
        fed = quiz_of(whole, ids).ids if whole.traits.output == "token" else ids
        shown = fed if whole.traits.gives_words else fed[words_in(whole, fed)]
        texts, seconds = {"prompt": whole.vocabulary.text(shown)}, []
        for name, side in (("original", whole), ("pruned", pruned)):
            started = time.perf_counter()
            texts[name] = _written(side, fed, cancel)
            stop_if_cancelled(cancel)
            seconds.append(time.perf_counter() - started)
        samples.append(texts)
        ratios.append(seconds[0] / seconds[1])
    return {"samples": [] if whole.traits.output == "embedding" else samples, "speedup": statistics.median(ratios)}


def _written(binding: Binding, ids: Window, cancel: runs.Cancel) -> str:
    if not binding.traits.gives_words:
        return answer_text(binding, outputs_of(binding, ids, cancel))
    keep = (stream_site(binding.shape.n_layers - 1).name,)
    if binding.traits.generates:
        return runs.last(runs.generate(binding, Encoded(ids), Sampling(_WRITTEN), None, keep, cancel)).continuation
    rec = runs.run(binding, Encoded(ids), None, keep, cancel)
    return "".join(rec.predictions(at)[0].token for at, token in enumerate(ids) if token == binding.shape.mask_id)


def _mechanisms(whole: Binding, pruned: Binding, plan: PrunePlan, cancel: runs.Cancel) -> list[dict[str, Any]]:
    """For each kind of head: the clear ones that went, those that stayed but score under half as much, and the best
    score before and after."""
    sides = [side for side in (whole, pruned) if not HeadScores.obstacle(side, range(side.shape.n_layers))]
    surveys = [HeadScores(side).run(cancel=cancel, progress=False) for side in sides]
    rows, found = {layer: row for row, layer in enumerate(plan.kept(whole.shape))}, []
    for kind in KINDS if surveys else ():
        scores = [survey[kind].nan_to_num(0) for survey in surveys]
        clear = (scores[0] >= _CLEAR_SCORE).nonzero().tolist()
        removed = [f"{layer}.{head}" for layer, head in clear if layer in plan.drop]
        weakened = [
            f"{layer}.{head}"
            for layer, head in clear
            if layer in rows and scores[-1][rows[layer], head] < scores[0][layer, head] / 2
        ]
        best = [float(each.max()) for each in scores] + [0.0]
        heads = {"removed": removed, "weakened": weakened, "of": len(clear)}
        found.append({"kind": kind, **heads, "best_before": best[0], "best_after": best[1]})
    return found
