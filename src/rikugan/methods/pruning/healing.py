"""Healing without training (after ReplaceMe, Shopkhoev et al., 2025): let the MLP before a cut stand in for what went.

For each cut, front to back, M is that MLP's output and E the original stream after the cut minus the present one. Ridge
regression M D ≈ E gives a matrix that folds into the MLP's down projection. It costs two passes a window and cut.

D has d_model² entries, so a short text fits any error perfectly and harms the model elsewhere. The ridge is therefore
chosen by the KL from the whole model on text that the fit didn't see: the last quarters of some windows, and a few
unrelated sentences, with equal weight. No correction at all is one of the choices. A classifier or an embedding model
reads a text whole, so about a quarter of its texts are held out whole, and its own measure of damage decides.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import groupby

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, RikuganWarning, finite_number
from rikugan.core.memory import free_memory
from rikugan.core.metrics import divergence
from rikugan.data.neutral import SENTENCES
from rikugan.engine.capture import capture
from rikugan.engine.edits.placing import place_all
from rikugan.engine.runs import Cancel
from rikugan.jobs.executor import TaskContext
from rikugan.methods.pruning.measuring import CorpusPasses, Sums, window_digest
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.pruning.predictions import WindowPredictions, damage_of, outputs_of
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, encode, opening_id
from rikugan.model.placement import device_for_sums
from rikugan.model.sites import Site
from rikugan.model.stamp import ModelStamp
from rikugan.model.weights import is_projection

RIDGES = (0.1, 1.0, 10.0, 100.0)
"""In medians of the diagonal of MᵀM."""
_TRIAL_TOKENS = 1024
_MATRICES = 20
"""Of [d_model, d_model] in float64: five sums and their next terms, and as much again to spare for the passes."""


def cuts_of(drop: Sequence[int]) -> list[list[int]]:
    """Runs of neighbouring layers."""
    return [[layer for _, layer in run] for _, run in groupby(enumerate(drop), lambda pair: pair[1] - pair[0])]


def why_not_healable(binding: Binding, cut: Sequence[int]) -> str | None:
    if binding.traits.output == "token":
        return f"a repair is judged on the next tokens of a text, and {binding.traits.noun} predicts none"
    if binding.stacks is not None:
        return "a repair is fitted to one stream, and an encoder-decoder has two"
    if cut[0] == 0:
        return "no MLP comes before it"
    block = binding.parts.blocks[cut[0] - 1]
    if not binding.shape.layers[cut[0] - 1].additive:
        return "the block before it scales, normalises or mixes the stream, so its MLP can't stand in for what went"
    if block.mlp_post is not None:
        return "a norm follows the MLP before it, and a correction can't be folded through a norm"
    if block.experts is not None or block.mlp_down is None or not is_projection(block.mlp_down):
        return "the MLP before it has no single down projection to fold a correction into"
    return None


def heal(reading: CorpusPasses, plan: PrunePlan, ridge: float | None = None) -> PrunePlan:
    """A `ridge` that is given is used as it is. Any corrections that the plan had are fitted anew."""
    binding, cuts = reading.binding, cuts_of(plan.drop)
    plan.kept(binding.shape)
    if ridge is not None and finite_number(ridge, "ridge") <= 0:
        raise ArgumentError(f"ridge is {ridge}, but it must be above 0.")
    corrections, ridges, notices = dict[int, Tensor](), {}, list[str]()

    def note(text: str) -> None:
        notices.append(text)
        warnings.warn(text, RikuganWarning, stacklevel=4)

    for step, cut in enumerate(cuts):
        if reason := why_not_healable(binding, cut):
            note(f"The cut of layers {cut} is not healed: {reason}.")
            continue
        layer, doing = cut[0] - 1, f"healing the cut of {cut}"
        so_far, moments = PrunePlan(plan.drop, corrections), partial(_moments, _workplace(binding, layer))
        sums = reading.total(partial(_rows, so_far, cut), step, len(cuts), doing, moments)
        chosen = ridge or _best_ridge(reading, so_far, layer, sums, doing)
        n_tokens, width = int(sums["tokens"]), binding.shape.d_model
        advice = f"Healing wants about {10 * width:,} tokens, and this text has {n_tokens:,}."
        if chosen is None:
            note(f"The cut of layers {cut} is not healed: every correction made held-out predictions worse. {advice}")
            continue
        if n_tokens < width:
            note(f"The cut of layers {cut} is healed on too little text for that to hold on other text. {advice}")
        corrections[layer], ridges[str(layer)] = _solve(sums, ("early", "late"), chosen), chosen
    step_made = {**reading.step("heal"), "ridges": ridges, "notices": notices}
    history = [*(made for made in plan.history if made["step"] != "heal"), step_made]
    return PrunePlan(plan.drop, corrections, ModelStamp.of(binding.shape), history)


def _workplace(binding: Binding, layer: int) -> torch.device:
    """The layer's own device, unless the model leaves too little of it for the regression."""
    device = device_for_sums(binding.layer_device(layer))
    return device if 8 * _MATRICES * binding.shape.d_model**2 <= free_memory(device) else torch.device("cpu")


def _solve(sums: Sums, parts: Sequence[str], ridge: float) -> Tensor:
    """D, on the CPU, from those parts of each window."""
    gram, cross = (reduce(torch.add, (sums[f"{part} {name}"] for part in parts)) for name in ("gram", "cross"))
    damping = ridge * gram.diagonal().median() + torch.finfo(torch.float32).tiny
    gram = gram + sums["held"]
    gram.diagonal().add_(damping)
    solved: Tensor = torch.linalg.solve(gram, cross)
    return solved.float().cpu()


def _best_ridge(reading: CorpusPasses, so_far: PrunePlan, layer: int, sums: Sums, doing: str) -> float | None:
    """None if the model is closer to the whole one with no correction at this layer."""
    if not reading.binding.traits.gives_words and not sums["early gram"].any():  # every text is held out
        return None
    fits = {ridge: _solve(sums, ("early",), ridge) for ridge in RIDGES}
    plans = {None: so_far} | {x: PrunePlan(so_far.drop, {**so_far.corrections, layer: d}) for x, d in fits.items()}
    tried, binding = list(plans.values()), reading.binding
    if not binding.traits.gives_words:
        found = reading.total(partial(_on_held_out_text, tried), detail=f"testing, after {doing}")
        return list(plans)[int(found["damage"].argmin())] if "damage" in found else None
    windows = reading.digests[: math.ceil(_TRIAL_TOKENS * sums["windows"] / sums["tokens"])]
    found = reading.total(partial(_on_last_quarter, tried, windows), detail=f"testing, after {doing}")
    kl = found["kl"] / found["tested"]
    if binding.vocabulary.tokenizer is not None:
        text = binding.vocabulary.tokenizer.encode(" ".join(SENTENCES))[: binding.shape.context_length]
        kl += _divergences(binding, tried, text, 1, reading.cancel) / (len(text) - 1)
    return list(plans)[int(kl.argmin())]


def _is_held_out(ids: Sequence[int]) -> bool:
    return int(window_digest(ids), 16) % 4 == 0


def _on_held_out_text(plans: Sequence[PrunePlan], worker: TaskContext, ids: Sequence[int]) -> Sums:
    if not _is_held_out(ids):
        return {}
    whole, *previews = (outputs_of(worker.binding, ids, worker.cancel, x.edits) for x in (PrunePlan(()), *plans))
    return {"damage": torch.stack([damage_of(worker.binding.shape, whole, each) for each in previews])}


def _on_last_quarter(
    plans: Sequence[PrunePlan], windows: Collection[str], worker: TaskContext, ids: Sequence[int]
) -> Sums:
    if window_digest(ids) not in windows:
        return {}
    kl = _divergences(worker.binding, plans, ids, _early(ids), worker.cancel)
    return {"kl": kl, "tested": torch.tensor(len(ids) - _early(ids))}


def _divergences(
    binding: Binding, plans: Sequence[PrunePlan], ids: Sequence[int], start: int, cancel: Cancel
) -> Tensor:
    """[plan]: the KL from the whole model, summed from the position `start` on."""
    whole = WindowPredictions.of(binding, ids, cancel)
    previews = [WindowPredictions.of(binding, ids, cancel, plan.edits) for plan in plans]

    def measure(positions: range) -> Tensor:
        original = whole.log_probs(positions)
        return torch.stack([divergence(original, preview.log_probs(positions)).sum() for preview in previews])

    return whole.summed(measure, range(start, len(ids))).cpu()


def _early(ids: Sequence[int]) -> int:
    return len(ids) * 3 // 4


def _rows(so_far: PrunePlan, cut: Sequence[int], worker: TaskContext, ids: Sequence[int]) -> Sums:
    """[token, d_model] each: what the MLP has "written", and the "original" and "present" streams after the cut.

    Attention sinks are "held": fitted to no change. Their huge error would be all that the fit saw, yet they can't be
    left out: where this MLP writes a sink, a thousand times the usual size, any D that is free there wrecks the model.
    """
    binding, prompt = worker.binding, Encoded(tuple(ids))
    output, after = Site(cut[0] - 1, sites.MLP_OUT), Site(cut[-1], sites.RESID_POST)
    streams = [Site(layer, sites.RESID_POST) for layer in (cut[0] - 1, *cut)]

    def run_pruned(given: Encoded) -> dict[Site, Tensor]:
        edits = place_all(so_far.edits, binding.shape, given, len(given.ids))
        found = capture(binding, [given], [output, after], edits=[edits], cancel=worker.cancel)
        return {site: values.cpu() for site, values in found.values.items()}

    whole, pruned = capture(binding, [prompt], [after], watch=streams, cancel=worker.cancel), run_pruned(prompt)
    sinks = whole.sinks()[0]
    held = pruned[output][sinks]
    if _is_added_bos(binding, ids[0]):  # in use, such a model makes the sink of a prompt's first word
        held = torch.cat([held, run_pruned(Encoded(prompt.ids[1:2]))[output]])
    rows = {"written": pruned[output], "original": whole.values[after].cpu(), "present": pruned[after]}
    early = _early(ids) if binding.traits.gives_words else 0 if _is_held_out(ids) else len(ids)
    return {name: x[~sinks] for name, x in rows.items()} | {"held": held, "early": (~sinks[:early]).sum()}


def _moments(device: torch.device, rows: Sums) -> Sums:
    """MᵀM and MᵀE, of a window's "early" tokens and of its "late" ones."""
    written, original, present, held = (rows[x].to(device).double() for x in ("written", "original", "present", "held"))
    early, error = int(rows["early"]), original - present
    found = {"held": held.T @ held, "tokens": rows["tokens"], "windows": rows["windows"]}
    for part, chosen in (("early", slice(early)), ("late", slice(early, None))):
        found[f"{part} gram"] = written[chosen].T @ written[chosen]
        found[f"{part} cross"] = written[chosen].T @ error[chosen]
    return found


def _is_added_bos(binding: Binding, token: int) -> bool:
    """Whether a corpus starts its windows with this token, though the tokenizer starts no prompt with it."""
    has_tokenizer = binding.vocabulary.tokenizer is not None
    return has_tokenizer and token == opening_id(binding) and not encode(binding, "a").bos
