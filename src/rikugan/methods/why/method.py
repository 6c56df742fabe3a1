"""Why's entry in the registry, through which `rikugan probe`, REST and Probe's form reach it."""

from __future__ import annotations

from typing import Any

from rikugan.core import metrics
from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Report
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import MethodOptions
from rikugan.methods.why.asking import explain
from rikugan.methods.why.subject import subject_of


@register_method(
    "why",
    title="Why",
    question="Which words, heads and neurons made it say that?",
    returns="`token` [pos], `head` [layer, pos, head] and `neuron` [layer, pos, neuron], with the proof.",
    group="Causal",
    path="causal.why",
    reads="prompt",
    answer="optional",
)
class WhyOptions(MethodOptions):
    """`p.why`, with its target and its rival given as a metric.

    Example:
        >>> p.causal.why(prove=False).run("The Eiffel Tower is in", rk.LogitDiff(" Paris", " London"))["token"]
    """

    prove: bool = True
    """Find the fewest parts whose removal makes the answer ten times less likely."""

    def run(self, p: Runner, x: Any, metric: Any, progress: Report, cancel: Cancel) -> ProbeResult:
        subject = subject_of(p.binding, x, *_answers(metric), None)
        return explain(subject, prove=self.prove, progress=progress, cancel=cancel)


def _answers(metric: Any) -> tuple[Any, Any]:
    match metric:
        case None:
            return None, None
        case metrics.Similarity(other):
            return other, None
        case metrics.LogProb(answer) | metrics.LogOdds(answer) | metrics.ClassScore(answer):
            return answer, None
        case metrics.LogitDiff(str() | int() as answer, str() | int() as rival):
            return answer, rival
    raise ArgumentError("A why is about one answer, or one against one other, so it can't use this metric.")
