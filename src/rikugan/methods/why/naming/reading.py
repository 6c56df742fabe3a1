"""Readings of some parts of a why: their words, their examples and their captions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting, reporting
from rikugan.engine.capture import capture
from rikugan.engine.runs import Cancel
from rikugan.methods.why.features.coders import coder_of
from rikugan.methods.why.naming.captions import captioned
from rikugan.methods.why.naming.examples import Exemplified, examples_of
from rikugan.methods.why.naming.wording import words_of
from rikugan.methods.why.naming.writes import Coders, Written, sites_read, written_by
from rikugan.methods.why.parts import site_of
from rikugan.methods.why.scores import UNIT_KINDS
from rikugan.methods.why.subject import Subject
from rikugan.views.why_schema import PartReading, WhyPart


def readings_of(
    subject: Subject,
    parts: Iterable[WhyPart],
    corpus: Any = None,
    *,
    examples: bool = True,
    folders: Iterable[PathLike] = (),
    attended: Mapping[WhyPart, int] | None = None,
    progress: Reporting = True,
    cancel: Cancel = None,
) -> dict[WhyPart, PartReading]:
    """Tokens, errors and the answer get none. `attended` is the position that each head's score mostly comes from."""
    if corpus is not None and not examples:
        raise ArgumentError("A corpus is read only for examples, and examples=False asks for none. Leave one out.")
    if not (named := list(dict.fromkeys(_checked(subject, parts)))):
        return {}
    folders = [folders] if isinstance(folders, str | os.PathLike) else folders
    binding = subject.binding
    binding.latest(read=True)  # after which a changed model refuses to run
    tokens = binding.labels(subject.fed.ids, subject.fed.media)
    with reporting(progress, "Naming") as report:
        written = _written(subject, named, cancel)
        worded = words_of(binding, written, report, cancel)
        unread = [Exemplified(PartReading())] * len(written)
        seen = examples_of(binding, written, corpus, folders, report, cancel) if examples else unread
    keys = {part: tokens[position] for part, position in (attended or {}).items()}
    return {
        each.part: captioned(words, shown, each, tokens[each.part.position], keys.get(each.part))
        for each, words, shown in zip(written, worded, seen, strict=True)
    }


def _checked(subject: Subject, parts: Iterable[WhyPart]) -> Iterable[WhyPart]:
    shape = subject.binding.shape
    for part in [parts] if isinstance(parts, WhyPart | str) else parts:
        if not isinstance(part, WhyPart):
            raise ArgumentError(f"A part is a rk.WhyPart, such as one of why.culprits, not {part!r:.80}.")
        if part.kind in UNIT_KINDS.values():
            index_in(part.layer, shape.n_layers, "layer")
            index_in(part.position, len(subject.fed.ids), "position")
            index_in(part.index, shape.dims(shape.site(site_of(part).name))[1] or 0, part.kind)
            yield part
        elif part.kind == "feature":
            index_in(part.position, len(subject.fed.ids), "position")
            index_in(part.index, coder_of(subject.coders, part).n_features, "feature")
            yield part


def _written(subject: Subject, parts: list[WhyPart], cancel: Cancel) -> list[Written]:
    binding, positions = subject.binding, sorted({part.position for part in parts})
    coders: Coders = {part: coder_of(subject.coders, part) for part in parts if part.kind == "feature"}
    wanted = sites_read(binding.shape, parts, coders)
    values = capture(binding, [subject.fed], wanted, positions=[positions], edits=[subject.edits], cancel=cancel).values
    return written_by(binding, parts, lambda site, position: values[site][positions.index(position)], coders)
