"""Run, generate, branch and rerun. Each checks and sizes its work at once, and only then touches the model."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from rikugan.core.edit import Edit
from rikugan.core.errors import (
    ArgumentError,
    CancelledError,
    EditError,
    NumericalError,
    PromptError,
    RikuganWarning,
    whole_number,
)
from rikugan.engine.edits.placing import place_all
from rikugan.engine.feeding import Feeder
from rikugan.engine.sampling import choose
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import TURN, Encoded
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Recipe, Sampling, StopReason
from rikugan.recording.recording import Recording

Edits = Edit | Iterable[Edit] | None
Growing = Callable[[Sequence[int]], Edits]
"""Edits that are known only as tokens come: given the tokens about to be fed, the edits of all those positions."""
Cancel = threading.Event | None


def run(
    binding: Binding,
    prompt: Encoded,
    edits: Edits,
    sites: tuple[str, ...] | None,
    cancel: Cancel = None,
    *,
    lean: bool | None = None,
) -> Recording:
    length = len(prompt.ids)
    recipe = replace(recipe_of(binding, prompt, edits, sites, length), lean=lean)
    return Feeder(binding, recipe, length, cancel=cancel).record()


def generate(
    binding: Binding,
    prompt: Encoded,
    sampling: Sampling,
    edits: Edits,
    sites: tuple[str, ...] | None,
    cancel: Cancel = None,
    after: Recording | None = None,
    *,
    lean: bool | None = None,
) -> Iterator[Recording]:
    """The recording after each new token. The last one has a `stop_reason`. It shares what it can with `after`."""
    horizon = horizon_of(binding, prompt.ids, sampling.max_tokens)
    recipe = replace(recipe_of(binding, prompt, edits, sites, horizon), sampling=sampling, lean=lean)
    return _sample(Feeder(binding, recipe, horizon, cancel=cancel), sampling, after, comparable=False)


def branch(
    binding: Binding, parent: Recording, at: int, sampling: Sampling, edits: Edits | Growing, cancel: Cancel = None
) -> Iterator[Recording]:
    """As `generate` on the parent's first `at` tokens, with its edits and then these."""
    old = parent.recipe
    if not 1 <= whole_number(at, "at") <= len(old.token_ids):
        raise ArgumentError(
            f"A branch at {at} is outside the recording. Keep from 1 to {len(old.token_ids)} of its tokens."
        )
    if at <= (n_source := binding.shape.source_length(old.token_ids)):
        raise ArgumentError(
            f"A branch at {at} cuts into the source. Keep at least {n_source + 1} tokens, up to the decoder's first."
        )
    horizon = horizon_of(binding, old.token_ids[:at], sampling.max_tokens)
    if old.media is not None and at < old.media.end:
        raise ArgumentError(f"A branch at {at} cuts into the image. Keep at least {old.media.end} tokens.")
    prompt = Encoded(old.token_ids[:at], old.spans, old.bos, old.media)

    def placed(ids: Sequence[int]) -> tuple[Edit, ...]:
        return place_all(edits(ids) if callable(edits) else edits, binding.shape, prompt, horizon)

    recipe = replace(
        old,
        token_ids=prompt.ids,
        prompt_length=int(at),
        spans={TURN: tuple(range(old.prompt_length))} | old.spans,  # where the reply began
        passes=old.passes_to(int(at)),
        edits=old.edits + (() if callable(edits) else placed(prompt.ids)),
        sampling=sampling,
        stop_reason=None,
    )
    feeder = Feeder(binding, recipe, horizon, inherited=len(old.edits), cancel=cancel)
    return _sample(feeder, sampling, parent, placed if callable(edits) else None)


def rerun(
    binding: Binding, old: Recipe, edits: Edits, parent: Recording | None = None, cancel: Cancel = None
) -> Recording:
    """The same tokens and frames with `edits` in place of the recipe's own. None keeps them."""
    prompt = Encoded(old.token_ids[: old.prompt_length], old.spans, old.bos, old.media)
    listed = list(old.edits if edits is None else [edits] if isinstance(edits, Edit) else edits)
    placed: tuple[Edit, ...] = ()
    for edit in listed:
        known = next((each for each in old.edits if each == edit), None)
        placed += place_all([edit], binding.shape, prompt, old.n_positions) if known is None else (known,)
    inherited = next((index for index, edit in enumerate(placed) if edit not in old.edits), len(placed))
    return Feeder(binding, replace(old, edits=placed), old.n_positions, inherited=inherited, cancel=cancel).record(
        parent
    )


def horizon_of(binding: Binding, ids: Sequence[int], max_tokens: int) -> int:
    """The most positions that a generation will feed."""
    limit, prompt_length = binding.shape.most_tokens(ids), len(ids)
    if not binding.traits.generates:
        raise ArgumentError(f"{binding.shape.name} is {binding.traits.noun}, so it can't generate or branch. Use run.")
    if limit is not None and prompt_length >= limit:
        raise PromptError(
            f"The prompt has {prompt_length} tokens, and {binding.shape.name} holds at most {limit}, "
            "so there is no room to generate.",
            too_long=True,
        )
    bounds = (prompt_length + max_tokens - 1, limit and limit - 1, binding.stable_length(prompt_length))
    return min(bound for bound in bounds if bound)


def stop_notice(shape: ModelShape, recipe: Recipe) -> str | None:
    """What to tell the user when a generation was cut short by the model's limits."""
    added = f"Generation stopped after {len(recipe.token_ids) - recipe.prompt_length} new tokens"
    if recipe.stop_reason == "context":
        return f"{added}: {shape.name} holds at most {shape.context_length} tokens."
    if recipe.stop_reason == "rotation":
        return (
            f"{added}: past {recipe.n_positions} positions this model rotates all earlier ones differently, so the "
            f"recording would no longer be true. Branch at {len(recipe.token_ids)} to go on in a new one."
        )
    return None


def last(stream: Iterator[Recording]) -> Recording:
    """Run a generation to its end, and warn if the model's limits cut it short."""
    for recording in stream:
        if recording.stop_reason is not None:
            if notice := stop_notice(recording.shape, recording.recipe):
                warnings.warn(notice, RikuganWarning, stacklevel=3)
            return recording
    raise AssertionError("a generation always ends with a stop reason")


def recipe_of(binding: Binding, prompt: Encoded, edits: Edits, sites: tuple[str, ...] | None, horizon: int) -> Recipe:
    length, placed = len(prompt.ids), place_all(edits, binding.shape, prompt, horizon)
    return Recipe(
        prompt.ids, length, (length,), placed, spans=prompt.spans, bos=prompt.bos, sites=sites, media=prompt.media
    )


def _sample(
    feeder: Feeder,
    sampling: Sampling,
    parent: Recording | None,
    growing: Callable[[Sequence[int]], tuple[Edit, ...]] | None = None,
    *,
    comparable: bool = True,
) -> Iterator[Recording]:
    if growing is not None:
        feeder.revise(growing(feeder.ids))
    feeder.catch_up(parent, comparable=comparable)
    while not (reason := add_token(feeder, sampling)):
        yield feeder.snapshot()
        fired = feeder.recipe
        try:
            if growing is not None:
                feeder.revise(growing(feeder.ids))
            feeder.feed(len(feeder.ids))
        except CancelledError:
            feeder.recipe = fired
            yield feeder.finish(stop_reason="cancelled")
            return
    yield finished(feeder, reason)


def add_token(feeder: Feeder, sampling: Sampling) -> StopReason | None:
    """Choose the next token, and say whether the generation ends with it."""
    token = choose(feeder.logits, sampling, len(feeder.ids))  # a NaN wins any argmax, so one value tells
    if not math.isfinite(feeder.logits[token]) or (sampling.temperature and feeder.non_finite()):
        raise NumericalError(feeder.non_finite())
    feeder.ids.append(token)
    return _stop_reason(feeder, sampling)


def finished(feeder: Feeder, reason: StopReason) -> Recording:
    recording = feeder.finish(stop_reason=reason)
    try:
        feeder.require_edits_fired()
    except EditError as error:
        error.recording = recording
        raise
    return recording


def _stop_reason(feeder: Feeder, sampling: Sampling) -> StopReason | None:
    length = len(feeder.ids)
    if feeder.ids[-1] in sampling.stop_ids:
        return "stop_token"
    if length - feeder.recipe.prompt_length >= sampling.max_tokens:
        return "max_tokens"
    if length == feeder.binding.shape.most_tokens(feeder.ids):
        return "context"
    return "rotation" if feeder.n_fed == feeder.binding.stable_length(feeder.n_fed) else None
