"""The words that a change of the last stream promotes, and whether they stand out more than a random direction's do.

Read straight, nearly every direction favours rare tokens, whose rows of the unembedding are long or alike. So random
directions are read first. Their few largest patterns over the vocabulary are taken out of every reading, as is how
usual each word is, and a word's effect is then measured in its own standard deviations.

A reading's `standout` is the mean of its three largest such scores, standardised over the vocabulary. It is noise
unless that is five standard deviations above what other random directions reach.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once
from rikugan.engine.capture import capture
from rikugan.engine.forward import FINAL
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.lenses.words import word_starts
from rikugan.methods.sae.promotion import logit_effects, through_norm
from rikugan.methods.why.naming.keeping import Remembered
from rikugan.methods.why.naming.transport import ordinary_input
from rikugan.model.binding.binding import Binding

_FITTED_ON, _TESTED_ON = 256, 96
_MOST_PATTERNS = 16
_STRONGEST, _CANDIDATES, _SHOWN = 3, 16, 6
_READING_SIGMAS, _WORD_SIGMAS = 5, 2
_LEAST_SPREAD = 0.1
"""Among a handful of classes every direction has the same standout, and rounding must not decide."""
_RAREST = 0.03
"""The share of words that is left out, the least likely on ordinary text. Untrained tokens are among them."""
_FEWEST_WORDS = 100


class Worded(NamedTuple):
    words: list[str]
    """Empty if they are noise."""
    standout: float


@dataclass(frozen=True)
class WordScale:
    """Its tensors are on the unembedding's device."""

    ids: Tensor
    """[word]"""
    patterns: Tensor
    """[pattern, word], orthonormal."""
    spread: Tensor
    """[word]"""
    chance: tuple[float, float] = (0.0, 0.0)
    """The mean and the standard deviation of a random direction's standout."""

    @property
    def threshold(self) -> float:
        return self.chance[0] + _READING_SIGMAS * self.chance[1]

    def read(self, binding: Binding, changes: Tensor) -> list[Worded]:
        """Of changes [n, d_model] of the last block's output."""
        least, found = self.chance[0] + _WORD_SIGMAS * self.chance[1], []
        for scores, ids in zip(*(x.tolist() for x in to_host(self.strongest(binding, changes))), strict=True):
            standout = sum(scores[:_STRONGEST]) / len(scores[:_STRONGEST])
            clear = [token for score, token in zip(scores, ids, strict=True) if score > least]
            found.append(Worded(_spelt(binding, clear) if standout > self.threshold else [], standout))
        return found

    def strongest(self, binding: Binding, changes: Tensor) -> tuple[Tensor, Tensor]:
        """Scores and token ids, [n, candidate]."""
        pieces = []
        for some in changes.split(rows_at_once(binding.shape.vocab_size, self.ids.device)):
            scores = _without(self.patterns, _effects(binding, some, self.ids)) / self.spread
            scores = (scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True)
            pieces.append(scores.nan_to_num(0, 0, 0).topk(min(_CANDIDATES, len(self.ids))))
        return torch.cat([top.values for top in pieces]), self.ids[torch.cat([top.indices for top in pieces])]


def word_scale(binding: Binding, cancel: Cancel) -> WordScale:
    kept = Remembered(binding, "scale")
    found: WordScale = kept.get() or kept.put(_measured(binding, cancel))
    return found


def _measured(binding: Binding, cancel: Cancel) -> WordScale:
    width, generator = binding.shape.d_stream, torch.Generator().manual_seed(0)
    ids, usual = _words(binding, cancel)
    # Orthogonal directions estimate a length better than independent ones, and exactly if they span the stream.
    probes = torch.linalg.qr(torch.randn(width, min(width, _FITTED_ON), generator=generator))[0].T
    size = rows_at_once(binding.shape.vocab_size, ids.device)
    effects = torch.cat([_effects(binding, some, ids) for some in probes.split(size)])
    count = min(_MOST_PATTERNS, width // 32, len(ids) // 64)
    mixtures = torch.linalg.eigh((effects @ effects.T).cpu()).eigenvectors.flip(1)[:, :count].T
    patterns = torch.nn.functional.normalize(mixtures.to(effects) @ effects)
    if usual is not None:
        patterns = torch.cat([patterns, torch.nn.functional.normalize(_without(patterns, usual[None] - usual.mean()))])
    spread = _without(patterns, effects).norm(dim=0)
    scale = WordScale(ids, patterns, spread.clamp(min=spread.sort().values[len(ids) // 20]))
    random = scale.strongest(binding, torch.randn(_TESTED_ON, width, generator=generator))[0][:, :_STRONGEST]
    standouts = random.mean(1).cpu()
    return replace(scale, chance=(float(standouts.mean()), max(_LEAST_SPREAD, float(standouts.std()))))


def _words(binding: Binding, cancel: Cancel) -> tuple[Tensor, Tensor | None]:
    """The tokens that may name a part, and their logits on ordinary text. With few words or none, every output may."""
    shape = binding.shape
    device = binding.layer_device(shape.n_layers - 1)
    words = list(word_starts(binding.vocabulary, shape.vocab_size)) if binding.traits.gives_words else []
    if len(words) < _FEWEST_WORDS:
        return torch.arange(shape.vocab_size, device=device), None
    prompt = ordinary_input(binding)
    final = capture(binding, [prompt], [FINAL], cancel=cancel).values[FINAL]
    ids = torch.tensor(words, device=device)
    usual = logit_effects(
        binding, final[1 + shape.source_length(prompt.ids) :].float().mean(0, keepdim=True).to(device)
    )[0, ids]
    chosen = usual.argsort()[int(_RAREST * len(words)) :].sort().values
    return ids[chosen], usual[chosen]


def _effects(binding: Binding, changes: Tensor, ids: Tensor) -> Tensor:
    with binding.using():
        found = logit_effects(binding, through_norm(binding, binding.parts.final_norm, changes.to(ids.device)))
    found = found.index_select(1, ids)
    return found - found.mean(1, keepdim=True)


def _without(patterns: Tensor, effects: Tensor) -> Tensor:
    return effects - (effects @ patterns.T) @ patterns


def _spelt(binding: Binding, ids: list[int]) -> list[str]:
    """Each word once, in its strongest spelling. A class goes by the first of its names."""
    words: dict[str, str] = {}
    for label in map(binding.vocabulary.label, ids):
        word = (label.strip() or label) if binding.traits.gives_words else label.partition(", ")[0]
        words.setdefault(word.casefold(), word)
    return list(words.values())[:_SHOWN]
