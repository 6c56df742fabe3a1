"""Whys for a replay or a new server: each with its report, and with the recording that it is about."""

from __future__ import annotations

from collections.abc import Sequence

from rikugan.core.errors import ArgumentError, RikuganError
from rikugan.core.files import PathLike
from rikugan.engine import runs
from rikugan.methods.why.asking import explain
from rikugan.methods.why.result import Why
from rikugan.methods.why.subject import subject_of
from rikugan.model.stamp import ModelStamp
from rikugan.recording.recording import Recording
from rikugan.views.contributions import ReportedWhy
from rikugan.views.export import html

_CHEAP = 4e9
"""Parameters × tokens up to which a replay gets a whole why unasked, on a CPU: GPT-2 on 32 tokens."""
_SCORES_ARE_CHEAPER = 15
_ACCELERATORS_ARE_FASTER = 30


def write_replay(rec: Recording, path: PathLike, max_mb: float, why: Why | Sequence[Why] | bool | None) -> list[str]:
    if why is None or why is True:
        found, notes = last_why(rec, whatever_it_costs=bool(why))
    else:
        listed = [] if why is False else why if isinstance(why, list | tuple) else [why]
        found, notes = [reported(f"why-{n}", each, rec) for n, each in enumerate(listed, 1)], []
    return html.write_file(rec, path, max_mb, whys=found) + notes


def last_why(rec: Recording, *, whatever_it_costs: bool = False) -> tuple[list[ReportedWhy], list[str]]:
    """Of a recording's last prediction, as far as that is cheap; and a note if there is none."""
    if rec.source is None:
        if whatever_it_costs:
            raise ArgumentError("A why needs the recording's model. Call p.attach(rec) first.")
        return [], []
    binding = rec.source.binding
    room = _CHEAP * (1 if binding.device.type == "cpu" else _ACCELERATORS_ARE_FASTER)
    cost = 0 if whatever_it_costs else rec.shape.n_parameters * rec.n_positions
    if cost > room * _SCORES_ARE_CHEAPER:
        return [], ["It holds no why, which would take long for this recording. Ask for one first."]
    try:
        why = explain(subject_of(binding, rec, None, None, None), prove=cost <= room, progress=True, cancel=None)
        return [reported("why-1", why, rec)], []
    except RikuganError as error:
        if whatever_it_costs:
            raise
        return [], [f"It holds no why. {error}"]


def reported(key: str, why: Why, rec: Recording) -> ReportedWhy:
    """A why that has its proof and its model also gets a graph. One that is not about `rec` is refused."""
    if not isinstance(why, Why):
        raise ArgumentError(f"why= takes what p.why returns, a list of those, True or False, not {why!r:.60}.")
    subject = why._subject
    if subject is None and ReportedWhy.is_in(why):
        found = ReportedWhy(key, why)
    else:
        same_model = subject is not None and ModelStamp.of(rec.shape).matches(subject.binding.shape)
        found = ReportedWhy.of(key, why, why.report(), recorded_by=rec.shape.fingerprint if same_model else None)
    found.require_about(rec)
    if subject is None or why.proof is None:
        return found
    return ReportedWhy.of(key, found.result, why.report(why.graph().diagram))


def recording_of(why: Why, needed_for: str) -> Recording:
    """A run of the tokens that the why's model read, under its edits."""
    subject = why._live(needed_for)
    return runs.run(subject.binding, subject.fed, subject.edits, None)
