"""A lens over a generation as it goes. Positions are read a few at a time, since ten cost little more than one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from rikugan.engine.runs import Cancel
from rikugan.methods.lenses.base import summarize
from rikugan.model.inputs.prompts import TURN
from rikugan.model.inputs.replies import ReplyPart, split_reply
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.methods.lenses.logit import LogitLens

Phase = Literal["reading", "generating"]
_MOST_WAITING = 12
_LONGEST_WAIT = 1.0
_OPENER_TOKENS = 32


@dataclass(frozen=True, eq=False)
class LensStep:
    position: int
    token: str
    """What the model was given at this position."""
    phase: Phase
    said: str | None
    """While generating, the token that it chose here."""
    layers: tuple[int, ...]
    top_ids: Tensor = field(repr=False)
    """[layer, k]"""
    top_probs: Tensor = field(repr=False)
    top_tokens: list[list[str]]
    recording: Recording
    """As far as it had come, which is at least to this position."""


def turn_of(rec: Recording) -> range:
    """The prompt's part of the turn: for a chat, from its last message on. A branch keeps its parent's."""
    span = [position for position in rec.recipe.spans.get(TURN, ()) if position < rec.prompt_length]
    if rec.shape.stacks is not None:  # nothing is predicted at the source
        return range(rec.source_length, span[-1] + 1 if span else rec.prompt_length)
    return range(rec.prompt_length) if not span else range(span[0], span[-1] + 1)


def phase_at(rec: Recording, position: int) -> Phase:
    """The prompt's last position already chooses the reply's first token."""
    return "reading" if position < turn_of(rec).stop - 1 else "generating"


def reply_pieces(rec: Recording) -> list[str]:
    """What each token written since the prompt adds to the reply, in a branch too. A stop token adds nothing."""
    ids = rec.recipe.token_ids[turn_of(rec).stop :]
    return rec.vocabulary.additions(ids[:-1] if rec.stop_reason == "stop_token" else ids)


def reply_parts(rec: Recording, reply: str | None = None) -> list[ReplyPart]:
    """The reply, or as much of it as is given, taken apart into reasoning and answer."""
    prompt_end = rec.recipe.token_ids[: turn_of(rec).stop][-_OPENER_TOKENS:]
    prompt = "".join(rec.vocabulary.additions(prompt_end))
    return split_reply("".join(reply_pieces(rec)) if reply is None else reply, prompt)


def settled(rec: Recording) -> int:
    """How many positions can be shown. One that ends inside a character waits, so that its label never changes."""
    growing = rec.recipe.sampling is not None and rec.stop_reason is None
    return rec.n_positions - (rec.vocabulary.unfinished(rec.recipe.token_ids) if growing else 0)


def is_due(rec: Recording, waiting: int, since: float) -> bool:
    """Whether to read the positions that are waiting, the last reading having ended at the time `since`."""
    return rec.stop_reason is not None or waiting >= _MOST_WAITING or time.monotonic() - since > _LONGEST_WAIT


def steps(lens: LogitLens, states: Iterator[Recording], cancel: Cancel = None) -> Iterator[LensStep]:
    """Once cancelled, it reads no more of the prompt, but still gives the few tokens that were written and wait."""
    layers, label = lens.live_layers, lens.prober.binding.vocabulary.label
    rec = next(states)
    position = turn_of(rec).start
    while True:
        tokens = rec.tokens
        for scores in lens.score_pieces(rec, layers, range(position, settled(rec))):
            ids, probs, *_ = summarize(scores, lens.top_k, ())
            for own_ids, own_probs in zip(ids.unbind(1), probs.unbind(1), strict=True):
                phase, words = phase_at(rec, position), [list(map(label, row)) for row in own_ids.tolist()]
                said = tokens[position + 1] if phase == "generating" else None
                yield LensStep(position, tokens[position], phase, said, layers, own_ids, own_probs, words, rec)
                position += 1
            if cancel is not None and cancel.is_set() and phase_at(rec, position) == "reading":
                return
        if rec.stop_reason is not None:
            return
        rec = _next_due(states, rec, position)


def _next_due(states: Iterator[Recording], last: Recording, position: int) -> Recording:
    assert last.source is not None
    since = time.monotonic()
    with last.source.binding.checking_around():
        return next(rec for rec in states if is_due(rec, settled(rec) - position, since))
