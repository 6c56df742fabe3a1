"""Candidates for removal: the cells with the highest activation × gradient, once some others are gone."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, MemoryBudgetError
from rikugan.core.memory import explaining_exhaustion
from rikugan.engine import planning
from rikugan.engine.edits.applying import appliers
from rikugan.engine.forward import Pass, Row
from rikugan.engine.linear.passes import linearised
from rikugan.engine.passes.copying import to_host
from rikugan.methods.why.asked_part import part_seed, seeded_sites
from rikugan.methods.why.proof.trials import RemovalTrials
from rikugan.methods.why.proof.units import BySite, LayerUnits
from rikugan.model.indexing import constant
from rikugan.model.sites import ROUTER, Site
from rikugan.views.why_schema import WhyPart

Ranking = dict[WhyPart, float]
"""Positive scores, highest first."""
MOST_CULPRITS = 256
GRADIENT_COST = 2.0
"""In forwards."""


def linear_ranking(trials: RemovalTrials, removed: Collection[WhyPart]) -> Ranking:
    trials.spend(GRADIENT_COST, "ranking the parts")
    subject, goal, pool = trials.subject, trials.goal, trials.pool
    edits = [*subject.edits, *pool.removal(removed)]
    alone = {units.sites[0]: units for units in pool.layers if len(units.sites) == 1}
    streaming = len(alone) == len(pool.layers)  # then no value or gradient need outlive its block
    routed = goal.site.kind == ROUTER  # it is held still, so the gradient starts at the MLP's input
    starts = [goal.site, *(seeded_sites(subject) if routed else ())]
    watched, read = (starts, pool.sites) if streaming else ([*starts, *pool.sites], [])

    def reduce(site: Site, gradient: Tensor, value: Tensor) -> Tensor:
        return _highest(trials, alone[site], {site: value}, {site: gradient})

    with linearised(subject.binding, subject.fed, watched, edits, trials.cancel, read=read) as run:
        value = run.values[goal.site].clone().requires_grad_()
        (seed,) = torch.autograd.grad(_score(trials, value), value)
        try:
            start, seed = part_seed(subject, run) if routed else (goal.site, seed)
        except ArgumentError:  # the removal has turned the expert off
            return {}
        pulled = run.pull({start: seed[None]}, pool.sites, reduce=reduce if streaming else None)
        found = {site: x[0] for site, x in pulled.gradients.items()}
        tops = [found[x.sites[0]] if streaming else _highest(trials, x, run.values, found) for x in pool.layers]
    return _merged(trials, tops, removed)


def plain_ranking(trials: RemovalTrials, removed: Collection[WhyPart]) -> Ranking | None:
    """None if its graph won't fit, or for experts: a plain gradient at a router runs every one of them."""
    binding, pool = trials.subject.binding, trials.pool
    held = {device: 3 * size for device, size in planning.site_bytes(binding, pool.sites).items()}
    if any(site.kind == ROUTER for site in pool.sites) or not planning.graph_fits(
        binding, trials.base.length, extra=held
    ):
        return None
    trials.spend(GRADIENT_COST, "ranking the parts")
    try:
        with explaining_exhaustion():
            values, gradients = _plain(trials, [*trials.subject.edits, *pool.removal(removed)])
    except MemoryBudgetError:
        return None
    return _merged(trials, [_highest(trials, units, values, gradients) for units in pool.layers], removed)


def usable(trials: RemovalTrials, scores: Ranking) -> Ranking:
    """Without the parts that speak against the goal, or may not be blamed.

    A massive neuron stays only if its score says that it carries the answer by itself.
    """
    positions, massive = trials.blamable
    decisive = trials.goal.decisive(trials.before.score)
    return {
        part: score
        for part, score in sorted(scores.items(), key=lambda each: -each[1])
        if part in trials.pool and positions[part.position] and part != trials.subject.part
        if score > (decisive if part in massive else 0)
    }


def _highest(trials: RemovalTrials, units: LayerUnits, values: BySite, gradients: BySite) -> Tensor:
    """[3, cell]: the score, position and unit of one layer's best cells."""
    scores = units.scores(values, gradients).nan_to_num(0, 0, 0)
    flat = scores.where(constant(trials.blamable.positions, scores.device, torch.bool)[:, None], 0).flatten()
    top, places = flat.topk(min(MOST_CULPRITS, len(flat)), sorted=False)
    return torch.stack([top.float(), (places // scores.shape[1]).float(), (places % scores.shape[1]).float()])


def _merged(trials: RemovalTrials, tops: Sequence[Tensor], removed: Collection[WhyPart]) -> Ranking:
    numbered = [torch.cat([top, torch.full_like(top[:1], number)]) for number, top in enumerate(to_host(tops))]
    cells = torch.cat(numbered, 1).T
    best = cells[cells[:, 0].argsort(descending=True, stable=True)[:MOST_CULPRITS]].tolist()
    found = {trials.pool.layers[int(number)].part(int(at), int(unit)): score for score, at, unit, number in best}
    return usable(trials, {part: score for part, score in found.items() if part not in removed})


def _plain(trials: RemovalTrials, edits: Sequence[Edit]) -> tuple[BySite, BySite]:
    subject, goal, wanted = trials.subject, trials.goal, trials.pool.sites
    binding, watched = subject.binding, {*wanted, goal.site}
    row = Row(subject.fed.ids, appliers(edits, binding.shape), subject.fed.media)
    forward = Pass(binding, [row], (), differentiate=watched, cancel=trials.cancel, keep_edited=False, on_device=True)
    with binding.using(grad=True):
        forward.run()
        score, probes = _score(trials, forward.live[goal.site][0]), [forward.probes[site] for site in wanted]
        found = torch.autograd.grad(score, probes, materialize_grads=True)
    values: dict[Site, Tensor] = {site: forward.live[site].detach()[0] for site in wanted}
    return values, {site: gradient[0] for site, gradient in zip(wanted, found, strict=True)}


def _score(trials: RemovalTrials, value: Tensor) -> Tensor:
    """Of the goal's site, [pos, ...]."""
    rows = trials.goal.rows
    return trials.goal.measure(value[None, rows.start : rows.stop])[0][0]
