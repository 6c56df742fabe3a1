"""From a request for a why to the library calls that it means. The server runs them, and the script prints them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from rikugan.core.call import Call, Reference, attribute, call
from rikugan.methods.why.result import Why
from rikugan.server.explore.requests import recording
from rikugan.server.why.messages import AskWhy
from rikugan.server.why.scaling import dictionaries_of, part_of
from rikugan.views.why_schema import UNNAMED_EMBEDDINGS, WhyStage

STAGES: tuple[WhyStage, ...] = get_args(WhyStage)


def steps_of(asked: AskWhy) -> Iterator[tuple[WhyStage, Call]]:
    """Each call with the stage that it belongs to. All but the first are methods of what the one before returned."""
    for stage, step in _steps(asked):
        if STAGES.index(stage) <= STAGES.index(asked.until):
            yield stage, step


def after(step: Call, earlier: Call | Reference | None) -> Call:
    """A step as a method of `earlier`. The first step stands alone."""
    return step if step.on is None else replace(step, on=earlier)


def question_of(why: Why) -> AskWhy:
    """The request for the same why, but for the id of its recording."""
    asked = why.question
    return AskWhy(
        recording="unknown",
        position=asked.position,
        target=asked.target_ids or (None if asked.target in UNNAMED_EMBEDDINGS else asked.target),
        against=asked.against_ids,
        part=asked.part,
        proof_by="head" if any(part.kind == "head" for part in why.culprits) else "neuron",
    )


def _steps(asked: AskWhy) -> Iterator[tuple[WhyStage, Call]]:
    target = asked.target if asked.like is None else attribute(recording(asked.like), "embedding")
    question = {"target": target, "against": asked.against, "position": asked.position}
    first = call(
        "p.why", recording(asked.recording), **question, prove=False, dictionaries=dictionaries_of(asked.dictionaries)
    )
    yield "scores", first
    if asked.part is not None:
        yield "scores", first.then("of", part_of(asked.part), prove=False)
    yield "proof", first.then("prove", parts="heads" if asked.proof_by == "head" else None)
    yield "graph", first.then("graph", nodes=asked.nodes)
    yield "names", first.then("named")
