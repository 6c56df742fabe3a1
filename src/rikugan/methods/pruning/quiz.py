"""What a window asks of a model: each next token, or of a masked language model, every seventh token under a mask.

An encoder-decoder is asked for the output that its document gives, or else for what it writes itself from that source.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.progress import stop_if_cancelled
from rikugan.engine import runs
from rikugan.methods.layers import stream_site
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.whole import why_no_loss
from rikugan.model.inputs.framing import closing
from rikugan.model.inputs.prompts import Encoded, encode
from rikugan.recording.recipe import Sampling

_MOST_WRITTEN = 32
_MASK_EVERY = 7
"""About the 15% that such models are trained with."""


class Quiz(NamedTuple):
    ids: tuple[int, ...]
    """What is fed."""
    positions: range
    answers: tuple[int, ...]
    """One for each of those positions."""


def quiz_of(binding: Binding, window: Sequence[int], cancel: runs.Cancel = None) -> Quiz:
    if reason := why_no_loss(binding):
        raise UnsupportedModelError(f"The damage to {binding.shape.name} can't be measured: {reason}.")
    if binding.stacks is not None:
        return _of_output(binding, binding.stacks.source_length(window), tuple(window), cancel)
    if (mask := binding.shape.mask_id) is None:
        return Quiz(tuple(window), range(len(window) - 1), tuple(window[1:]))
    stop = len(window) - len(closing(binding))
    positions = range(min(_MASK_EVERY // 2 + 1, stop // 2), stop, _MASK_EVERY)
    ids = tuple(mask if position in positions else token for position, token in enumerate(window))
    return Quiz(ids, positions, tuple(window[position] for position in positions))


def _of_output(binding: Binding, n_source: int, ids: tuple[int, ...], cancel: runs.Cancel) -> Quiz:
    """A window of plain text has the source again as its output, and copying is not what the model is for."""
    opening = encode(binding, ids[:n_source]).ids
    output = ids[len(opening) :]
    if not output or output == ids[max(0, n_source - 1 - len(output)) : n_source - 1]:
        keep = (stream_site(binding.shape.n_layers - 1).name,)
        most = min(_MOST_WRITTEN, (binding.shape.context_length or 2 * _MOST_WRITTEN) // 2)
        greedy = Sampling(most, stop_ids=tuple(sorted(binding.stop_ids())))
        ids = runs.last(runs.generate(binding, Encoded(opening), greedy, None, keep, cancel)).recipe.token_ids
        stop_if_cancelled(cancel)
    first = len(opening) if ids[: len(opening)] == opening else n_source + 1
    return Quiz(ids, range(first - 1, len(ids) - 1), ids[first:])
