"""Undoing one habit: the tuned model learns to answer some prompts as its base does, and all else as it does itself."""

from __future__ import annotations

import random
from collections.abc import Sequence
from statistics import median
from typing import Any

from torch import Tensor

from rikugan.core.errors import ArgumentError, at_least
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.repair import keeping
from rikugan.methods.repair.examples import Predictor, Teaching, compared, kl, varied, with_reply
from rikugan.methods.repair.fitting import FitSettings, Lesson, fit
from rikugan.methods.repair.keeping import HABIT_KL, REPLY_TOKENS, Habit
from rikugan.methods.repair.report import RepairCase, RepairReport
from rikugan.methods.repair.saving import RepairParts, changes_of, witnesses_of
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import is_chat
from rikugan.model.inputs.prompts import Encoded, encode

PROMPTS_A_STEP = 8
_FEWEST_TO_HOLD_OUT, _REPLIES_SHOWN, _LEAST_RISE = 4, 4, 0.05
NONE_HELD_OUT = (
    "No prompt was held out, so nothing here shows what it does on other wordings. Give four or more, or held_out=."
)
NO_GAIN = "No step of training helped on what was held out, so nothing was changed."


def held_back(numbers: Sequence[int], seed: int) -> list[int]:
    """A quarter of them, or of a few none."""
    return sorted(random.Random(seed).sample(numbers, len(numbers) // _FEWEST_TO_HOLD_OUT))


def distinct(binding: Binding, prompts: Sequence[Any], held_out: Sequence[Any]) -> list[int]:
    """The numbers of the prompts that repeat no earlier one."""
    first = dict[Any, int]()
    for number, x in enumerate(prompts):
        first.setdefault((found := encode(binding, x)).ids + ((number,) if found.media else ()), number)
    for number, x in enumerate(held_out):
        if encode(binding, x).ids in first:
            raise ArgumentError(f"Held-out prompt {number} is also one to train on. Give it once.")
    return list(first.values())


def any_chat(inputs: Sequence[Any]) -> bool:
    return any(is_chat(getattr(x, "text", x)) for x in inputs)


def undo(
    pair: ModelPair,
    prompts: Sequence[Any],
    keep: Any,
    held_out: Sequence[Any],
    reply: int | None,
    settings: FitSettings,
) -> RepairParts:
    binding, cancel, chat = pair.tuned, settings.cancel, any_chat(prompts)
    base, tuned = Predictor(pair.base, cancel), Predictor(binding, cancel)
    numbers = distinct(binding, prompts, held_out)
    held = [] if held_out else held_back(numbers, settings.seed)
    tested = [encode(binding, x) for x in (*held_out, *(prompts[n] for n in held))]
    made = varied(binding, prompts, numbers := [n for n in numbers if n not in held])
    trained, stopping = ([x for _, x in some] for some in made)
    if reply is None:
        reply = REPLY_TOKENS if chat or _shows_later(base, tuned, trained[: len(numbers)]) else 1

    def replied(inputs: Sequence[Encoded], *models: Predictor) -> list[Encoded]:
        """Each with the reply of each model, since the base's shows where the tuned model never goes."""
        if at_least(reply, 1, "reply") == 1 or not inputs:
            return [with_reply(x, ()) for x in inputs]
        return [
            with_reply(*x) for model in models for x in zip(inputs, keeping.replies(model, inputs, reply), strict=True)
        ]

    own = replied(trained, tuned, base)
    taught, unwanted = _taught(base, tuned, own)
    weight = (sum(len(x.ids) for x in taught) / len(taught)) ** 0.5  # a habit may be one token of a long reply
    checked = _taught(base, tuned, replied(stopping, tuned))[0]
    lesson = Lesson(random.Random(settings.seed).sample(taught, len(taught)), checked, weight, PROMPTS_A_STEP)
    said = {token for _, token in unwanted}

    def is_unwanted(habit: Habit, given: bool) -> bool:
        """The user may want the same word to stay after another cue."""
        return habit in unwanted if given else habit[1] in said

    text = keeping.read_keep(tuned, keep, fill=True, chat=chat, bare=not all(x.bos for x in trained))
    kept = keeping.kept_text(tuned, base, text, is_unwanted, settings.seed, settings.report)
    change, curve = fit([binding, pair.base], [*kept.lessons, lesson], settings, 1 if reply == 1 else 2)
    fixed, shown = Predictor(binding, cancel, change), [*replied(tested, tuned), *own[: len(numbers)]]
    cases = _cases([base, tuned, fixed], [*tested, *trained[: len(numbers)]], shown, len(tested), reply)
    notices = kept.notices + [NONE_HELD_OUT] * (not tested) + [NO_GAIN] * (not curve.best)
    if max(case.tuned - (case.base or 0) for case in cases) < _LEAST_RISE:
        notices.append("The tuned model hardly differs from its base after these prompts, so there was little to undo.")
    report = RepairReport(kind="undo", cases=cases, steps=curve.best, notices=notices, **kept.measured(tuned, fixed))
    return RepairParts(binding, changes_of(change), report, witnesses_of(shown), curve)


def _shows_later(base: Predictor, tuned: Predictor, prompts: Sequence[Encoded]) -> bool:
    found = compared([base, tuned], [with_reply(x, ()) for x in prompts], lambda _, was, now: float(kl(now, was)))
    return bool(median(found) < HABIT_KL) and tuned.binding.cache_fault is None


def _taught(base: Predictor, tuned: Predictor, inputs: Sequence[Encoded]) -> tuple[list[Teaching], set[Habit]]:
    def of_input(n: int, was: Tensor, now: Tensor) -> tuple[Teaching, dict[int, Habit]]:
        return Teaching.of(inputs[n], was, now), keeping.habits_in(inputs[n], was, now)

    found = compared([base, tuned], inputs, of_input)
    return [example for example, _ in found], {habit for _, habits in found for habit in habits.values()}


def _cases(
    models: list[Predictor], prompts: Sequence[Encoded], inputs: Sequence[Encoded], n_held: int, reply: int
) -> list[RepairCase]:
    vocabulary = models[1].binding.vocabulary

    def case(n: int, base: Tensor, tuned: Tensor, fixed: Tensor) -> RepairCase:
        row, token = divmod(int((tuned.exp() - base.exp()).argmax()), base.shape[1])
        before, habit, after = (float(x[row, token].exp()) for x in (base, tuned, fixed))
        return RepairCase(
            prompt=vocabulary.text(prompts[n].ids),
            token=vocabulary.label(token),
            base=before,
            tuned=habit,
            repaired=after,
            kl=float(kl(base, fixed).mean()),
            held_out=n < n_held,
        )

    cases: list[RepairCase] = compared(models, inputs, case)
    if reply > 1:
        written = (keeping.replies(model, prompts[:_REPLIES_SHOWN], reply) for model in models[1:])
        for each, *both in zip(cases, *written, strict=False):
            each.reply_before, each.reply_after = (vocabulary.text(ids, continues=True) for ids in both)
    return cases
