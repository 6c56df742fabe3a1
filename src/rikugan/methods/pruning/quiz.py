"""What a window asks of a model: each next token, or of a masked language model, every seventh token under a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.whole import why_no_loss
from rikugan.model.inputs.framing import closing

_MASK_EVERY = 7
"""About the 15% that such models are trained with."""


class Quiz(NamedTuple):
    ids: tuple[int, ...]
    """What is fed."""
    positions: range
    answers: tuple[int, ...]
    """One for each of those positions."""


def quiz_of(binding: Binding, window: Sequence[int]) -> Quiz:
    if reason := why_no_loss(binding):
        raise UnsupportedModelError(f"The damage to {binding.shape.name} can't be measured: {reason}.")
    if (mask := binding.shape.mask_id) is None:
        return Quiz(tuple(window), range(len(window) - 1), tuple(window[1:]))
    stop = len(window) - len(closing(binding))
    positions = range(min(_MASK_EVERY // 2 + 1, stop // 2), stop, _MASK_EVERY)
    ids = tuple(mask if position in positions else token for position, token in enumerate(window))
    return Quiz(ids, positions, tuple(window[position] for position in positions))
