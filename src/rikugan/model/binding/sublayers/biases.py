"""Finding the rule behind the bias that a layer's kernel is handed, so that any part of it can be made again."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor

from rikugan.model.attention import ScoreBias, grid_buckets, widened
from rikugan.model.binding.tap import AttentionCall

_REACH = 4096
"""Distances are read this far each way. T5's buckets end at 128."""


class BiasFinder:
    """One layer may compute a bias that later layers are handed too."""

    def __init__(self, *, of_patches: bool) -> None:
        """`of_patches` says that the positions are an image's, and so the same in every pass."""
        self._of_patches = of_patches
        self._known: list[ScoreBias] = []

    def rule_for(self, call: AttentionCall) -> ScoreBias | None:
        """Of a call that starts at position 0 and has a bias. None if no rule of position gives that bias."""
        given, module = call.bias, call.module
        assert given is not None
        if getattr(module, "has_relative_attention_bias", False) and callable(compute := module.compute_bias):
            self._known.append(ScoreBias.from_row(compute(1, 2 * _REACH + 1, past_seen_tokens=_REACH)[0, :, 0]))
        queries, keys = (torch.arange(n, device=given.device) for n in given.shape[2:])
        found = widened(given[0])
        fits = (rule for rule in reversed(self._known) if torch.equal(rule.between(queries, keys).to(found), found))
        return next(fits, None) or (_on_a_grid(found) if self._of_patches else _alibi(call, given[0]))


def _on_a_grid(given: Tensor) -> ScoreBias | None:
    """`given` is [head, query, key], for a class token and then the patches row by row."""
    given, places = given.cpu(), torch.arange(given.shape[2])
    n_patches = len(places) - 1
    for rows in sorted(
        (n for n in range(1, n_patches + 1) if n_patches % n == 0), key=lambda n: abs(n * n - n_patches)
    ):
        buckets = grid_buckets(places, places, rows, n_patches // rows)
        table = given.new_zeros(len(given), int(buckets.max()) + 1)
        table[:, buckets] = given
        if torch.equal(table[:, buckets], given):
            return ScoreBias(table=table.tolist(), grid=[rows, n_patches // rows])
    return None


def _alibi(call: AttentionCall, given: Tensor) -> ScoreBias | None:
    """`given` is [head, query, key]. ALiBi rises by the same step from each key to the next, in every row."""
    steps = widened(given).diff(dim=2)
    seen = (given > torch.finfo(given.dtype).min / 2).all(0)
    steps = steps[:, seen[:, 1:] & seen[:, :-1]]
    slack = 8 * torch.finfo(given.dtype).eps
    if steps.shape[1] < 2 or not (steps > 0).all() or not torch.allclose(steps, steps[:, :1], rtol=slack, atol=0):
        return None
    return _as_rounded(call, len(given)) or ScoreBias(slopes=steps[:, 0].tolist())


def _as_rounded(call: AttentionCall, n_heads: int) -> ScoreBias | None:
    """Falcon multiplies slopes by positions in bfloat16 whatever its precision, which moves a score by tenths."""
    build = inspect.unwrap(type(call.module).forward).__globals__.get("build_alibi_tensor")
    if build is None:
        return None
    row, keys = build(torch.ones(1, _REACH, dtype=torch.long), n_heads, torch.float32), torch.arange(_REACH)
    rule = ScoreBias(slopes=row[:, 0, 1].tolist(), rounded_by_key=call.scale)
    return rule if torch.equal(rule.between(keys[:1], keys), row * call.scale) else None
