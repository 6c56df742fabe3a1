"""Undoing one habit: a low-rank change of the tuned model, distilled from the base on some prompts and from the tuned
model on everything else.

A quarter of the prompts and of the windows to keep are never trained on. Half of those decide when to stop, and the
report is of the other half.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Report
from rikugan.data.corpus import Corpus
from rikugan.engine.passes.differentiable import forward
from rikugan.engine.runs import Cancel
from rikugan.jobs.training import train
from rikugan.methods.diff.pair import ModelPair, kl
from rikugan.methods.repair.repair import Repair, RepairReport, UndoneCase
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, opening_id
from rikugan.model.low_rank import LowRank, low_rank

Item = TypeVar("Item")
_WINDOW, _WINDOWS_A_STEP, _PROMPTS_A_STEP = 48, 2, 8
_FEWEST, _MOST_WINDOWS = 4, 512
_KEEPING = 4.0
"""The weight of the mean KL on the text to keep, against that on the prompts."""
_HABIT_KL = 1.0
"""Where the two models differ by more than this on the text to keep, the tuned one shows some other habit."""
_EVERYWHERE = slice(0, None)


class _Split(NamedTuple, Generic[Item]):
    trained: list[Item]
    stopping: list[Item]
    reported: list[Item]


def _split(items: Sequence[Item], what: str, seed: int) -> _Split[Item]:
    if len(items) < _FEWEST:
        raise ArgumentError(f"There are {len(items)} different {what}. It takes {_FEWEST}, since some are held out.")
    mixed, n = random.Random(seed).sample(items, len(items)), max(1, len(items) // 8)
    return _Split(mixed[2 * n :], mixed[:n], mixed[n : 2 * n])


class _Undoing:
    def __init__(self, pair: ModelPair, change: LowRank, cancel: Cancel) -> None:
        self._pair, self._change, self._cancel = pair, change, cancel

    def log_probs(self, binding: Binding, inputs: Sequence[Encoded], *, last: bool, fixed: bool = False) -> Tensor:
        with torch.set_grad_enabled(fixed and torch.is_grad_enabled()):
            positions, weights = None if last else _EVERYWHERE, self._change if fixed else None
            return forward(binding, inputs, None, (), positions, weights, self._cancel).logits.log_softmax(-1)

    def losses(self, prompts: Sequence[Encoded], windows: Sequence[Encoded]) -> Iterator[Tensor]:
        base, tuned = self._pair
        for teacher, inputs, last, weight in ((base, prompts, True, 1.0), (tuned, windows, False, _KEEPING)):
            for some in _in_steps(inputs, last=last):
                wanted = self.log_probs(teacher, some, last=last)
                found = self.log_probs(tuned, some, last=last, fixed=True)
                yield weight * len(some) / len(inputs) * kl(wanted.to(found.device), found).mean()

    def three(self, inputs: Sequence[Encoded], *, last: bool) -> Iterator[list[Tensor]]:
        """For some inputs at a time: the log-probabilities of the base, the tuned model and the repaired one."""
        for some in _in_steps(inputs, last=last):
            sides = ((self._pair.base, False), (self._pair.tuned, False), (self._pair.tuned, True))
            yield [self.log_probs(binding, some, last=last, fixed=fixed).cpu() for binding, fixed in sides]

    @torch.no_grad()
    def report(self, prompts: Sequence[Encoded], windows: Sequence[Encoded], steps: int) -> RepairReport:
        vocabulary, cases = self._pair.tuned.vocabulary, list[UndoneCase]()
        for prompt in prompts:
            ((base, tuned, fixed),) = self.three([prompt], last=True)
            token = int((tuned.exp() - base.exp()).argmax())
            before, habit, after = (float(x[0, token].exp()) for x in (base, tuned, fixed))
            said = {"prompt": vocabulary.text(prompt.ids), "token": vocabulary.label(token)}
            cases.append(UndoneCase(**said, base=before, tuned=habit, repaired=after, kl=float(kl(base, fixed))))
        moved, others = list[Tensor](), list[Tensor]()
        for base, tuned, fixed in self.three(windows, last=False):
            moved.append(kl(tuned, fixed))
            chosen = tuned.argmax(-1, keepdim=True)
            others.append(torch.cat([x.gather(-1, chosen) for x in (tuned, fixed)], 1)[kl(tuned, base) > _HABIT_KL])
        elsewhere, habits = torch.cat(moved), torch.cat(others).exp()
        was, now = habits.mean(0).tolist() if len(habits) else (None, None)
        return RepairReport(
            undone=cases,
            n_tokens=len(elsewhere),
            kl_elsewhere=max(0, float(elsewhere.mean())),
            n_other_habits=len(habits),
            other_habits_tuned=was,
            other_habits_repaired=now,
            steps=steps,
        )


def _in_steps(inputs: Sequence[Encoded], *, last: bool) -> Iterator[Sequence[Encoded]]:
    size = _PROMPTS_A_STEP if last else _WINDOWS_A_STEP
    return (inputs[first : first + size] for first in range(0, len(inputs), size))


def undo(
    pair: ModelPair,
    prompts: Sequence[Encoded],
    keep: Corpus,
    *,
    rank: int,
    steps: int,
    rate: float,
    seed: int,
    report: Report,
    cancel: Cancel,
) -> Repair:
    cued = _split(list({prompt.ids: prompt for prompt in prompts}.values()), "prompts", seed)
    windows = dict.fromkeys(islice(keep.windows(pair.tuned, _WINDOW), _MOST_WINDOWS))
    # A text that starts with a word has another attention sink, and must stay as it is too.
    opening = None if all(prompt.bos for prompt in prompts) else opening_id(pair.tuned)
    texts = [ids[1:] if n % 2 and ids[0] == opening and ids[1:] else ids for n, ids in enumerate(windows)]
    kept = _split([Encoded(ids) for ids in texts], "windows of text to keep", seed)
    change = low_rank(pair.tuned, rank, range(pair.tuned.shape.n_layers), ("O", "out"), seed)
    undoing, stopping = _Undoing(pair, change, cancel), kept.stopping[: 2 * _WINDOWS_A_STEP]

    def turn(items: list[Encoded], step: int, count: int) -> list[Encoded]:
        return [items[(step * count + n) % len(items)] for n in range(min(count, len(items)))]

    def losses(step: int) -> Iterator[Tensor]:
        return undoing.losses(turn(cued.trained, step, _PROMPTS_A_STEP), turn(kept.trained, step, _WINDOWS_A_STEP))

    def held_out() -> float:
        return float(sum(undoing.losses(cued.stopping, stopping)))

    done = train(change.parameters(), losses, held_out, steps, rate, report, cancel)
    return Repair(pair.tuned, change, undoing.report(cued.reported, kept.reported, done.best))
