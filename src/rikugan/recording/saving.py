"""What a saved or detached recording will hold. A lean one is made whole, unless that would be absurdly large."""

from __future__ import annotations

import math
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rikugan.core.errors import ArgumentError, DetachedError, OtherModelError, RikuganWarning
from rikugan.core.files import PathLike, size_text
from rikugan.core.memory import fitting
from rikugan.model import sites
from rikugan.model.sites import Site
from rikugan.recording import fileformat
from rikugan.recording.lean.completing import Completion
from rikugan.recording.segment import Segment
from rikugan.recording.summary import TOP, Summary

if TYPE_CHECKING:
    from rikugan.recording.recording import Recording

MOST_WHOLE_BYTES = 4_000_000_000
"""What lean recordings may grow to in one file, unless whole ones are asked for."""


@dataclass(frozen=True, repr=False)
class SavePlan:
    """What a file of one or more recordings holds. It prints as a sentence.

    Attributes:
        n_bytes: About how large their part of the file is.
        whole_bytes: The same if every site were written.
        lean: For each recording, whether only its stream, keys and values are written.
        reason: Why some are, if that was not asked for.
    """

    n_bytes: int
    whole_bytes: int
    lean: tuple[bool, ...]
    reason: str | None = None

    @property
    def opens_whole(self) -> bool:
        """Whether every site can be read from the file without the model."""
        return not any(self.lean)

    @property
    def message(self) -> str:
        size = f"The file takes about {size_text(self.n_bytes)}"
        if self.opens_whole:
            return f"{size}, and opens whole without the model."
        which = "It is" if len(self.lean) == 1 else f"{sum(self.lean)} of its {len(self.lean)} recordings are"
        return (
            f"{size}. {which} lean: tokens, predictions and the stream open without the model, but attention and "
            f"neurons need it.{'' if self.reason is None else ' ' + self.reason}"
        )

    def __repr__(self) -> str:
        return self.message


def plan(
    recordings: Sequence[Recording], lean: bool | None, near: PathLike | None = None, most_whole: float | None = None
) -> SavePlan:
    """The last ones are made whole first. `near` is a path on the disk that is to hold them."""
    if lean not in (None, True, False):
        raise ArgumentError(f"lean is {lean!r:.40}, but it must be True, False, or None to let the size decide.")
    stored = [_stored_bytes(rec) for rec in recordings]
    lacking = [Completion(rec.reader, rec.recipe.edits).n_bytes for rec in recordings]
    whole_bytes, room = sum(stored) + sum(lacking), most_whole or MOST_WHOLE_BYTES
    on_disk = _free_disk(near) / 2 - sum(stored)
    left_lean, reason = [rec.lean for rec in recordings], None
    for index in reversed(range(len(recordings))) if lean is not True else ():
        if not left_lean[index]:
            continue
        try:
            _require_blocks(recordings[index])
        except (DetachedError, OtherModelError) as error:
            if lean is False:
                raise
            cause = "isn't loaded" if isinstance(error, DetachedError) else "has changed"
            reason = reason or f"They can't be computed now, since {recordings[index].shape.name} {cause}."
            continue
        if lean is None and (stored[index] + lacking[index] > room or lacking[index] > on_disk):
            crowded = ", which the disk has too little room for" * (lacking[index] > on_disk)
            reason = f"Whole, it would take {size_text(whole_bytes)}{crowded}."
            continue
        left_lean[index], room, on_disk = False, room - stored[index] - lacking[index], on_disk - lacking[index]
    added = sum(n_bytes for n_bytes, is_lean in zip(lacking, left_lean, strict=True) if not is_lean)
    return SavePlan(sum(stored) + added, whole_bytes, tuple(left_lean), reason)


def announced(found: SavePlan) -> SavePlan:
    """Warn before a file is written that holds less than its user may expect."""
    if found.reason is not None:
        warnings.warn(f"{found.message} Pass lean=True or lean=False to choose.", RikuganWarning, stacklevel=3)
    return found


def for_detaching(rec: Recording, lean: bool | None) -> tuple[Segment, ...]:
    """A lean recording's segments, with as much as is to be kept without the model."""
    in_memory = fitting(1)
    fits = Completion(rec.reader, rec.recipe.edits).n_bytes <= in_memory
    found = plan([rec], lean, None, math.inf) if fits else plan([rec], lean, Path(tempfile.gettempdir()) / "a")
    if found.reason is not None:
        warnings.warn(
            f"This recording stays lean, so its attention and neurons can't be read until p.attach(rec). "
            f"{found.reason} Pass lean=True or lean=False to choose.",
            RikuganWarning,
            stacklevel=3,
        )
    return made_whole(rec, in_memory) if found.opens_whole else rec.segments


def made_whole(rec: Recording, most_in_memory: int, deadline: float = math.inf) -> tuple[Segment, ...]:
    """A lean recording's segments with every site: in memory, or else in a temporary file that is gone with them."""
    completion = Completion(rec.reader, rec.recipe.edits, deadline)
    if completion.n_bytes <= most_in_memory:
        return tuple(completion.segments())
    with tempfile.TemporaryDirectory(prefix="rikugan-", ignore_cleanup_errors=True) as folder:
        file = Path(folder) / "spilled.rikugan"
        fileformat.write(file, rec.shape, rec.recipe, rec.segments, Summary(), rec.n_positions, completion)
        kept = fileformat.read(file, mapped=True)[2]
    pairs = zip(rec.segments, kept, strict=True)
    return tuple(replace(ours, columns=new.columns, file=new.file, lean=None) for ours, new in pairs)


def _require_blocks(rec: Recording) -> None:
    for layer in range(rec.shape.n_layers):
        rec.reader.binding(Site(layer, sites.MLP_OUT))


def _stored_bytes(rec: Recording) -> int:
    columns = {id(column): column for segment in rec.segments for column in list(segment.columns.values())}
    pixels = () if rec.recipe.media is None else rec.recipe.media.inputs.values()
    norms = sum(4 * (layer.d_mlp + 2 * layer.n_heads * rec.n_positions) for layer in rec.shape.layers)
    return sum(tensor.nbytes for tensor in (*columns.values(), *pixels)) + norms + 16 * TOP * rec.n_positions


def _free_disk(near: PathLike | None) -> float:
    with suppress(OSError):  # a folder that is missing is reported when it is written to
        return math.inf if near is None else shutil.disk_usage(Path(near).expanduser().absolute().parent).free
    return math.inf
