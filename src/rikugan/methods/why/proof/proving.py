"""A whole proof: the search, an ordinary run without what it found, and the controls."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from rikugan.core.progress import Reporting, reporting
from rikugan.engine.runs import Cancel
from rikugan.methods.why.parts import strongest
from rikugan.methods.why.proof import controls
from rikugan.methods.why.proof.goals import PartActivation, own_activation
from rikugan.methods.why.proof.ranking import MOST_CULPRITS, linear_ranking, usable
from rikugan.methods.why.proof.search import CulpritSearch
from rikugan.methods.why.proof.trials import BUDGET, Parts, RemovalOutcome, RemovalTrials
from rikugan.methods.why.proof.units import LayerUnits, UnitPool
from rikugan.methods.why.subject import Subject
from rikugan.methods.why.tables import likeliest
from rikugan.views.why_schema import ProofFailure, RemovalTrial, WhyProof

_UNLIKELY = 1e-4
"""For each of the target's tokens. Almost any harm to the model moves so small a probability tenfold."""
_CONTROLS_COST = 7
"""In forwards, with the ordinary run."""
_CURVE_COST = 1.5


def proof_of(
    subject: Subject,
    units: Sequence[LayerUnits],
    scores: Mapping[str, Tensor] | None = None,
    *,
    activation: PartActivation | None = None,
    progress: Reporting = False,
    cancel: Cancel = None,
) -> WhyProof:
    """The fewest of `units` found that cut the target, or `subject.part`, tenfold.

    Args:
        subject: With its target.
        units: What may be blamed.
        scores: A why's tensors. Where they hold these units' scores, that saves a linearised pass.
        activation: How to read `subject.part`, if it is no head, neuron or expert.
    """
    if subject.part is not None and activation is None:
        activation = own_activation(subject.part)
    with reporting(progress, "Proving") as report:
        trials = RemovalTrials(subject, UnitPool(units), activation, report, cancel)
        if not (units and any(trials.blamable.positions)):
            return _described(trials, [], trials.before, trials.unedited_logits(), "no_parts")
        if trials.before.log_level < math.log(_UNLIKELY) * (1 if subject.part else len(subject.answered_at)):
            return _described(trials, [], trials.before, trials.unedited_logits(), "unlikely")
        given = strongest(scores or {}, {each.part(0, 0).kind for each in units}, 2 * MOST_CULPRITS)
        linear = usable(trials, {each.part: each.score for each in given}) or linear_ranking(trials, [])
        search = CulpritSearch(trials, BUDGET - _CONTROLS_COST)
        search.run(linear)
        for spares, parts in enumerate(search.candidates()):
            outcome, logits = trials.run_whole(parts)
            if trials.suffices(outcome):
                proof = _described(trials, parts, outcome, logits, None)
                return proof.model_copy(update={"each_needed": search.each_needed and not spares})
        return _described(trials, parts, outcome, logits, "no_small_set" if parts else "no_parts")


def proof_metadata(proof: WhyProof) -> dict[str, Any]:
    """What a proof adds to a why's metadata. `prob_without` is what a run under `why.edits` gives."""
    return {"proof": proof.model_dump(), "prob_without": proof.prob_without if proof.found else proof.curve[0].prob}


def _described(
    trials: RemovalTrials, parts: Parts, outcome: RemovalOutcome, logits: Tensor, failure: ProofFailure | None
) -> WhyProof:
    subject = trials.subject
    drawn = controls.random_sets(trials, parts) if parts else controls.RandomSets([], None)
    steps = [parts[:size] for size in (0, *(2**n for n in range(len(parts).bit_length()))) if size < len(parts)]
    steps = trials.affordable(steps, _CURVE_COST)
    probs = [math.exp(each.log_level) for each in trials.run([*steps, *drawn.draws], "random parts")]
    curve = [RemovalTrial(size=len(x), prob=prob) for x, prob in zip(steps, probs, strict=False)]
    curve.append(RemovalTrial(size=len(parts), prob=math.exp(outcome.log_level)))
    divergences = controls.unrelated_kl(trials, parts, drawn) if parts else []
    at = _most_changed(trials, logits)
    rival = None if subject.rival is None else replace(subject, target=(*subject.target[:-1], subject.rival))
    return WhyProof(
        found=failure is None,
        failure=failure,
        culprits=list(parts) if failure is None else [],
        candidates=_count(trials),
        tried=max(map(len, trials.known)) if failure is None else len(parts),
        prob_without=curve[-1].prob,
        against_prob_without=None if rival is None else math.exp(rival.log_prob(logits)),
        instead=likeliest(subject.binding, logits[at]),
        instead_at=at,
        curve=curve,
        random_probs=probs[len(steps) :],
        random_size=drawn.size,
        unrelated_kl=divergences[0] if divergences else None,
        random_unrelated_kl=divergences[1] if divergences[1:] else None,
    )


def _most_changed(trials: RemovalTrials, logits: Tensor) -> int:
    """Which of the target's tokens lost the most."""
    if len(target := list(trials.subject.target)) <= 1:
        return 0
    change = logits.log_softmax(-1) - trials.unedited_logits().log_softmax(-1)
    return int(change[range(len(target)), target].argmin())


def _count(trials: RemovalTrials) -> int:
    """How many cells there were to choose from."""
    nothing = {site: trials.base.read(site)[:0] for site in trials.pool.sites}
    return sum(trials.blamable.positions) * sum(units.scores(nothing, nothing).shape[1] for units in trials.pool.layers)
