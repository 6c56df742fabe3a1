"""From a request to the library call that it means. Mistakes surface here, before the job joins the queue."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rikugan.core.edit import Edit
from rikugan.core.errors import PromptError
from rikugan.engine import runs
from rikugan.engine.edits.placing import place_all
from rikugan.methods import steering
from rikugan.methods.index.using import steering_plan
from rikugan.methods.lenses.thoughts import STRENGTH, Thought
from rikugan.model.inputs.messages import checked
from rikugan.model.inputs.prompts import Prompt, encode
from rikugan.recording.recording import Recording
from rikugan.server.common_messages import ChatMessage, EditSpec
from rikugan.server.features.service import INDEXED
from rikugan.server.messages import Branch, Chat, Control, Rerun, Rethink, Run, SteerUnit
from rikugan.server.models.held import HeldModel
from rikugan.server.uploads import ImageStore

GENERATED_BY_DEFAULT = 40


def edits_of(specs: Sequence[EditSpec]) -> list[Edit]:
    return [Edit.from_dict(spec.model_dump()) for spec in specs]


def prompt_of(job: Run) -> Any:
    if isinstance(job.prompt, str):
        return job.prompt
    return [item.as_dict() if isinstance(item, ChatMessage) else item for item in job.prompt]


def max_tokens_of(job: Run) -> int | None:
    """None for a plain run."""
    return job.max_tokens or (GENERATED_BY_DEFAULT if job.type == "generate" else None)


def prepare(
    held: HeldModel,
    job: Run | Rerun | Branch,
    parent: Recording | None,
    planned: list[Edit],
    images: ImageStore,
    cancel: threading.Event,
) -> Iterator[Recording]:
    """Each state of the new recording. The model isn't run for it until the first is asked for.

    `planned` are the edits of the job's plan, which go before its own.
    """
    prober, edits = held.prober, list(planned)
    for spec in job.edits:
        edits += [held.indexes.edit(prober, spec)] if spec.op == INDEXED else edits_of([spec])
    if isinstance(job, Run):
        prompt = prompt_of(job)
        if job.image is not None:
            prompt = Prompt(prompt, images.get(job.image), tiles=job.image.tiles)
        elif prober.binding.classifies:  # never let a client's text be taken for a path
            raise PromptError(f"{prober.shape.name} classifies images. Attach one first.")
        if (max_tokens := max_tokens_of(job)) is not None:
            sampling = (max_tokens, job.temperature, job.seed, job.stop_at_eos)
            return prober.stream(prompt, *sampling, edits, template_options=job.template_options, cancel=cancel)
        encoded = encode(prober.binding, prompt, template_options=job.template_options)
        place_all(edits, prober.shape, encoded, len(encoded.ids))
        return (runs.run(prober.binding, encoded, edits, None, cancel) for _ in range(1))
    assert parent is not None
    if isinstance(job, Branch):
        return prober.stream_branch(parent, job.at, edits, job.max_tokens, cancel=cancel)
    return (prober.rerun(parent, parent.edits[: job.keep] + edits, cancel=cancel) for _ in range(1))


def prepare_spoken(
    held: HeldModel,
    job: Chat | Rethink | SteerUnit | Control,
    parents: Sequence[Recording],
    planned: list[Edit],
    cancel: threading.Event,
) -> Iterator[Recording]:
    """`parents` are the recordings that the job names: for a control, the original first."""
    prober = held.prober
    if isinstance(job, Chat):
        messages = [message.as_dict() for message in job.messages]
        last = checked(messages)[-1]
        if last["role"] == "user" and not last["content"].strip():
            raise PromptError("The message is empty. Type something first.")
        return prober.stream_chat(
            messages,
            job.max_tokens,
            template_options=job.template_options,
            edits=planned,
            temperature=job.temperature,
            seed=job.seed,
            after=next(iter(parents), None),
            cancel=cancel,
        )
    if isinstance(job, Control):
        return steering.stream_control(prober, parents[0], parents[1], job.seed, job.max_tokens, cancel)
    if isinstance(job, SteerUnit):
        plan = steering_plan(held.indexes.get(prober, job.index), parents[0], job.unit, job.strength, job.position)
    else:
        thought = Thought(job.action, job.word, job.to, STRENGTH if job.strength is None else job.strength)
        plan = thought.plan(held.lenses.reader(job.lens).lens, parents[0], job.position)
    return steering.stream_changed(prober, parents[0], plan, job.max_tokens, cancel)
