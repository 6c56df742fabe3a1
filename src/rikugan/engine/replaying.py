"""Whether a model makes a recording: some of it is computed again, and compared with what is stored.

This shows what no digest can: a user's hooks, and a write through `.data` that came before the recording did.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.errors import OtherModelError
from rikugan.engine.edits.applying import appliers
from rikugan.engine.edits.placing import positions_of
from rikugan.engine.feeding import Feeder
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.precision import HALVES
from rikugan.model.stamp import ModelStamp
from rikugan.recording.recording import Recording

_ANOTHER_DEVICE = {"float64": 1e-6, "float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}
_ONE_POSITION = {"float64": 1e-8, "float32": 1e-4, "float16": 8e-3, "bfloat16": 4e-2}
_SAME_PASSES = 1e-5


def own_binding(binding: Binding, rec: Recording, *, reuse: bool) -> Binding:
    """The present binding of a model that is proved to be the recording's. Any other is refused.

    `reuse` is for going on from the recording's cache, which also needs the same hooks to be in place.
    """
    source = rec.source
    if source is not None:
        source.catch_up(rec)
    present = binding.latest(read=source is None or source.binding.watch is not binding.watch)
    rec.shape.require_same_model(present.shape)
    if rec.shape.identity is None:  # format version 1, whose fingerprint only samples the weights
        agrees = makes(present, rec)
        if not rec.repeatable:
            ModelStamp.of(rec.shape).require_same(present.shape, "recording")
    else:
        settled = source is not None and source.confirmed and present.watch.private
        agrees = settled or not reuse or continues(present, rec)
    if not agrees:
        raise OtherModelError(
            f"{present.shape.name} doesn't compute what this recording holds, so the model has changed since it was "
            "made: in its weights, its settings or its hooks. Undo the change, or record again."
        )
    return present


def made_just_so(binding: Binding, rec: Recording) -> bool:
    """Whether the same passes give the same numbers, as they do on the model and the device that made them."""
    return _error(binding, rec, rec.n_positions) <= _SAME_PASSES


def continues(binding: Binding, rec: Recording) -> bool:
    """Whether the last position comes out as stored. It costs one token, or if that disagrees, `makes`."""
    stop = _repeatable_length(rec)
    return not stop or _error(binding, rec, stop, one=True) <= _ONE_POSITION[binding.rounding] or makes(binding, rec)


def makes(binding: Binding, rec: Recording) -> bool:
    """Whether every position comes out as stored, within what another device would round differently."""
    stop = _repeatable_length(rec)
    return not stop or _error(binding, rec, stop) <= _ANOTHER_DEVICE[binding.rounding]


def predicts_alike(binding: Binding, rec: Recording, fed: Encoded, position: int) -> bool:
    """Whether one pass over `fed` agrees with the recording at `position`. Only an edit's function may differ."""
    edits = [edit for edit in rec.recipe.edits if selection.first(positions_of(edit)) <= position]
    if all(edit.cellwise for edit in edits) or not rec.reader.holds(FINAL, with_weights=True):
        return True
    again = Pass(binding, [Row(fed.ids, appliers(edits, binding.shape), fed.media)], [FINAL], keep_edited=False)
    again.run()
    pair = (again.columns[FINAL][0, position : position + 1], rec.reader.read(FINAL, position, position + 1))
    return float(_errors(pair)) <= _ANOTHER_DEVICE[binding.rounding]


def _repeatable_length(rec: Recording) -> int:
    """The positions before any that a function of the user's edited, which is not to be called again."""
    own = [selection.first(positions_of(edit)) for edit in rec.recipe.edits if not edit.repeatable]
    stop = min([rec.n_positions, *own])
    whole = rec.n_positions if not rec.shape.traits.causal else rec.recipe.media.end if rec.recipe.media else 0
    if rec.shape.stacks is not None:
        whole = rec.shape.source_length(rec.recipe.token_ids) + 1
    return 0 if stop < whole else stop


def _error(binding: Binding, rec: Recording, stop: int, *, one: bool = False) -> float:
    """The relative error of the worst site, over the positions before `stop`, or with `one`, as few as will do."""
    edits = tuple(edit for edit in rec.recipe.edits if selection.first(positions_of(edit)) < stop)
    recipe = replace(rec.recipe, passes=rec.recipe.passes_to(stop), edits=edits)
    feeder = Feeder(binding, recipe, stop, inherited=len(edits))
    start = feeder.repeat_last(rec) if one else feeder.repeat()
    again, half = feeder.finish(), binding.rounding in HALVES
    stored = [site for site in again.segments[-1].columns if site.kind not in (*sites.SQUARE, sites.KEY_RANGE)]
    pairs = [
        (again.reader.read(site, start, again.n_positions), rec.reader.read(site, start, again.n_positions))
        for site in stored
        if rec.reader.holds(site, with_weights=False)
    ]
    if known := rec.known_logits(again.n_positions - 1):
        pairs.append((feeder.logits[known[0]][None], known[1][None]))
    # In half precision a router may choose another expert for a token or two, so the middle position decides.
    return max((float(error.median() if half else error.max()) for error in map(_errors, pairs)), default=0.0)


def _errors(pair: tuple[Tensor, Tensor]) -> Tensor:
    """[pos]"""
    found, stored = (x.flatten(1).float().nan_to_num(0, 0, 0) for x in pair)
    return (found - stored).norm(dim=1) / stored.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
