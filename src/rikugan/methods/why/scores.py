"""Every part's score: its activation × the linearised gradient of what is explained. One forward and one backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError
from rikugan.engine import planning
from rikugan.engine.forward import FINAL
from rikugan.engine.linear.heads import pulled_back
from rikugan.engine.linear.passes import LinearPass, linearised
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.why.asked_part import part_seed, seeded_sites, with_own_bias
from rikugan.methods.why.subject import Subject
from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

UNIT_KINDS = {sites.Z: "head", sites.MLP_POST: "neuron", sites.ROUTER: "expert"}
_OUTPUTS = (sites.ATTN_OUT, sites.MLP_OUT, sites.RESID_POST)
STRONGEST_NEURONS = 4096
"""The cells of each layer that are kept where all would not fit."""


class StrongestCells(NamedTuple):
    """Of one layer's neurons, largest first, for or against. None is at position 0, unless that can be blamed."""

    scores: Tensor
    positions: Tensor
    neurons: Tensor
    totals: Tensor
    """[pos]: the sum of all the layer's neurons."""


@dataclass(frozen=True)
class Scores:
    """On the CPU, in float32. Position 0 is still in them."""

    subject: Subject
    """With its target."""
    logits: Tensor
    """[row, vocab]"""
    tokens: Tensor
    """[pos]"""
    parts: dict[Site, Tensor]
    """[pos, unit] for heads, neurons and experts; [pos] for all that attention or an MLP adds, and for the stream."""
    bias: float
    linear: float
    """What is explained, in the linearised model: the sum of `tokens` and `bias`."""
    strongest: dict[Site, StrongestCells] = field(default_factory=dict)
    """In place of the neurons in `parts`, if those would not fit."""


def scored_sites(shape: ModelShape) -> list[Site]:
    return [site for site in shape.sites if site.kind in UNIT_KINDS or site.kind in _OUTPUTS]


def scores_of(subject: Subject, cancel: Cancel = None, wanted: Sequence[Site] | None = None) -> Scores:
    binding, length, first = subject.binding, len(subject.fed.ids), subject.first_blamed
    wanted = scored_sites(binding.shape) if wanted is None else wanted
    neurons = {site for site in wanted if site.kind == sites.MLP_POST}
    n_cells = length * sum(binding.shape.widths[site][0] for site in neurons)
    thinned = set() if planning.table_fits(binding, n_cells) else neurons

    def reduce(site: Site, gradient: Tensor, value: Tensor) -> Tensor:
        scores = per_unit(site, gradient, value)
        return _packed(scores, first) if site in thinned else scores

    with linearised(binding, subject.fed, seeded_sites(subject), subject.edits, cancel, read=wanted) as run:
        subject, logits, start, seed = explained_seed(subject, run)
        pulled = run.pull({start: seed[None]}, wanted, reduce=reduce, check=True)
        found = [pulled.gradients[site][0] for site in wanted]
        seeded = (seed * run.values[start]).sum()
        linear = with_own_bias(subject, run, seeded)
        bias = pulled.bias[0] + (linear - seeded).to(pulled.bias.device)
        logits, tokens, bias, linear, *found = to_host([logits, pulled.tokens[0], bias, linear, *found])
    if not (logits.isfinite().any() and tokens.isfinite().all()):
        raise NumericalError("The model's values or gradients aren't finite on this input, so it can't be explained.")
    subject = replace(subject, notices=tuple(dict.fromkeys([*run.notices, *subject.notices])))
    parts = dict(zip(wanted, found, strict=True))
    strongest = {site: _unpacked(parts.pop(site), length) for site in wanted if site in thinned}
    return Scores(subject, logits, tokens, parts, float(bias), float(linear), strongest)


def _packed(scores: Tensor, first: int) -> Tensor:
    """[pos, neuron] -> `StrongestCells`, end to end."""
    flat, width = scores[first:].flatten(), scores.shape[1]
    cells = flat.abs().topk(min(STRONGEST_NEURONS, len(flat))).indices
    return torch.cat([flat[cells], (cells // width + first).float(), (cells % width).float(), scores.sum(1)])


def _unpacked(packed: Tensor, length: int) -> StrongestCells:
    scores, positions, neurons = packed[:-length].view(3, len(packed[:-length]) // 3)
    return StrongestCells(scores, positions.int(), neurons.int(), packed[-length:])


def explained_seed(subject: Subject, run: LinearPass) -> tuple[Subject, Tensor, Site, Tensor]:
    """As `answer_seed`, with the site at which the seed starts, which for a why of a part is that part's."""
    subject, logits, seed = answer_seed(subject, run)
    return subject, logits, *((FINAL, seed) if subject.part is None else part_seed(subject, run))


def answer_seed(subject: Subject, run: LinearPass) -> tuple[Subject, Tensor, Tensor]:
    """The subject with its target; its logits [row, vocab]; and its score's gradient at `FINAL`, [pos, d_model]."""
    final, rows = run.values[FINAL], slice(subject.rows.start, subject.rows.stop)

    def score(logits: Tensor) -> Tensor:
        nonlocal subject
        subject = _with_target(subject, logits[0].detach())
        return subject.score(logits[0])

    logits, gradient = pulled_back(subject.binding, final[None, rows], score)
    seed = torch.zeros_like(final, dtype=torch.float32)
    seed[rows] = gradient[0]
    return subject, logits[0], seed


def _with_target(subject: Subject, logits: Tensor) -> Subject:
    """By default it is the model's own choice, or its own embedding."""
    if subject.compared is not None:
        known = subject.compared.vector is not None
        return subject if known else replace(subject, compared=subject.compared._replace(vector=logits[0].cpu()))
    if not subject.target:
        subject = replace(subject, target=(int(logits[0].argmax()),))
        if subject.target[0] == subject.rival:
            label = subject.binding.vocabulary.label(subject.target[0])
            raise ArgumentError(f"{label!r} is the model's own choice, so it can't be its rival too. Name a target.")
    return subject


def per_unit(site: Site, gradient: Tensor, value: Tensor) -> Tensor:
    """Gradient × value, summed over the width of a head or of the stream."""
    product = gradient.float() * value.float()
    return product.sum(-1) if site.axes[-1] in ("d_head", "d_model") else product
