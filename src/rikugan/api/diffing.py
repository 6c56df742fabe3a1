"""`rk.diff`: two models side by side."""

from __future__ import annotations

import os
from typing import Any

from rikugan.api.facade import Prober
from rikugan.api.loading import load
from rikugan.core.errors import ArgumentError
from rikugan.methods.diff.facade import ModelDiff
from rikugan.model import surgery


def diff(base: Any, tuned: Any = None) -> ModelDiff:
    """Set a model against what it was fine-tuned from.

    Args:
        base: A `Prober`, a model in memory, or a name for `rk.load`. Alone, one that has a PEFT adapter, which is then
            set against its base with one copy of the weights.
        tuned: The changed model, given likewise. A bare model takes the other's tokenizer.

    Returns:
        A `ModelDiff`, with `scan`, `weights`, `activations` and `undo`.

    Raises:
        ArgumentError: Their vocabularies or shapes differ, or they don't continue text.

    Example:
        >>> d = rk.diff(p, rk.load("gpt2"))
    """
    first = _prober(base, getattr(tuned, "processor", None))
    if tuned is None:
        return ModelDiff(_without_adapter(first), first)
    return ModelDiff(first, _prober(tuned, first.processor))


def _prober(given: Any, processor: Any) -> Prober:
    if isinstance(given, Prober):
        return given
    return load(given) if isinstance(given, str | os.PathLike) else Prober(given, processor)


def _without_adapter(adapted: Prober) -> Prober:
    """A model of its own that shares the weights, so that no pass has to switch the adapter."""
    if adapted.peft_model is None:
        raise ArgumentError(f"{adapted.shape.name} has no adapter. Name the model to compare it with.")
    if any(getattr(module, "merged", False) is True for module in adapted.model.modules()):
        raise ArgumentError("The adapter is merged into its base's weights. Call unmerge_adapter() first.")
    trained = {weight: weight.requires_grad for weight in adapted.model.parameters()}
    with adapted.binding.watch.lock:
        try:
            with adapted.peft_model.disable_adapter(), (binding := adapted.binding).using():
                model = surgery.without_layers(binding, range(binding.shape.n_layers), {})
        finally:
            for weight, wanted in trained.items():  # switching an adapter on again would make it trainable
                weight.requires_grad = wanted
    return Prober(model, adapted.processor)
