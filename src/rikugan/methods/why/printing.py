"""A why as text for a terminal: its sentences, and then its words, culprits and heads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from rikugan.core.text import printable, table, visible
from rikugan.views.why_schema import PartReading, ScoredPart, WhyPart, WhyQuestion, WhyReport

_TOKENS, _HEADS, _UNITS = 8, 6, 12
_BAR = 24


def as_text(
    report: WhyReport,
    culprits: Sequence[ScoredPart],
    readings: Mapping[WhyPart, PartReading] | None = None,
    layer_names: Sequence[str] = (),
) -> str:
    units = report.question.units
    blocks = ["\n".join([*report.sentences, *(f"Note: {notice.text}" for notice in report.notices)]), _tokens(report)]
    shown = culprits or report.neurons
    title = "Culprits, tested together" if culprits else "Strongest parts, not tested"
    more = f"\n  and {len(shown) - _UNITS} more" if len(shown) > _UNITS else ""
    blocks.append(_parts(f"{title} (score in {units})", shown[:_UNITS], report, readings or {}, layer_names) + more)
    blocks.append(
        _parts(f"Strongest heads, not tested (score in {units})", report.heads[:_HEADS], report, {}, layer_names)
    )
    return printable("\n\n".join(filter(None, blocks)))


def score_text(question: WhyQuestion, score: float) -> str:
    """A cosine is shared among so many parts that each has very little of it."""
    return f"{score:+.2f}" if question.target_ids or question.part else f"{score:+.4f}"


def _tokens(report: WhyReport) -> str:
    shares = report.token_shares
    chosen = sorted((at for at, share in enumerate(shares) if share), key=lambda at: -abs(shares[at]))[:_TOKENS]
    rows = [
        ["", str(at), visible(report.tokens[at]), f"{shares[at]:+.0%}", _bar(shares[at] / abs(shares[chosen[0]]))]
        for at in sorted(chosen)
    ]
    return "Input tokens (share of the scores)\n" + table(rows, numbers=(1, 3)) if rows else ""


def _bar(fraction: float) -> str:
    return ("+" if fraction > 0 else "-") * round(_BAR * abs(fraction))


def _parts(
    title: str,
    parts: Sequence[ScoredPart],
    report: WhyReport,
    readings: Mapping[WhyPart, PartReading],
    layer_names: Sequence[str],
) -> str:
    def named(part: WhyPart) -> str:
        return f"{part.name} ({layer_names[part.layer]})" if layer_names and part.layer is not None else part.name

    spelled = partial(score_text, report.question)
    rows = [
        ["", named(x.part), visible(report.tokens[x.part.position]), spelled(x.score), _meaning(readings.get(x.part))]
        for x in parts
    ]
    return f"{title}\n" + table(rows, numbers=(3,)) if rows else ""


def _meaning(reading: PartReading | None) -> str:
    return "" if reading is None else reading.caption
