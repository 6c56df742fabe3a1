"""Readouts made legible. Probabilities come from the whole vocabulary; filtering and damping only choose what to show.

A word's weight at a layer is (1 − s)², where s is the share of unrelated prompts, beyond the first, in which that layer
shows it anywhere. Words that the lens shows whatever the prompt is so fade, and all others keep their probability.
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import PromptError
from rikugan.data import neutral
from rikugan.engine.passes.copying import to_host
from rikugan.methods.layers import stream_site
from rikugan.methods.lenses.base import largest
from rikugan.methods.lenses.live import turn_of
from rikugan.methods.lenses.logit import LogitLens
from rikugan.model.inputs.labels import Vocabulary
from rikugan.recording.recording import Recording

SHOWN = 6
_LEAST_WEIGHT = 0.001
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Shown(NamedTuple):
    id: int
    text: str
    prob: float
    weight: float
    echo: bool


def word_starts(vocabulary: Vocabulary, size: int) -> dict[int, str]:
    """The tokens that begin a word, without their space. In a script with no spaces, any run of letters does."""
    pieces = {token: vocabulary.bytes_of(token).decode(errors="replace") for token in range(size)}
    spaced = {token: text[1:] for token, text in pieces.items() if text[:1] == " " and _is_word(text[1:])}
    bare = {token: text for token, text in pieces.items() if _is_word(text)}
    marks_spaces = 100 * len(spaced) >= len(bare)  # WordPiece and the like mark continuations instead
    return dict(sorted((spaced | {t: text for t, text in bare.items() if not marks_spaces or _unspaced(text)}).items()))


def _is_word(text: str) -> bool:
    return text[:1].isalnum() and all(char.isalnum() or unicodedata.category(char)[0] == "M" for char in text)


def _unspaced(text: str) -> bool:
    return unicodedata.name(text[0], "").startswith(_UNSPACED)


class Echoes:
    """Whether the text up to a position holds a word: as that very token, or spelt out in any case."""

    def __init__(self, vocabulary: Vocabulary, ids: Sequence[int]) -> None:
        self._first_id = {token: position for position, token in reversed(list(enumerate(ids)))}
        pieces = [piece.casefold() for piece in vocabulary.additions(ids)]
        self._text, self._ends = "".join(pieces), list(accumulate(map(len, pieces)))
        self._first_end = {found[0]: found.end() for found in reversed(list(re.finditer(r"\w+", self._text)))}

    def holds(self, token: int, word: str, position: int) -> bool:
        word = word.casefold()
        end = self._first_end.get(word)
        if not word.isascii() and (_unspaced(word) or not word.isalnum()) and word in self._text:
            end = self._text.index(word) + len(word)
        first = len(self._ends) if end is None else bisect_left(self._ends, end)
        return min(first, self._first_id.get(token, first)) <= position


class WordReader:
    def __init__(self, lens: LogitLens) -> None:
        self.lens = lens
        self.layers = lens.live_layers
        self._last_read: tuple[Sequence[int], Echoes] | None = None
        self._weights: Tensor | None = None

    @cached_property
    def _words(self) -> dict[int, str]:
        return word_starts(self.lens.prober.binding.vocabulary, self.lens.prober.shape.vocab_size)

    @cached_property
    def _ids(self) -> Tensor:
        """They are moved to where the lens gives its scores."""
        return torch.tensor(list(self._words), dtype=torch.long)

    def _echoes(self, ids: Sequence[int]) -> Echoes:
        """A long prompt takes hundreds of reads."""
        if (last := self._last_read) is None or last[0] is not ids:
            last = self._last_read = ids, Echoes(self.lens.prober.binding.vocabulary, ids)
        return last[1]

    def read(self, rec: Recording, positions: range) -> Iterator[list[list[Shown]]]:
        """For each position and layer, the likeliest words and the strongest after damping, by falling probability."""
        echoes, position = self._echoes(rec.recipe.token_ids), positions.start
        if self._weights is None:
            self._weights = self._damping()
        shown, weights = min(SHOWN, len(self._ids)), self._weights[:, None]
        for probs in self._word_probs(rec, positions):
            weights = weights.to(probs.device)
            picks = torch.cat([largest(probs, shown)[1], largest(probs * weights, shown)[1]], -1)
            parts = (self._ids[picks], probs.gather(-1, picks), weights.expand_as(probs).gather(-1, picks))
            for column in zip(*(part.transpose(0, 1).tolist() for part in to_host(parts)), strict=True):
                cells = (set(zip(*cell, strict=True)) for cell in zip(*column, strict=True))
                yield [
                    [
                        Shown(
                            token, self._words[token], prob, weight, echoes.holds(token, self._words[token], position)
                        )
                        for token, prob, weight in sorted(cell, key=lambda word: (-word[1], word[0]))
                        if prob > 0  # never true of NaN
                    ]
                    for cell in cells
                ]
                position += 1

    def _word_probs(self, rec: Recording, positions: range) -> Iterator[Tensor]:
        for probs in self.lens.score_pieces(rec, self.layers, positions):
            self._ids = self._ids.to(probs.device)
            rows = probs.flatten(0, 1).index_select(1, self._ids)  # five times as fast on two axes
            yield rows.unflatten(0, probs.shape[:2]).float()

    def _damping(self) -> Tensor:
        """[layer, word]. It waits for the model, so it can't be a `cached_property`, whose lock all readers share."""
        prober, counts, n_prompts = self.lens.prober, torch.zeros(len(self.layers), len(self._ids)), 0
        chats = prober.binding.chat_template_owner is not None
        for text in neutral.SENTENCES:
            with suppress(PromptError):  # a context too short even for these
                x = [{"role": "user", "content": text}] if chats else text
                rec = prober.run(x, sites=[stream_site(layer).name for layer in self.layers])
                probs = torch.cat(list(self._word_probs(rec, turn_of(rec))), 1)
                top = largest(probs, min(2 * SHOWN, len(self._ids)))[1].flatten(1)
                counts, n_prompts = counts.to(top.device), n_prompts + 1
                counts += torch.zeros_like(counts).scatter(1, top, 1)
        share = (counts - 1).clamp(min=0) / max(1, n_prompts - 1)
        return (1 - share).square().clamp(min=_LEAST_WEIGHT)
