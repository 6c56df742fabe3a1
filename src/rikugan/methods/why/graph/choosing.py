"""Which parts and tokens become nodes. The strongest cells alone would be a heap of neurons at the last token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rikugan.views.why_schema import ScoredPart, WhyPart

_HEADS, _AGAINST = 0.3, 0.1
"""Their shares of the nodes."""
_MOST_IN_ONE_PLACE = 3
"""Of one MLP at one token, while other places have parts to give."""
_LEAST_CARRIED = 0.05
"""Of what the best head brings from other tokens."""
_LEAST_TOKEN_SHARE = 0.1
"""Of the strongest token's."""


def forward_order(part: WhyPart) -> tuple[int, bool, int, int]:
    return -1 if part.layer is None else part.layer, part.kind != "head", part.position, part.index or 0


def chosen_parts(
    culprits: Sequence[WhyPart],
    candidates: Sequence[ScoredPart],
    by_key: Mapping[WhyPart, Tensor],
    count: int,
    answered_at: Collection[int],
) -> list[WhyPart]:
    """In forward order: all the culprits, and others up to `count`. `by_key` has the heads' scores by token read."""
    ranked = sorted(candidates, key=lambda each: -abs(each.score))
    heads = [each.part for each in ranked if each.part.kind == "head" and each.score > 0]
    units = _spread(each.part for each in ranked if each.part.kind != "head" and each.score > 0)
    moved = {head: _moved(head, scores) for head, scores in by_key.items()}
    heads.sort(key=lambda head: -moved.get(head, 0.0))
    against = [each.part for each in ranked if each.score < 0]
    n_heads, n_against = round(count * _HEADS), round(count * _AGAINST)

    likely = _filled([*culprits, *units], max(len(culprits), count - n_heads - n_against))
    least = _LEAST_CARRIED * max(moved.values(), default=0.0)
    carriers = list(_carriers(likely, {head: by_key[head] for head in heads if head in by_key}, answered_at, least))
    quota = _filled(
        [*(part for part in culprits if part.kind == "head"), *carriers[: n_heads * 2 // 3], *heads], n_heads
    )
    wanted = [*culprits, *quota[: (n_heads + 1) // 2], *against[:n_against], *quota, *units, *heads, *against]
    return sorted(_filled(wanted, max(count, len(culprits))), key=forward_order)


def _filled(parts: Iterable[WhyPart], count: int) -> list[WhyPart]:
    return list(dict.fromkeys(parts))[:count]


def _spread(parts: Iterable[WhyPart]) -> list[WhyPart]:
    seen, rounds = Counter[tuple[int | None, int]](), {}
    for part in parts:
        rounds[part] = seen[part.layer, part.position] // _MOST_IN_ONE_PLACE
        seen[part.layer, part.position] += 1
    return sorted(rounds, key=lambda part: rounds[part])


def _moved(head: WhyPart, scores: Tensor) -> float:
    """What it brings from other tokens than its own. Position 0 gives every prompt the same."""
    return float(scores[1:].sum() - (scores[head.position] if head.position else 0))


def _carriers(
    parts: Sequence[WhyPart], by_key: Mapping[WhyPart, Tensor], answered_at: Collection[int], least: float
) -> Iterator[WhyPart]:
    """For each token that has parts, the later head that takes the most from it; and so on from that head's token."""
    served = set(answered_at)
    for part in parts:
        while part.position not in served:
            served.add(part.position)
            later = (head for head in by_key if forward_order(head)[:2] > forward_order(part)[:2])
            taken = {head: float(by_key[head][part.position]) for head in later if head.position != part.position}
            if taken and max(taken.values()) > least:
                part = max(taken, key=lambda head: taken[head])
                yield part


def chosen_tokens(token_scores: Tensor, effects: Tensor, unfed: Tensor, count: int) -> list[int]:
    """Positions: those that score highest, and those that feed the nodes most.

    Args:
        token_scores: [pos], along all paths.
        effects: [target, pos], along direct paths.
        unfed: [target], true where a token gives more than any other node does.
        count: Of the graph's parts.
    """
    chosen, most = set[int](), max(3, count // 5)
    for sizes in (token_scores.abs().index_fill(0, torch.tensor(0), 0), effects.abs().sum(0)):
        values, positions = sizes.topk(min(most, len(sizes)))
        chosen |= set(positions[values > _LEAST_TOKEN_SHARE * values[0]].tolist())
    chosen |= set(effects[unfed].abs().argmax(1).tolist())
    return sorted(at for at in chosen if effects[:, at].any())
