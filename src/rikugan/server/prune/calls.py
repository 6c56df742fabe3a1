"""From a request of the Prune workspace to the library call that it means."""

from __future__ import annotations

from typing import Any

from rikugan.core.call import Call, Reference, attribute, call, unpacked
from rikugan.methods.registry.requests import RequestInputs, scoring_arguments
from rikugan.model.specs.tasks import Output
from rikugan.server import corpora
from rikugan.server.common_messages import PlanSpec
from rikugan.server.prune.messages import DistillSpec, Prune


def call_of(asked: Prune, output: Output = "next_token") -> Call:
    corpus, gone = corpora.reference_to(asked.corpus), asked.plan.drop or None
    if asked.task == "search":
        return call("p.prune.search", asked.count, corpus, without=gone)
    if asked.task == "damage":
        return call("p.prune.damage", corpus, without=gone)
    if asked.task in ("block_influence", "angular_distance"):
        return call(f"p.prune.{asked.task}", corpus)
    plan = _pruned(asked)
    if asked.task == "pairs":
        inputs = RequestInputs([pair.as_pair() for pair in asked.pairs], asked.metric, output=output)
        return call("p.prune.evaluate_pairs", plan, *scoring_arguments(inputs))
    if asked.task != "export":
        return call("p.prune.evaluate", plan, corpus, quick=asked.task != "evaluate" or None)
    evaluation = Reference("evaluation", asked.model_dump_json(), "evaluation", call("p.prune.evaluate", plan, corpus))
    return call("p.prune.export", plan, Reference("folder", asked.folder, asked.folder), evaluation=evaluation)


def _pruned(asked: Prune) -> Call | Reference:
    """The plan, or its distillation. That is a reference, since the server keeps it; its id is the request's JSON."""
    plan = plan_of(asked.plan)
    if asked.acts:
        chosen = {"step": "choose", "acts": [act.model_dump() for act in asked.acts]}
        parts = (attribute(plan, name) for name in ("drop", "corrections", "model"))
        plan = call("rk.PrunePlan", *parts, [chosen, unpacked(attribute(plan, "history"))])
    if asked.distill is None:
        return plan
    key = asked.model_dump_json(include={"type", "task", "plan", "distill", "acts"})
    return Reference("distilled", key, "distilled", distilling(plan, asked.distill))


def distilling(plan: Any, spec: DistillSpec) -> Call:
    """A file is read as far as the budget goes, however short its windows are."""
    windows = spec.tokens // spec.window + 1 if spec.source == corpora.SAMPLED else None
    return call("p.prune.distill", plan, corpora.reference_with(spec, windows), tokens=spec.tokens)


def plan_of(spec: PlanSpec) -> Call | Reference:
    """A healed plan is a reference, since the server keeps it. Its id is the spec's JSON."""
    drop = sorted(spec.drop)
    if spec.heal is None or not drop:
        return call("rk.PrunePlan", drop)
    key = spec.model_copy(update={"drop": drop}).model_dump_json()
    return Reference("plan", key, "plan", call("p.prune.heal", drop, corpora.reference_to(spec.heal)))
