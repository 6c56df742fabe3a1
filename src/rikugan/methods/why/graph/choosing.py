"""Which parts and tokens become nodes. The strongest cells alone would be a heap of neurons at the last token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from rikugan.views.why_schema import ScoredPart, WhyPart

_HEADS, _AGAINST = 0.27, 0.1
"""Their shares of the nodes."""
_MOST_IN_ONE_PLACE = 3
"""Of one MLP at one token, while other places have parts to give."""
_LEAST_CARRIED = 0.05
"""Of what the best head brings from other tokens."""
_STRONG_TOKENS = 3
_STRONG_TOKEN_SHARE, _LEAST_TOKEN_SHARE = 0.25, 0.08
"""Of the strongest token's score."""


def forward_order(part: WhyPart) -> tuple[int, bool, int, int]:
    return -1 if part.layer is None else part.layer, part.kind != "head", part.position, part.index or 0


def chosen_parts(
    culprits: Sequence[WhyPart],
    candidates: Sequence[ScoredPart],
    by_key: Mapping[WhyPart, Tensor],
    token_scores: Tensor,
    count: int,
    answered_at: Collection[int],
    first: int,
) -> list[WhyPart]:
    """In forward order: `count` parts, or more if the culprits would leave no room for heads and for parts against.

    `by_key` has the heads' scores by the token that they read. Tokens before `first` are never shown.
    """
    moved = {head: _moved(head, scores, first) for head, scores in by_key.items()}
    scores = {each.part: moved.get(each.part, each.score) for each in candidates if each.part not in culprits}
    ranked = sorted(scores, key=lambda part: -abs(scores[part]))
    heads = [part for part in ranked if part.kind == "head" and scores[part] > 0]
    units = _spread(part for part in ranked if part.kind != "head" and scores[part] > 0)
    units = _filled([*units[: count // 4], *_at_strong_tokens(units, culprits, token_scores), *units], len(units))
    against = [part for part in ranked if scores[part] < 0]
    own_heads = [part for part in culprits if part.kind == "head"]
    n_heads, n_against = max(0, round(count * _HEADS) - len(own_heads)), round(count * _AGAINST)

    carried = _filled([*culprits, *units], max(len(culprits), count - n_heads - n_against))
    least = _LEAST_CARRIED * max(moved.values(), default=0.0)
    carriers = _carriers(carried, {x: by_key[x] for x in (*own_heads, *heads) if x in by_key}, answered_at, least)
    kept = _filled([*_filled((x for x in carriers if x not in culprits), n_heads * 2 // 3), *heads], n_heads)
    needed = [*culprits, *kept, *against[:n_against]]
    return sorted(_filled([*needed, *units, *heads, *against], max(count, len(needed))), key=forward_order)


def _filled(parts: Iterable[WhyPart], count: int) -> list[WhyPart]:
    return list(dict.fromkeys(parts))[:count]


def _spread(parts: Iterable[WhyPart]) -> list[WhyPart]:
    seen, rounds = Counter[tuple[int | None, int]](), {}
    for part in parts:
        rounds[part] = seen[part.layer, part.position] // _MOST_IN_ONE_PLACE
        seen[part.layer, part.position] += 1
    return sorted(rounds, key=lambda part: rounds[part])


def _at_strong_tokens(units: Sequence[WhyPart], culprits: Sequence[WhyPart], scores: Tensor) -> Iterator[WhyPart]:
    """For each, its best part and its earliest. Much of a token's score passes through its own first MLPs."""
    for position in _strongest(scores, _STRONG_TOKENS, _STRONG_TOKEN_SHARE * float(scores.max())):
        if own := [part for part in (*culprits, *units) if part.position == position and part.kind != "head"]:
            yield from (part for part in (own[0], min(own, key=lambda x: x.layer or 0)) if part not in culprits)


def _strongest(sizes: Tensor, most: int, least: float) -> list[int]:
    values, positions = sizes.topk(min(most, len(sizes)))
    return list(positions[values > max(least, 0)].tolist())


def _moved(head: WhyPart, scores: Tensor, first: int) -> float:
    """What it brings from other tokens than its own. Those before `first` give every prompt the same."""
    return float(scores[first:].sum() - (scores[head.position] if head.position >= first else 0))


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
        token_scores: [pos], along all paths, with zero at a token that is never shown.
        effects: [target, pos], along direct paths.
        unfed: [target], true where the strongest token must be shown.
        count: Of the graph's parts.
    """
    most, least = max(3, count // 5), _LEAST_TOKEN_SHARE * float(token_scores.abs().max())
    chosen = {at for sizes in (token_scores.abs(), effects.abs().sum(0)) for at in _strongest(sizes, most, least)}
    chosen |= set(effects[unfed].abs().argmax(1).tolist())
    return sorted(at for at in chosen if effects[:, at].any())
