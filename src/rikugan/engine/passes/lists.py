"""Run and generate for a list of prompts. Each row of a batch becomes a recording of its own."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from rikugan.core.errors import CancelledError, EditError, NumericalError, PromptError, RikuganWarning, text_of
from rikugan.core.memory import halving
from rikugan.engine import runs, storage
from rikugan.engine.feeding import Feeder, begin_together
from rikugan.engine.passes.batching import Planned, batches
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

Made = dict[int, Recording]
"""By the prompt's number."""


def run(
    binding: Binding,
    prompts: Sequence[Encoded],
    edits: Edits,
    sites: tuple[str, ...] | None,
    cancel: Cancel = None,
    *,
    lean: bool | None = None,
) -> list[Recording]:
    def work(batch: Sequence[Planned]) -> Made:
        made = {}
        for number, feeder in _begun(binding, batch, cancel).items():
            with _naming(number):
                made[number] = feeder.conclude()
        return made

    planned = _planned(binding, prompts, [None] * len(prompts), edits, sites, lean)
    return _in_order(work, list(batches(binding, planned)))


def generate(
    binding: Binding,
    prompts: Sequence[Encoded],
    samplings: Sequence[Sampling],
    edits: Edits,
    sites: tuple[str, ...] | None,
    cancel: Cancel = None,
    after: Recording | None = None,
    *,
    lean: bool | None = None,
) -> list[Recording]:
    """With `after`, each prompt goes on from that cache alone."""

    def work(batch: Sequence[Planned]) -> Made:
        return _generated(_begun(binding, batch, cancel, after), samplings)

    planned = _planned(binding, prompts, samplings, edits, sites, lean)
    made = _in_order(work, list(batches(binding, planned)) if after is None else [[each] for each in planned])
    for number, recording in enumerate(made):
        if notice := runs.stop_notice(recording.shape, recording.recipe):
            warnings.warn(f"Input {number}: {notice}", RikuganWarning, stacklevel=3)
    return made


def _planned(
    binding: Binding,
    prompts: Sequence[Encoded],
    samplings: Sequence[Sampling | None],
    edits: Edits,
    sites: tuple[str, ...] | None,
    lean: bool | None,
) -> list[Planned]:
    """Every prompt is checked before any is fed. The list is sized as a whole, since all of it is kept."""
    planned = []
    for number, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
        with _naming(number):
            length = len(prompt.ids)
            horizon = length if sampling is None else runs.horizon_of(binding, prompt.ids, sampling.max_tokens)
            recipe = replace(runs.recipe_of(binding, prompt, edits, sites, horizon), sampling=sampling, lean=lean)
        planned.append(Planned(number, recipe, horizon))
    if storage.plan(binding, planned[0].recipe, sum(each.horizon for each in planned), [])[1]:
        return [each._replace(recipe=replace(each.recipe, lean=True)) for each in planned]
    return planned


def _in_order(work: Callable[[Sequence[Planned]], Made], grouped: Sequence[Sequence[Planned]]) -> list[Recording]:
    def cost(batch: Sequence[Planned]) -> int:
        return len(batch) * batch[0].horizon

    made = {number: recording for found in halving(work, grouped, cost) for number, recording in found.items()}
    return [made[number] for number in sorted(made)]


def _begun(
    binding: Binding, batch: Sequence[Planned], cancel: Cancel, after: Recording | None = None
) -> dict[int, Feeder]:
    """With their prompts fed."""
    binding = binding.latest(read=True) if batch[0].recipe.lean else binding
    with binding.watch.alone() if batch[0].recipe.lean else nullcontext():  # or each row would read the weights
        feeders = {each.number: Feeder(binding, each.recipe, each.horizon, cancel=cancel) for each in batch}
    if len(batch) == 1:
        feeders[batch[0].number].catch_up(after, comparable=False)
    else:
        begin_together(list(feeders.values()))
    return feeders


def _generated(going: dict[int, Feeder], samplings: Sequence[Sampling]) -> Made:
    """A row that has stopped keeps its place in the batch, so that the others' passes keep their shape."""
    made = {}
    while True:
        for number, feeder in list(going.items()):
            with _naming(number):
                if reason := runs.add_token(feeder, samplings[number]):
                    made[number] = runs.finished(going.pop(number), reason)
        if not going:
            return made
        first, *others = going.values()
        try:
            first.feed(len(first.ids), others)
        except CancelledError:
            return made | {number: feeder.finish(stop_reason="cancelled") for number, feeder in going.items()}


@contextmanager
def _naming(number: int) -> Iterator[None]:
    """Say which input an error is about."""
    try:
        yield
    except (EditError, NumericalError, PromptError) as error:
        error.args = (f"Input {number}: " + text_of(error),)
        raise
