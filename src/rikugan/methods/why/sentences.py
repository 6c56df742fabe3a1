"""A why in a few plain sentences. They claim a cause only where the real model was run without it."""

from __future__ import annotations

from rikugan.views.why_schema import WhyReport


def sentences(report: WhyReport) -> list[str]:
    question = report.question
    return [f"The model gives {question.target!r} {question.prob:.0%}."]
