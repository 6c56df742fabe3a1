"""Candidates for removal: the cells with the highest activation × gradient, once some others are gone."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.engine import planning
from rikugan.engine.edits.applying import appliers
from rikugan.engine.forward import Pass, Row
from rikugan.engine.linear.passes import linearised
from rikugan.engine.passes.copying import to_host
from rikugan.methods.why.proof.trials import Trials
from rikugan.methods.why.proof.units import BySite
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyPart

Ranking = dict[WhyPart, float]
"""Positive scores, highest first."""
MOST_CULPRITS = 256
GRADIENT_COST = 2.0
"""In forwards."""


def ranking(trials: Trials, removed: Collection[WhyPart], *, linear: bool) -> Ranking:
    """By the linearised gradient, or by the plain one."""
    trials.spend(GRADIENT_COST, "ranking the parts")
    edits = [*trials.subject.edits, *trials.pool.removal(removed)]
    values, gradients = (_linearised if linear else _plain)(trials, edits)
    blamable, tops = dict[torch.device, Tensor](), list[Tensor]()
    widths = list[int]()
    for units in trials.pool.layers:
        scores = units.scores(values, gradients)
        if scores.device not in blamable:
            blamable[scores.device] = trials.blamable.positions[:, None].to(scores.device)
        flat = scores.where(blamable[scores.device], 0).nan_to_num(0, 0, 0).flatten()
        tops += flat.topk(min(MOST_CULPRITS, len(flat)), sorted=False)
        widths.append(scores.shape[1])
    tops = to_host(tops)
    scores, places = torch.cat(tops[::2]), torch.cat(tops[1::2])
    layers = torch.repeat_interleave(torch.tensor([len(top) for top in tops[::2]]))
    order = scores.argsort(descending=True, stable=True)[:MOST_CULPRITS]
    found = {
        trials.pool.layers[layer].part(*divmod(place, widths[layer])): score
        for score, place, layer in zip(*(x[order].tolist() for x in (scores, places, layers)), strict=True)
    }
    return usable(trials, {part: score for part, score in found.items() if part not in removed})


def usable(trials: Trials, scores: Ranking) -> Ranking:
    """Without the parts that speak against the goal, or may not be blamed.

    A massive neuron stays only if its score says that it carries the answer by itself.
    """
    positions, massive = trials.blamable.positions.tolist(), trials.blamable.massive
    decisive = trials.goal.decisive(trials.before.score)
    return {
        part: score
        for part, score in sorted(scores.items(), key=lambda each: -each[1])
        if part in trials.pool and positions[part.position] and part != trials.subject.part
        if score > (decisive if part in massive else 0)
    }


def _linearised(trials: Trials, edits: Sequence[Edit]) -> tuple[BySite, BySite]:
    subject, goal, wanted = trials.subject, trials.goal, trials.pool.sites
    with linearised(subject.binding, subject.fed, {*wanted, goal.site}, edits, trials.cancel) as run:
        value = run.values[goal.site].clone().requires_grad_()
        (seed,) = torch.autograd.grad(_score(trials, value), value)
        gradients = run.pull({goal.site: seed[None]}, wanted).gradients
        return {site: run.values[site] for site in wanted}, {site: gradients[site][0] for site in wanted}


def _plain(trials: Trials, edits: Sequence[Edit]) -> tuple[BySite, BySite]:
    subject, goal, wanted = trials.subject, trials.goal, trials.pool.sites
    binding, watched = subject.binding, {*wanted, goal.site}
    planning.require_pass(binding, len(subject.fed.ids), "This proof", "Use fewer tokens.", graph=True)
    row = Row(subject.fed.ids, appliers(edits, binding.shape), subject.fed.media)
    forward = Pass(binding, [row], (), differentiate=watched, cancel=trials.cancel, keep_edited=False, on_device=True)
    with binding.using(grad=True):
        forward.run()
        score, probes = _score(trials, forward.live[goal.site][0]), [forward.probes[site] for site in wanted]
        found = torch.autograd.grad(score, probes, materialize_grads=True)
    values: dict[Site, Tensor] = {site: forward.live[site].detach()[0] for site in wanted}
    return values, {site: gradient[0] for site, gradient in zip(wanted, found, strict=True)}


def _score(trials: Trials, value: Tensor) -> Tensor:
    """Of the goal's site, [pos, ...]."""
    rows = trials.goal.rows
    return trials.goal.measure(value[None, rows.start : rows.stop])[0][0]
