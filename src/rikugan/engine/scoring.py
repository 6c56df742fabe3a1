"""A metric tied to a model and a prompt: its answers as tokens, and the rows of logits that it reads."""

from __future__ import annotations

import warnings
from dataclasses import replace

from rikugan.core.errors import PromptError, RikuganWarning
from rikugan.core.metrics import Answer, Metric, Score, Term, as_metric
from rikugan.core.results.notices import CodedText
from rikugan.core.text import lacks_space
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded


def terms_of(binding: Binding, metric: Metric | Score, prompt: Encoded, notices: list[str] | None = None) -> list[Term]:
    """A doubtful answer is added to `notices`, or without that list, warned of."""

    def spell(answer: Answer) -> tuple[int, ...]:
        ids = binding.vocabulary.answer_ids(answer, binding.shape.vocab_size)
        if notice := _missing_space(binding, answer, ids, prompt):
            if notices is None:
                warnings.warn(notice, RikuganWarning, stacklevel=2)
            else:
                notices.append(CodedText("answer_spacing", notice))
        return ids

    return as_metric(metric).terms(spell)


def _missing_space(binding: Binding, answer: Answer, ids: tuple[int, ...], prompt: Encoded) -> str | None:
    vocabulary = binding.vocabulary
    if binding.classifies or not isinstance(answer, str):
        return None
    ending = vocabulary.label(prompt.ids[-1])[-1]
    spaced = vocabulary.answer_ids(f" {answer}", binding.shape.vocab_size)
    if answer[0] == " " and " " in (ending, answer[1:2]) and answer.strip():
        return f"Two spaces come before the answer {answer!r}, so it is scored as {vocabulary.labels(ids)}."
    if ending == " " and answer[0].isalpha() and vocabulary.label(spaced[0]).strip():
        return (
            f"The prompt ends in a space, which a model rarely sees alone, so {answer!r} is {vocabulary.labels(ids)}. "
            f"Move the space to the answer: {f' {answer}'!r} is {vocabulary.labels(spaced)}."
        )
    if lacks_space(ending, answer):
        return (
            f"The answer {answer!r} has no leading space, so it is scored as {vocabulary.labels(ids)}, joined to the "
            f"prompt's last word. {f' {answer}'!r} would be {vocabulary.labels(spaced)}."
        )
    return None


def extended(binding: Binding, prompt: Encoded, term: Term) -> Encoded:
    """The prompt with the term's suffix."""
    length, limit = len(prompt.ids) + len(term.suffix), binding.shape.context_length
    if limit is not None and length > limit:
        raise PromptError(f"With its answer, the prompt has {length} tokens; {binding.shape.name} reads {limit}.")
    return replace(prompt, ids=prompt.ids + term.suffix)


def rows_of(binding: Binding, fed: Encoded, term: Term) -> range:
    """The positions of the extended prompt whose logits the term reads. A classifier has only its class token's."""
    if binding.classifies:
        return range(1)
    return range(0 if term.every_row else len(fed.ids) - 1 - len(term.suffix), len(fed.ids))
