"""Choosing the next token. The noise depends only on the seed and the position, so a branch draws what its parent drew.

token = argmax(logits / temperature + Gumbel noise), which is an exact draw from the softmax.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rikugan.model.attention import widened
from rikugan.recording.recipe import Sampling


def choose(logits: Tensor, sampling: Sampling, position: int) -> int:
    """The token for `position`, from logits [vocab]."""
    if sampling.temperature == 0:
        return int(widened(logits).numpy().argmax())
    scaled = (logits.double() - logits.max()) / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(sampling.top_k).values[-1], -torch.inf)
    uniform = torch.from_numpy(np.random.default_rng([sampling.seed % 2**64, position]).random(len(scaled)))
    noisy = scaled - (-uniform.log()).log()
    if sampling.top_p is None or sampling.top_p == 1:
        return int(noisy.argmax())
    return _best_in_nucleus(noisy, scaled.softmax(-1), sampling.top_p)


def _best_in_nucleus(noisy: Tensor, probs: Tensor, top_p: float) -> int:
    """Sorting a vocabulary takes as long as a GPU's whole pass. Most first draws lie in the nucleus, so test those.

    Among equally likely tokens, the lower id comes first.
    """
    while True:
        token = int(noisy.argmax())
        ahead = probs > probs[token]
        ahead[:token] |= probs[:token] == probs[token]
        if not (probs * ahead).sum() >= top_p:  # also for NaN, which the caller reports
            return token
        noisy = noisy.masked_fill(~ahead, -torch.inf)
