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
    if sampling.top_p is not None and sampling.top_p < 1:
        probs, order = scaled.softmax(-1).sort(descending=True, stable=True)
        scaled[order[probs.cumsum(-1) - probs >= sampling.top_p]] = -torch.inf
    uniform = torch.from_numpy(np.random.default_rng([sampling.seed % 2**64, position]).random(len(scaled)))
    return int((scaled - (-uniform.log()).log()).argmax())
