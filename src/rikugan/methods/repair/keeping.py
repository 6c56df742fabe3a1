"""The text on which a repaired model should stay as it was: what is trained on, what stops, and what is reported."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Progress, Report
from rikugan.data.corpus import Corpus, as_corpus
from rikugan.data.neutral import SENTENCES, varied_text
from rikugan.engine.capture import special_ids
from rikugan.engine.passes import lists
from rikugan.methods.repair.examples import ROWS, Predictor, Teaching, as_they_are, compared, kl, reading, with_reply
from rikugan.methods.repair.fitting import Lesson
from rikugan.methods.repair.report import RepairCase
from rikugan.model import low_rank, sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import is_chat, turn_end_ids
from rikugan.model.inputs.prompts import Encoded, encode, opening_id
from rikugan.model.sites import Site
from rikugan.recording.recipe import Sampling

HABIT_KL = 1.0
"""Where the two models differ by more than this, the tuned one shows a habit."""
REPLY_TOKENS = 24
_MOST_TOKENS = 4096
_WINDOW, _ENOUGH_WINDOWS, _ENOUGH_TOKENS, _BUILT_IN_TOKENS = 128, 8, 256, 768
_TEXT_WEIGHT, _TEXT_TOKENS_A_STEP, _HABIT_WEIGHT, _HABITS_A_STEP = 4.0, 48, 2.0, 4
_SCRAPS, _SCRAP_TOKENS, _SCRAP_WEIGHT, _USUAL_IDS = 16, 11, 2.0, 32_000
Habit = tuple[int, int]
"""The token that was read, and the one that the fine-tune then raised most."""


class KeptWindow(NamedTuple):
    prompt: Encoded
    given: bool
    """False if it is built in."""


def replies(model: Predictor, prompts: Sequence[Encoded], n_tokens: int) -> list[tuple[int, ...]]:
    """Greedy, and as long as the context allows."""
    binding, limit = model.binding, model.binding.shape.context_length
    ends = binding.stop_ids() | (turn_end_ids(binding) if binding.chat_template_owner else set())
    room = [n_tokens if limit is None else max(1, min(n_tokens, limit - len(x.ids))) for x in prompts]
    samplings = [Sampling(n, stop_ids=tuple(sorted(ends))) for n in room]
    kept = (Site(binding.shape.n_layers - 1, sites.RESID_POST).name,)
    with binding.using(), low_rank.applied(binding, model.weights):
        made = lists.generate(binding, prompts, samplings, None, kept, model.cancel)
    return [rec.recipe.token_ids[len(x.ids) :] for rec, x in zip(made, prompts, strict=True)]


class TextToKeep(NamedTuple):
    windows: list[KeptWindow]
    marked: list[Encoded]
    """Prompts that were listed beside a corpus. What follows each must stay."""
    notices: list[str]


def read_keep(
    model: Predictor, keep: Any, *, fill: bool, chat: bool = False, bare: bool = False, avoid: Sequence[str] = ()
) -> TextToKeep:
    """The start of `keep`. With none, or if it is short and may be filled, built-in text without the words `avoid`.

    With `chat`, the model's own replies to a few questions follow. With `bare`, every second window starts with a
    word, as the prompts do: such a text has another attention sink.
    """
    binding = model.binding
    corpora = [x for x in keep if isinstance(x, Corpus)] if isinstance(keep, list | tuple) else []
    listed = [x for x in keep if not isinstance(x, Corpus)] if corpora else []
    given, cut = _first(binding, corpora or ([] if keep is None else [as_corpus(keep)]), _MOST_TOKENS)
    added, n_tokens = list[tuple[int, ...]](), sum(map(len, given))
    if not given or (fill and (len(given) < _ENOUGH_WINDOWS or n_tokens < _ENOUGH_TOKENS)):
        if binding.vocabulary.tokenizer is not None:
            texts = [text for text in varied_text().splitlines() if text and not any(word in text for word in avoid)]
            shuffled = random.Random(0).sample(texts, len(texts)) or SENTENCES
            added = _first(binding, [Corpus(list(shuffled))], _BUILT_IN_TOKENS)[0]
        elif len(given) < _ENOUGH_WINDOWS:
            raise ArgumentError(
                f"There are {len(given)} different windows of text to keep. Without a tokenizer the built-in text "
                f"can't be added, so give {_ENOUGH_WINDOWS}."
            )
    opening, found = opening_id(binding) if bare else None, []
    for n, ids in enumerate([*given, *added]):
        own = ids[1:] if n % 2 and ids[0] == opening and ids[1:] else ids
        found.append(KeptWindow(reading(Encoded(own), range(len(own))), n < len(given)))
    asked = [[{"role": "user", "content": text}] for text in SENTENCES[1::2]] if chat else []
    found += [KeptWindow(x, given=False) for x in _with_what_follows(model, asked)]
    notices = [f"Only the first {n_tokens:,} tokens of the text to keep were read."] if cut else []
    return TextToKeep(found, _with_what_follows(model, listed), notices)


def _with_what_follows(model: Predictor, inputs: Sequence[Any]) -> list[Encoded]:
    """A chat is read over the model's reply, and a text at its end."""
    prompts = [encode(model.binding, x) for x in inputs]
    chats = [n for n, x in enumerate(inputs) if is_chat(getattr(x, "text", x))]
    written = dict(zip(chats, replies(model, [prompts[n] for n in chats], REPLY_TOKENS) if chats else (), strict=True))
    return [with_reply(x, written.get(n, ())) for n, x in enumerate(prompts)]


def _first(binding: Binding, corpora: Sequence[Corpus], n_tokens: int) -> tuple[list[tuple[int, ...]], bool]:
    """Different windows, and whether there are more."""
    found, total = dict[tuple[int, ...], None](), 0
    for ids in chain.from_iterable(corpus.windows(binding, _WINDOW) for corpus in corpora):
        if total >= n_tokens and len(found) >= _ENOUGH_WINDOWS:
            return list(found), True
        found[ids], total = None, total + len(ids)
    return list(found), False


def habits_in(prompt: Encoded, base: Tensor, tuned: Tensor) -> dict[int, Habit]:
    """By row, from each model's log-probabilities [row, vocab]. The strongest comes first."""
    differences, raised = kl(tuned, base).tolist(), (tuned.exp() - base.exp()).argmax(-1).tolist()
    rows = sorted((row for row, x in enumerate(differences) if x > HABIT_KL), key=lambda row: -differences[row])
    return {row: (prompt.ids[prompt.spans[ROWS][row]], raised[row]) for row in rows}


class _Studied(NamedTuple):
    example: Teaching
    habits: Tensor
    """[row]: where the tuned model shows another habit."""
    strongest: int | None
    """The token of its strongest."""
    given: bool


@dataclass
class KeptText:
    lessons: list[Lesson]
    reported: list[Encoded]
    marked: list[Encoded]
    habits: list[Tensor] | None = None
    """For each reported input, the rows that show another habit."""
    notices: list[str] = field(default_factory=list)

    def measured(self, before: Predictor, after: Predictor) -> dict[str, Any]:
        """The report's fields on other text."""

        def of_window(_: int, was: Tensor, now: Tensor) -> Tensor:
            chosen = was.argmax(-1, keepdim=True)
            return torch.cat([kl(was, now)[:, None], was.gather(1, chosen).exp(), now.gather(1, chosen).exp()], 1).cpu()

        rows = torch.cat(compared([before, after], self.reported, of_window))
        found: dict[str, Any] = {"n_tokens": len(rows), "kl_elsewhere": max(0, float(rows[:, 0].mean()))}
        found["neighbours"] = first_choices([before, after], self.marked, 0)
        if self.habits is not None:
            others = rows[torch.cat(self.habits)]
            was, now = others[:, 1:].mean(0).tolist() if len(others) else (None, None)
            found |= {"n_other_habits": len(others), "other_habits_tuned": was, "other_habits_repaired": now}
        return found


def kept_text(
    tuned: Predictor,
    base: Predictor | None,
    text: TextToKeep,
    is_unwanted: Callable[[Habit, bool], bool],
    seed: int,
    report: Report,
) -> KeptText:
    """Rows that show another habit are trained on at every step, and those that show the unwanted one never."""
    windows, dropped, done = [*text.windows, *_scraps(tuned.binding, text.windows, seed)], list[int](), list[int]()

    def study(number: int, own: Tensor, theirs: Tensor | None = None) -> _Studied | None:
        prompt, given = windows[number]
        habits = {} if theirs is None else habits_in(prompt, theirs, own)
        wanted, other = torch.ones(len(own), dtype=torch.bool), torch.zeros(len(own), dtype=torch.bool)
        wanted[[row for row, habit in habits.items() if is_unwanted(habit, given)]] = False
        other[list(habits)] = True
        dropped.append(int((~wanted).sum()) if given else 0)
        done.append(number)
        report(Progress(0, None, f"reading the text to keep: {len(done)} of {len(windows)} windows"))
        strongest = next((habit[1] for row, habit in habits.items() if wanted[row]), None)
        example = Teaching.of(prompt, own, own)
        return _Studied(example.only(wanted), other[wanted], strongest, given) if wanted.any() else None

    studied, n = compared([tuned, *filter(None, [base])], [x.prompt for x in windows], study), len(text.windows)
    trained, stopping, reported = _split(list(filter(None, studied[:n])), seed)
    count = max(1, round(_TEXT_TOKENS_A_STEP * len(trained) / sum(len(x.example.prompt.ids) for x in trained)))
    shown = [[x.example.only(x.habits) for x in some if x.habits.any()] for some in (trained, stopping)]
    lessons = [
        Lesson([x.example for x in trained], [x.example for x in stopping[: 2 * count]], _TEXT_WEIGHT, count),
        Lesson(shown[0], shown[1][:_HABITS_A_STEP], _HABIT_WEIGHT, _HABITS_A_STEP),
        Lesson([x.example for x in studied[n:] if x], [], _SCRAP_WEIGHT, 1),
        Lesson(as_they_are(tuned, text.marked), [], _HABIT_WEIGHT, _HABITS_A_STEP),
    ]
    left_out = f"The text to keep shows the unwanted habit itself at {sum(dropped)} tokens, which were left out."
    habits = None if base is None else [x.habits for x in reported]
    notices = text.notices + ([left_out] if sum(dropped) else [])
    if (n_kept := sum(int(x.habits.sum()) for x in trained if x.given)) and not any(x.habits.any() for x in reported):
        notices.append(
            f"Other habits show at {n_kept:,} tokens of the text to keep. Those were trained on, and too few windows "
            "have them to test any. Give more text that shows them."
        )
    return KeptText(lessons, [x.example.prompt for x in reported], text.marked, habits, notices)


def _scraps(binding: Binding, windows: Sequence[KeptWindow], seed: int) -> list[KeptWindow]:
    """Openings of the text, with most words drawn at random. A short text has few rare words, and a change that is
    made for one of them spreads to the others.
    """
    chooser, special, found = random.Random(seed), special_ids(binding), []
    for window in islice(cycle(windows), _SCRAPS):
        ids = list(window.prompt.ids[:_SCRAP_TOKENS])
        for place in (place for place in range(1, len(ids)) if place % 4 != 1):
            drawn = chooser.randrange(min(binding.shape.n_tokens, _USUAL_IDS))
            ids[place] = ids[place] if drawn in special else drawn
        found.append(KeptWindow(reading(Encoded(tuple(ids)), range(len(ids))), given=False))
    return found


def _split(studied: list[_Studied], seed: int) -> tuple[list[_Studied], list[_Studied], list[_Studied]]:
    """A quarter is held out, evenly over the habits. A user's few examples of one are held out last."""
    if len(studied) < 3:
        raise ArgumentError("The text to keep shows only the habit that is to be undone. Give other text.")
    mixed, n_held = random.Random(seed).sample(studied, len(studied)), max(2, len(studied) // 4)
    n_given, sizes = sum(x.given for x in mixed), Counter(x.strongest for x in mixed)
    seen, turns = Counter[int | None](), []
    for each in mixed:
        precious = each.given and (
            n_given < _ENOUGH_WINDOWS or (each.strongest is not None and sizes[each.strongest] < 4)
        )
        turns.append((precious, seen[each.strongest] / sizes[each.strongest]))
        seen[each.strongest] += not precious
    held = sorted(sorted(range(len(mixed)), key=turns.__getitem__)[:n_held], key=lambda n: mixed[n].strongest or -1)
    return (
        [x for n, x in enumerate(mixed) if n not in held],
        [mixed[n] for n in held[1::2]],
        [mixed[n] for n in held[::2]],
    )


def first_choices(models: Sequence[Predictor], inputs: Sequence[Encoded], n_held: int) -> list[RepairCase]:
    """What becomes of the first model's choice after each input."""
    vocabulary = models[0].binding.vocabulary

    def case(n: int, was: Tensor, now: Tensor) -> RepairCase:
        token = int(was[0].argmax())
        return RepairCase(
            prompt=vocabulary.text(inputs[n].ids[: inputs[n].spans[ROWS][0] + 1]),
            token=vocabulary.label(token),
            tuned=float(was[0, token].exp()),
            repaired=float(now[0, token].exp()),
            kl=float(kl(was, now).mean()),
            held_out=n < n_held,
        )

    return compared(models, inputs, case)
