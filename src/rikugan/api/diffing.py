"""`rk.diff`: two models side by side."""

from __future__ import annotations

import os
from typing import Any

from rikugan.api.facade import Prober
from rikugan.api.loading import load
from rikugan.methods.diff.facade import ModelDiff


def diff(base: Any, tuned: Any = None) -> ModelDiff:
    """Set a model against what it was fine-tuned from.

    Args:
        base: A `Prober`, a model in memory, or a name for `rk.load`. Alone, one that has a PEFT adapter, which is then
            set against its base with one copy of the weights.
        tuned: The changed model, given likewise. A bare model takes the other's tokenizer.

    Returns:
        A `ModelDiff`, with `scan`, `at`, `weights`, `activations`, `locate` and `undo`.

    Raises:
        ArgumentError: Their shapes differ, or their vocabularies by more than added tokens; or they don't continue
            text.

    Example:
        >>> d = rk.diff(p, rk.load("gpt2"))
    """
    first = _prober(base, getattr(tuned, "processor", None))
    return ModelDiff(first, None if tuned is None else _prober(tuned, first.processor))


def _prober(given: Any, processor: Any) -> Prober:
    if isinstance(given, Prober):
        return given
    return load(given) if isinstance(given, str | os.PathLike) else Prober(given, processor)
