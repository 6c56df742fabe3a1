"""Metrics turn logits [pos, vocab] into one number. Any callable of that shape is a metric too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Answer = str | int
"""A token, by its text (mind the leading space) or its id."""

Score = Callable[[Tensor], Tensor]


class Metric(ABC):
    """A metric that names tokens, and so needs a vocabulary before it can score."""

    @abstractmethod
    def bind(self, token_id: Callable[[Answer], int]) -> Score:
        """The scoring function for the vocabulary behind `token_id`."""


@dataclass(frozen=True)
class LogitDiff(Metric):
    """logit(correct) − logit(incorrect) at the last position. Each answer must be one token."""

    correct: Answer
    incorrect: Answer

    def bind(self, token_id: Callable[[Answer], int]) -> Score:
        correct, incorrect = token_id(self.correct), token_id(self.incorrect)
        return lambda logits: logits[-1, correct] - logits[-1, incorrect]


@dataclass(frozen=True)
class LogProb(Metric):
    """The log-probability of a one-token answer at the last position."""

    answer: Answer

    def bind(self, token_id: Callable[[Answer], int]) -> Score:
        answer = token_id(self.answer)
        return lambda logits: logits[-1].log_softmax(-1)[answer]
