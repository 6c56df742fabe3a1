"""Running the real model without sets of parts, many sets in a pass, and counting what that costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.engine import sinks
from rikugan.engine.edits.applying import appliers
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.engine.sweep.baseline import BaselineBatch
from rikugan.engine.sweep.sweeping import Sweep
from rikugan.methods.why.proof.blaming import blamable_cells
from rikugan.methods.why.proof.goals import FALL, Goal, PartActivation, PartGoal, TargetGoal
from rikugan.methods.why.proof.units import UnitPool
from rikugan.methods.why.subject import Subject
from rikugan.views.why_schema import WhyPart

Parts = Sequence[WhyPart]
BUDGET = 26
"""Plain forwards, for a whole proof. They are estimated and not timed, so that the answer is the same anywhere."""
_PASS_OVERHEAD = 32
"""Reading the weights for a pass takes about as long as computing so many tokens."""


class RemovalOutcome(NamedTuple):
    score: float
    log_level: float
    """The log of the target's probability, or of the share of the part's activation that is left."""


class RemovalTrials:
    def __init__(
        self, subject: Subject, pool: UnitPool, activation: PartActivation | None, report: Report, cancel: Cancel
    ) -> None:
        self.subject, self.pool, self.cancel, self._report = subject, pool, cancel, report
        self.spent = 0.0
        binding, streams = subject.binding, sinks.every_stream(subject.binding.shape)
        kept = [*pool.sites, *streams, *([activation.site] if activation else [])]
        self.spend(1, "the run as it is")
        batch = BaselineBatch(binding, [subject.fed], kept, [subject.edits], forks=True, cut_short=True, cancel=cancel)
        self.base, self._sweep = batch.runs()[0], Sweep(batch)
        self.goal: Goal = TargetGoal(subject)
        if subject.part and activation:
            self.goal = PartGoal(subject.part, activation, self.base.read(activation.site)[subject.part.position, None])
        self.blamable = blamable_cells(subject, pool, self.base)
        self.before = self._measured([self.base.read(self.goal.site)[self.goal.rows.start : self.goal.rows.stop]])[0]
        self.known: dict[frozenset[WhyPart], RemovalOutcome] = {frozenset(): self.before}

    def spend(self, forwards: float, detail: str) -> None:
        stop_if_cancelled(self.cancel)
        self._report(Progress(min(self.spent, BUDGET), BUDGET, detail))
        self.spent += forwards

    def cost(self, parts: Collection[WhyPart]) -> float:
        """What trying one more set adds to a pass, in forwards. It starts at its first layer and token."""
        if not parts or frozenset(parts) in self.known:
            return 0
        length, n_layers = self.base.length, self.subject.binding.shape.n_layers
        tokens = float(length)
        if self._sweep.packed:
            whole = not self.subject.binding.traits.causal or not all(edit.cellwise for edit in self.subject.edits)
            first = 0 if whole else min(part.position for part in parts)
            tokens = (length - first) * (1 - min(part.layer or 0 for part in parts) / n_layers)
        return (tokens + 1) / (length + _PASS_OVERHEAD)

    def affordable(self, sets: Iterable[Parts], forwards: float) -> list[Parts]:
        """As many of the sets as so many forwards pay for, the earlier first."""
        found = []
        for parts in sets:
            if (cost := self.cost(parts)) <= max(0, forwards):
                found.append(parts)
                forwards -= cost
        return found

    def suffices(self, outcome: RemovalOutcome) -> bool:
        return outcome.log_level <= self.before.log_level - math.log(FALL)

    def run(self, sets: Iterable[Collection[WhyPart]], detail: str) -> list[RemovalOutcome]:
        """The outcome without each set. None is run twice."""
        keys = [frozenset(parts) for parts in sets]
        if new := [key for key in dict.fromkeys(keys) if key not in self.known]:
            self.spend(sum(map(self.cost, new)) + _PASS_OVERHEAD / (self.base.length + _PASS_OVERHEAD), detail)
            site, rows = self.goal.site, self.goal.rows
            seen = self._sweep.values(((self.base, self.pool.removal(key)) for key in new), [site], rows)
            self.known.update(zip(new, self._measured(each[site] for each in seen if each), strict=True))
        return [self.known[key] for key in keys]

    def run_whole(self, parts: Collection[WhyPart]) -> tuple[RemovalOutcome, Tensor]:
        """An ordinary run without them, which rounds as the user's own will. With its logits [row, vocab]."""
        subject, goal = self.subject, self.goal
        self.spend(1, "an ordinary run without them")
        edits = appliers([*subject.edits, *self.pool.removal(parts)], subject.binding.shape)
        row = Row(subject.fed.ids, edits, subject.fed.media)
        forward = Pass(subject.binding, [row], {goal.site}, cancel=self.cancel, keep_edited=False, on_device=True)
        logits = forward.run_for_metric(subject.rows)[0]
        return self._measured([forward.columns[goal.site][0, goal.rows.start : goal.rows.stop]])[0], logits.cpu()

    def unedited_logits(self) -> Tensor:
        """[row, vocab], on the host."""
        binding, rows = self.subject.binding, self.subject.rows
        with binding.using():
            return binding.outputs(self.base.read(FINAL)[None, rows.start : rows.stop])[0].cpu()

    def _measured(self, values: Iterable[Tensor]) -> list[RemovalOutcome]:
        binding, waiting, found = self.subject.binding, iter(values), list[Tensor]()
        device = binding.layer_device(binding.shape.n_layers - 1)
        at_once = rows_at_once(len(self.goal.rows) * binding.shape.vocab_size, device)
        while some := list(islice(waiting, at_once)):
            with binding.using():
                found.append(torch.stack(self.goal.measure(torch.stack([x.to(device) for x in some])), 1))
        return [RemovalOutcome(*pair) for pair in torch.cat(found).tolist()]
