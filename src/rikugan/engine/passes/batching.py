"""Which prompts of a list are recorded in one batch, padded on the left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from rikugan.core.errors import UnsupportedModelError
from rikugan.engine.forward import Pass, Row
from rikugan.engine.planning import rows_per_pass, usual_tokens
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.precision import HALVES
from rikugan.model.sites import Site
from rikugan.recording.recipe import Recipe
from rikugan.recording.segment import Segment, merged

_MOST_ROWS = 64
"""In half precision, a branch of one row is computed in a batch of the same size."""
_TOLERANCE = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
_LAYERS_IN_HALF = 8
"""Rounding grows with depth, and every kind of layer comes among the first few."""
_proved: WeakKeyDictionary[Binding, bool] = WeakKeyDictionary()


class Planned(NamedTuple):
    """One prompt of a list."""

    number: int
    recipe: Recipe
    horizon: int
    """The most positions that will be fed."""

    @property
    def length(self) -> int:
        return self.recipe.prompt_length

    @property
    def n_steps(self) -> int:
        """The most passes after the prompt's."""
        return self.horizon - self.length


def batches(binding: Binding, planned: Sequence[Planned]) -> Iterator[list[Planned]]:
    """Those that go alone, in their order; then batches, each with its longest prompt first."""
    sharing, hooked = [], binding.hooked  # a hook of the user's expects one row, with no padding
    for each in planned:
        if not hooked and _may_share(binding, each):
            sharing.append(each)
        else:
            yield [each]
    batch, most = list[Planned](), 0
    for each in sorted(sharing, key=lambda each: -each.length):
        if batch and (len(batch) == most or not _may_join(binding, batch[0], each)):
            yield batch
            batch = []
        most = most if batch else _most_rows(binding, each)
        batch.append(each)
    if batch:
        yield batch


def _may_share(binding: Binding, one: Planned) -> bool:
    recipe = one.recipe
    if recipe.media is not None or binding.cache_fault is not None or not binding.traits.generates:
        return False
    if binding.spec.counts_tokens:  # padding would move its tokens
        return False
    if not all(edit.repeatable for edit in recipe.edits):  # a function may count on the order of its calls
        return False
    if binding.rounding in HALVES:
        # Runs are set against separate runs, where rounding would pass for an effect. And an expert's products round
        # by how many tokens the other rows send it, so a branch couldn't repeat them.
        return recipe.sampling is not None and not any(layer.n_experts for layer in binding.shape.layers)
    return True


def _pass_cost(binding: Binding) -> int:
    """Roughly what a pass costs however short it is, in tokens: reading the weights, or launching the kernels."""
    return max(1, usual_tokens(binding) // 64)


def _may_join(binding: Binding, longest: Planned, other: Planned) -> bool:
    padding, saved = longest.length - other.length, (1 + other.n_steps) * _pass_cost(binding)
    if padding > saved or other.length > 8 * saved:
        return False
    if binding.stable_length(longest.length) != binding.stable_length(other.length):
        return False
    if binding.stacks is not None:
        return not padding and len({binding.shape.source_length(x.recipe.token_ids) for x in (longest, other)}) == 1
    limit = binding.shape.context_length
    return not padding or ((limit is None or padding + other.horizon <= limit) and pads_rightly(binding))


def _most_rows(binding: Binding, longest: Planned) -> int:
    cells = sum(layer.n_kv_heads * (layer.d_head + layer.d_value) for layer in binding.shape.layers)
    cache = cells * binding.dtype.itemsize * longest.horizon // longest.length if longest.n_steps else 0
    return min(_MOST_ROWS, rows_per_pass(binding, longest.length, logits=1 / longest.length, extra=cache))


def pads_rightly(binding: Binding) -> bool:
    """Whether a short prompt and one more token come out of a padded batch as they do alone.

    Some models take no positions, or let the padding into a convolution or a recurrent state.
    """
    if binding not in _proved:
        try:
            _proved[binding] = _agree(binding, _trial(binding, (0,)), _trial(binding, (5, 0)))
        except (RuntimeError, TypeError, LookupError, ValueError, UnsupportedModelError):
            _proved[binding] = False
    return _proved[binding]


def _trial(binding: Binding, padding: tuple[int, ...]) -> Segment:
    """The first row's streams and masks."""
    layers, cache = range(binding.shape.n_layers), binding.new_cache()
    compared = layers[:_LAYERS_IN_HALF] if binding.rounding in HALVES else layers
    keep = {Site(layer, sites.KEY_RANGE) for layer in layers} | {Site(layer, sites.RESID_POST) for layer in compared}
    width, segments = 3 + padding[0], []
    for start, rows in ((0, [Row(range(3, 3 + width - n)) for n in padding]), (width, [Row([6]) for _ in padding])):
        forward = Pass(binding, rows, keep, start=start, cache=cache, padding=padding)
        forward.run()
        segments.append(forward.segment())
    return merged(segments)[0]


def _agree(binding: Binding, alone: Segment, padded: Segment) -> bool:
    for site, expected in alone.columns.items():
        found = padded.columns[site]
        if site.kind == sites.KEY_RANGE:
            same = torch.equal(found, expected)
        else:  # by position, since the first one's stream can dwarf the others
            errors = (found.float() - expected.float()).norm(dim=-1)
            same = bool((errors <= _TOLERANCE[binding.rounding] * expected.float().norm(dim=-1)).all())
        if not same:
            return False
    return True
