"""The example that a model opens on, and how much of its why is worked out unasked."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import NamedTuple

from rikugan.api import Prober
from rikugan.core.errors import PromptError
from rikugan.model.inputs import captions
from rikugan.model.inputs.images import sample_image
from rikugan.model.inputs.vision import blank_image
from rikugan.recording.recording import Recording
from rikugan.views.why_schema import WhyStage

PROMPTS = ("The Eiffel Tower is located in the city of", "The Louvre is in central")
"""The first is the plain example. To be explained, it is the first of them that the model answers well."""
TRANSLATION = "translate English to German: The house is wonderful."
"""For an encoder-decoder, which continues no text."""
_MASKED = "The Eiffel Tower is located in the city of {mask}."
_BY_OUTPUT = {
    "class": "The film was slow at first, but the ending was wonderful.",
    "token_class": "Marie Curie moved from Warsaw to Paris.",
    "embedding": "A dog is running through the park.",
}
_LIKE = "A puppy plays outside."
"""What the example's embedding is compared with."""
_CAPTION = "a red ball on the grass"
"""The same for the example image, where the model has a text tower."""
_ANSWER, _LEAST_PROB = "Paris", 0.2
_MOST_SECONDS: dict[WhyStage, float] = {"names": 3, "scores": 10}
"""Of one forward pass. The whole why takes some fifty, and its scores three."""


class OpeningExample(NamedTuple):
    recording: Recording
    until: WhyStage | None = None
    """The last stage of its why. None if it gets none."""
    target: str | None = None


def mask_of(prober: Prober) -> str | None:
    mask, vocabulary = prober.shape.mask_id, prober.binding.vocabulary
    return None if mask is None or vocabulary.tokenizer is None else vocabulary.label(mask).strip()


def opening_example(prober: Prober, *, explained: bool) -> OpeningExample:
    started = time.monotonic()
    rec = _translation(prober) or _first_run(prober)
    seconds = time.monotonic() - started
    until = next((stage for stage, most in _MOST_SECONDS.items() if explained and seconds <= most), None)
    traits = prober.shape.traits
    if until == "names" and traits.causal and not _reads_well(rec):
        rec = _other_run(prober) or rec
    return OpeningExample(rec, until, _compared_with(prober))


def _compared_with(prober: Prober) -> str | None:
    binding = prober.binding
    if binding.spec.compares is not None:
        with suppress(PromptError):  # no tokenizer, or a tiny context
            captions.embedded(binding, [_CAPTION])
            return _CAPTION
    compares = binding.traits.output == "embedding" and binding.traits.reads_text
    return _LIKE if compares and binding.vocabulary.tokenizer is not None else None


def _first_prompt(prober: Prober) -> str:
    if (mask := mask_of(prober)) is not None and prober.shape.traits.output == "token":
        return _MASKED.format(mask=mask)
    return _BY_OUTPUT.get(prober.shape.traits.output, PROMPTS[0])


def _first_run(prober: Prober) -> Recording:
    reads_text = prober.shape.traits.reads_text
    try:
        return prober.run(_first_prompt(prober) if reads_text else sample_image())
    except PromptError:  # no processor, or a tiny context
        return prober.run([0, 1] if reads_text else {"pixel_values": blank_image(prober.binding.config)})


def _translation(prober: Prober) -> Recording | None:
    with suppress(PromptError):
        return prober.generate(TRANSLATION, 2, stop_at_eos=False) if prober.shape.stacks else None
    return None


def _other_run(prober: Prober) -> Recording | None:
    try:
        return next(filter(_reads_well, map(prober.run, PROMPTS[1:])), None)
    except PromptError:
        return None


def _reads_well(rec: Recording) -> bool:
    best = rec.predictions()[0]
    return best.token.strip() == _ANSWER and best.prob >= _LEAST_PROB
