"""Finding the rule behind the bias that a layer's kernel is handed, so that any part of it can be made again."""

from __future__ import annotations

import torch

from rikugan.model.attention import ScoreBias, widened
from rikugan.model.binding.tap import AttentionCall

_REACH = 4096
"""Distances are read this far each way. T5's buckets end at 128."""


class BiasFinder:
    """One layer may compute a bias that later layers are handed too."""

    def __init__(self) -> None:
        self._known: list[ScoreBias] = []

    def rule_for(self, call: AttentionCall) -> ScoreBias | None:
        """Of a call that starts at position 0 and has a bias. None if no rule of distance gives that bias."""
        given, module = call.bias, call.module
        assert given is not None
        if getattr(module, "has_relative_attention_bias", False) and callable(compute := module.compute_bias):
            self._known.append(ScoreBias.from_row(compute(1, 2 * _REACH + 1, past_seen_tokens=_REACH)[0, :, 0]))
        queries, keys = (torch.arange(n, device=given.device) for n in given.shape[2:])
        found = widened(given[0])
        fits = (rule for rule in reversed(self._known) if torch.equal(rule.between(queries, keys).to(found), found))
        return next(fits, None)
