"""From a request of the Prune workspace to the library call that it means."""

from __future__ import annotations

from rikugan.core.call import Call, Reference, attribute, call, unpacked
from rikugan.server import corpora
from rikugan.server.common_messages import PlanSpec
from rikugan.server.prune.messages import Prune


def call_of(asked: Prune) -> Call:
    corpus, gone = corpora.reference_to(asked.corpus), asked.plan.drop or None
    if asked.task == "search":
        return call("p.prune.search", asked.count, corpus, without=gone)
    if asked.task == "damage":
        return call("p.prune.damage", corpus, without=gone)
    if asked.task in ("block_influence", "angular_distance"):
        return call(f"p.prune.{asked.task}", corpus)
    plan = plan_of(asked.plan)
    if asked.task != "export":
        return call("p.prune.evaluate", plan, corpus, quick=asked.task == "measure" or None)
    if asked.acts:
        chosen = {"step": "choose", "acts": [act.model_dump() for act in asked.acts]}
        parts = (attribute(plan, name) for name in ("drop", "corrections", "model"))
        plan = call("rk.PrunePlan", *parts, [chosen, unpacked(attribute(plan, "history"))])
    evaluation = Reference("evaluation", asked.model_dump_json(), "evaluation", call("p.prune.evaluate", plan, corpus))
    return call("p.prune.export", plan, Reference("folder", asked.folder, asked.folder), evaluation=evaluation)


def plan_of(spec: PlanSpec) -> Call | Reference:
    """A healed plan is a reference, since the server keeps it. Its id is the spec's JSON."""
    drop = sorted(spec.drop)
    if spec.heal is None or not drop:
        return call("rk.PrunePlan", drop)
    key = spec.model_copy(update={"drop": drop}).model_dump_json()
    return Reference("plan", key, "plan", call("p.prune.heal", drop, corpora.reference_to(spec.heal)))
