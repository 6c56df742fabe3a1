"""Healing without training (after ReplaceMe, Shopkhoev et al., 2025): let the MLP before a cut stand in for what went.

For each cut, front to back, M is that MLP's output and E the original stream after the cut minus the present one. Ridge
regression M D ≈ E gives a matrix that folds into the MLP's down projection. It costs two passes a window and cut.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, RikuganWarning, finite_number
from rikugan.engine.edits.placing import place_all
from rikugan.engine.sinks import find_sinks, lengths_of
from rikugan.engine.sweep.baseline import Baseline
from rikugan.jobs.executor import TaskContext
from rikugan.methods.pruning.measuring import CorpusPasses, Sums
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, encode, opening_id
from rikugan.model.sites import Site
from rikugan.model.stamp import ModelStamp
from rikugan.model.weights import is_plain

RIDGE = 0.1


def cuts_of(drop: Sequence[int]) -> list[list[int]]:
    """Runs of neighbouring layers."""
    return [[layer for _, layer in run] for _, run in groupby(enumerate(drop), lambda pair: pair[1] - pair[0])]


def why_not_healable(binding: Binding, cut: Sequence[int]) -> str | None:
    if cut[0] == 0:
        return "no MLP comes before it"
    block = binding.parts.blocks[cut[0] - 1]
    if block.mlp_post is not None:
        return "a norm follows the MLP before it, and a correction can't be folded through a norm"
    if block.experts is not None or block.mlp_down is None or not is_plain(block.mlp_down):
        return "the MLP before it has no single plain down projection to fold a correction into"
    return None


def heal(reading: CorpusPasses, plan: PrunePlan, ridge: float = RIDGE) -> PrunePlan:
    """`ridge` is in medians of the diagonal of MᵀM. Any corrections that the plan had are fitted anew."""
    binding, cuts = reading.binding, cuts_of(plan.drop)
    plan.kept(binding.shape)
    if finite_number(ridge, "ridge") <= 0:
        raise ArgumentError(f"ridge is {ridge}, but it must be above 0.")
    corrections, explained, notices = dict[int, Tensor](), {}, []
    for step, cut in enumerate(cuts):
        if reason := why_not_healable(binding, cut):
            notices.append(f"The cut of layers {cut} is not healed: {reason}.")
            warnings.warn(notices[-1], RikuganWarning, stacklevel=3)
            continue
        work = partial(_moments, PrunePlan(plan.drop, corrections), cut)
        sums = reading.total(work, step, len(cuts), f"healing the cut of {cut}")
        gram, cross = sums["gram"], sums["cross"]
        damping = ridge * gram.diagonal().median() + torch.finfo(torch.float32).tiny
        solved = torch.linalg.solve(gram + sums["held"] + damping * torch.eye(len(gram)), cross)
        corrections[cut[0] - 1] = solved.float()
        explained[str(cut[0] - 1)] = float(
            (solved * (2 * cross - gram @ solved)).sum() / sums["error"].clamp(min=1e-30)
        )
    step_made = {**reading.step("heal"), "ridge": ridge, "explained": explained, "notices": notices}
    history = [*(made for made in plan.history if made["step"] != "heal"), step_made]
    return PrunePlan(plan.drop, corrections, ModelStamp.of(binding.shape), history)


def _moments(so_far: PrunePlan, cut: Sequence[int], worker: TaskContext, ids: Sequence[int]) -> Sums:
    """Attention sinks are fitted to no change. Their huge error would be all that the fit saw, yet they can't be left
    out: where this MLP writes a sink, a thousand times the usual size, any D that is free there wrecks the model.
    """
    binding, prompt = worker.binding, Encoded(tuple(ids))
    output, after = Site(cut[0] - 1, sites.MLP_OUT), Site(cut[-1], sites.RESID_POST)
    streams = [Site(layer, sites.RESID_POST) for layer in (cut[0] - 1, *cut)]

    def run_pruned(given: Encoded) -> Baseline:
        edits = place_all(so_far.edits, binding.shape, given, len(given.ids))
        return Baseline(binding, given, [output, after], edits, cancel=worker.cancel)

    whole, pruned = Baseline(binding, prompt, streams, cancel=worker.cancel), run_pruned(prompt)
    sinks = find_sinks(len(ids), (lengths_of(whole.read(site)) for site in streams))
    held, written = pruned.read(output)[sinks].double(), pruned.read(output)[~sinks].double()
    if _is_added_bos(binding, ids[0]):  # in use, such a model makes the sink of a prompt's first word
        held = torch.cat([held, run_pruned(Encoded(prompt.ids[1:2])).read(output).double()])
    error = whole.read(after)[~sinks].double() - pruned.read(after)[~sinks].double()
    return {
        "gram": written.T @ written,
        "held": held.T @ held,
        "cross": written.T @ error,
        "error": error.square().sum(),
    }


def _is_added_bos(binding: Binding, token: int) -> bool:
    """Whether a corpus starts its windows with this token, though the tokenizer starts no prompt with it."""
    has_tokenizer = binding.vocabulary.tokenizer is not None
    return has_tokenizer and token == opening_id(binding) and not encode(binding, "a").bos
