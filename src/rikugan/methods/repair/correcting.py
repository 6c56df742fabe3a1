"""Correcting a fact: the model learns to give an answer after some prompts, and to stay as it is around them.

Trained on its prompts alone, it would give the new answer about anything. So it is also held to what it says now when
another name stands in the subject's place, and when the subject stands in other sentences.
"""

from __future__ import annotations

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, PromptError
from rikugan.core.text import lacks_space
from rikugan.methods.repair import keeping
from rikugan.methods.repair.examples import (
    Predictor,
    Teaching,
    as_they_are,
    compared,
    reading,
    reworded,
    text_of_input,
    varied,
    with_reply,
)
from rikugan.methods.repair.fitting import FitSettings, Lesson, fit
from rikugan.methods.repair.report import RepairCase, RepairReport
from rikugan.methods.repair.saving import RepairParts, changes_of, witnesses_of
from rikugan.methods.repair.undoing import NO_GAIN, NONE_HELD_OUT, PROMPTS_A_STEP, any_chat, distinct, held_back
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, Prompt, encode

_SURE = 0.98
"""What each token of the answer is trained towards. Certainty would take a change without bounds."""
_NEIGHBOUR_WEIGHT, _NEIGHBOURS_A_STEP, _AROUND_WEIGHT, _AROUND_A_STEP = 2.0, 8, 1.0, 2
_NAMES = (
    *("Big Ben", "Statue of Liberty", "Taj Mahal", "Louvre", "Kremlin", "Mount Fuji", "Amazon River", "Golden Gate"),
    *("Albert Einstein", "Marie Curie", "Nelson Mandela", "Frida Kahlo", "Isaac Newton", "Michael Jordan", "Mozart"),
    *("Toyota", "Microsoft", "Nokia", "Adidas", "Netflix", "Harvard University", "Red Cross", "Star Wars", "Hamlet"),
    *("Germany", "Brazil", "Kenya", "Japan", "Canada", "Spain", "Chicago", "Vienna", "Mumbai", "Tower Bridge", "Linux"),
    "Notre Dame",
)
_FRAMES = ("{} is a", "{} was first", "Many people like {} because", "The history of {} begins", "{} has about")
_NAME = re.compile(r"[A-ZÀ-Þ][\w'’.&-]*(?: (?:(?:of|the|de|da|van|von|la) )?[A-ZÀ-Þ0-9][\w'’.&-]*)*")
_FIRST_WORDS = re.compile(
    r"^(?:(?:The|An?|In|On|At|I|It|If|Is|Was|Are|Did|Does|Do|Who|What|Where|When|Which|Why|How|Q|Question|Answer|Tell"
    r"|Name|Please|You|We|To|For|As|Fact)(?: |$))+"
)
_NO_SUBJECT = (
    "No subject was found in the prompts, so nothing keeps the new answer from prompts that are worded alike. "
    "Give subject= or neighbours=."
)


class Corrections(NamedTuple):
    """What the user gave. `answers` has one for each prompt, and then one for each that is held out."""

    prompts: Sequence[Any]
    held_out: Sequence[Any]
    answers: Sequence[str | int]
    subjects: Sequence[str | None]
    neighbours: Sequence[Any]


def subjects_of(prompts: Sequence[Any], answers: Sequence[Any], given: Sequence[str | None]) -> list[str | None]:
    """As given or marked; or else the name that most prompts with the same answer have, and of those the longest."""
    texts = [text_of_input(x) or "" for x in prompts]
    runs = [[_FIRST_WORDS.sub("", re.sub(r"(['’]s|\.)$", "", run)) for run in _NAME.findall(text)] for text in texts]
    counts = Counter((answer, name) for answer, names in zip(answers, runs, strict=False) for name in set(names))
    found = []
    for n, (x, text, subject) in enumerate(zip(prompts, texts, given, strict=True)):
        if subject is not None and not (isinstance(subject, str) and subject.strip() and subject in text):
            raise ArgumentError(f"The subject {subject!r:.80} is not in the text of prompt {n}.")
        marked = (x.spans or {}).get("subject") if isinstance(x, Prompt) else None
        if isinstance(marked, tuple | list):
            marked = x.text[slice(*marked)] if isinstance(x.text, str) else None
        best = max(filter(None, runs[n]), key=lambda name: (counts[answers[n], name], len(name)), default=None)
        found.append(subject or (marked or "").strip() or best)
    return found


def _spelled(binding: Binding, prompt: Encoded, answer: str | int) -> tuple[int, ...]:
    """A word gets the space that it needs after the prompt."""
    vocabulary, limit = binding.vocabulary, binding.shape.context_length
    if (
        isinstance(answer, str)
        and vocabulary.marks_spaces
        and lacks_space(vocabulary.label(prompt.ids[-1])[-1:], answer)
    ):
        answer = f" {answer}"
    ids = vocabulary.answer_ids(answer, binding.shape.vocab_size)
    if limit is not None and len(prompt.ids) + len(ids) - 1 > limit:
        raise PromptError(f"With its answer, a prompt is longer than the {limit} tokens that the model reads.")
    return ids


def correct(
    binding: Binding, base: Binding | None, asked: Corrections, keep: Any, settings: FitSettings
) -> RepairParts:
    model, seed = Predictor(binding, settings.cancel), settings.seed
    inputs, subjects = [*asked.prompts, *asked.held_out], subjects_of(asked.prompts, asked.answers, asked.subjects)
    firsts = dict[Any, Any]()
    for n, (x, answer) in enumerate(zip(asked.prompts, asked.answers, strict=False)):
        if (own := encode(binding, x)).media is None and firsts.setdefault(own.ids, answer) != answer:
            raise ArgumentError(f"Prompt {n} repeats an earlier one, and so has two answers. Give it one.")
    facts = defaultdict[Any, list[int]](list)
    for n in distinct(binding, asked.prompts, asked.held_out):
        facts[asked.answers[n], subjects[n]].append(n)
    held = [*range(len(asked.prompts), len(inputs))] or [n for own in facts.values() for n in held_back(own, seed)]
    taught = [[n for n in own if n not in held] for own in facts.values()]
    made, numbers = [varied(binding, inputs, own) for own in taught], [n for own in taught for n in own]

    def examples(prompts: Sequence[tuple[int, Encoded]]) -> list[Teaching]:
        spelled = [_spelled(binding, x, asked.answers[n]) for n, x in prompts]
        read = [with_reply(x, ids) for (_, x), ids in zip(prompts, spelled, strict=True)]
        found = compared([model], read, lambda n, own: Teaching.of(read[n], _towards(own, spelled[n]), own))
        return random.Random(seed).sample(found, len(found))

    trained, stopping = (examples([x for own in made for x in own[side]]) for side in (0, 1))
    lesson = Lesson(trained, stopping[: 2 * PROMPTS_A_STEP], 1.0, PROMPTS_A_STEP)
    near, tested, known = _neighbours(model, asked, {n: subjects[n] for n in numbers}, seed)
    named = sorted({subject for n in numbers if (subject := subjects[n])})
    around = _around(model, [encode(binding, inputs[n]) for n in numbers], named, seed)
    bare = not all(x.bos for own in made for _, x in own.trained)
    text = keeping.read_keep(model, keep, fill=True, chat=any_chat(asked.prompts), bare=bare, avoid=named)
    other = None if base is None else Predictor(base, settings.cancel)
    kept = keeping.kept_text(model, other, text, lambda *_: False, seed, settings.report)
    change, curve = fit([binding, *filter(None, [base])], [*kept.lessons, near, around, lesson], settings)
    fixed = Predictor(binding, settings.cancel, change)
    cases, shown = _cases([model, fixed], [(inputs[n], asked.answers[n]) for n in (*held, *numbers)], len(held))
    notices = (
        kept.notices + [NONE_HELD_OUT] * (not held) + [NO_GAIN] * (not curve.best) + [_NO_SUBJECT] * (not near.trained)
    )
    if weak := sum(case.repaired < 0.5 for case in cases[len(held) :]):
        notices.append(f"After {weak} of the prompts that were trained on, the answer is under 50%. Raise steps=.")
    found = kept.measured(model, fixed)
    found["neighbours"] += keeping.first_choices([model, fixed], [*tested, *known], len(tested))
    report = RepairReport(kind="correct", cases=cases, subjects=named, steps=curve.best, notices=notices, **found)
    return RepairParts(binding, changes_of(change), report, witnesses_of(shown), curve)


def _towards(own: Tensor, answer: Sequence[int]) -> Tensor:
    chosen = torch.tensor(answer, device=own.device)[:, None]
    return (own.exp() * (1 - _SURE)).scatter_add(1, chosen, torch.full_like(chosen, _SURE, dtype=own.dtype)).log()


def _neighbours(
    model: Predictor, asked: Corrections, subjects: dict[int, str | None], seed: int
) -> tuple[Lesson, list[Encoded], list[Encoded]]:
    """The lesson; the neighbours that are held out; and those of the user's that are trained on."""
    binding, chooser = model.binding, random.Random(seed)
    about = [(asked.prompts[n], subject) for n, subject in subjects.items() if subject]
    names = [name for name in _NAMES if not any(name in own or own in name for _, own in about)]
    swapped = []
    for turn, name in enumerate(chooser.sample(names, len(names)) if about else ()):
        x, subject = about[turn % len(about)]
        if found := reworded(binding, x, lambda text: text.replace(subject, name)):  # noqa: B023 (called at once)
            swapped.append(with_reply(found, ()))
    given = [with_reply(encode(binding, x), ()) for x in asked.neighbours]
    held = held_back(range(len(given)), seed)
    known = [x for n, x in enumerate(given) if n not in held]
    own = as_they_are(model, known)
    trained = as_they_are(model, swapped[8:]) + own * math.ceil(len(swapped) / 3 / max(1, len(own)) or 1)
    lesson = Lesson(
        chooser.sample(trained, len(trained)), as_they_are(model, swapped[4:8]), _NEIGHBOUR_WEIGHT, _NEIGHBOURS_A_STEP
    )
    return lesson, [*(given[n] for n in held), *swapped[:4]], known


def _around(model: Predictor, prompts: Sequence[Encoded], subjects: Sequence[str], seed: int) -> Lesson:
    """The prompts before their ends, and other sentences about their subjects."""
    framed = (reworded(model.binding, subject, frame.format) for subject in subjects for frame in _FRAMES)
    inputs = [reading(x, range(len(x.ids))) for x in framed if x]
    inputs += [reading(x, range(len(x.ids) - 1)[-16:]) for x in prompts if len(x.ids) > 1]
    found = as_they_are(model, random.Random(seed).sample(inputs, len(inputs)))
    return Lesson(found, [], _AROUND_WEIGHT, _AROUND_A_STEP)


def _cases(
    models: Sequence[Predictor], asked: Sequence[tuple[Any, str | int]], n_held: int
) -> tuple[list[RepairCase], list[Encoded]]:
    binding = models[0].binding
    prompts = [encode(binding, x) for x, _ in asked]
    answers = [_spelled(binding, prompt, answer) for prompt, (_, answer) in zip(prompts, asked, strict=True)]

    def case(n: int, *found: Tensor) -> RepairCase:
        before, after = (float(x[range(len(x)), list(answers[n])].sum().exp()) for x in found)
        prompt, answer = binding.vocabulary.text(prompts[n].ids), binding.vocabulary.text(answers[n], continues=True)
        return RepairCase(prompt=prompt, token=answer, tuned=before, repaired=after, held_out=n < n_held)

    inputs = [with_reply(*pair) for pair in zip(prompts, answers, strict=True)]
    return compared(models, inputs, case), inputs
