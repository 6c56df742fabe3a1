"""How long work reports: to a function of the caller's, or by default as a bar once it has taken a few seconds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

from rikugan.core.errors import ArgumentError, CancelledError
from rikugan.core.memory import explaining_exhaustion
from rikugan.core.results.result import ProbeResult


class Progress(NamedTuple):
    done: float
    total: int | None
    """None for a stream of unknown length."""
    detail: str = ""
    partial: Callable[[], ProbeResult] | None = None
    """For a sweep: gives the result so far, with NaN in the cells still to come."""


Report = Callable[[Progress], None]
Reporting = Report | bool
_QUIET_SECONDS = 3


@contextmanager
def reporting(progress: Reporting, title: str) -> Iterator[Report]:
    """All long work runs inside this, so it is also where running out of memory gets its advice."""
    with explaining_exhaustion(), _report_of(progress, title) as report:
        yield report


@contextmanager
def _report_of(progress: Reporting, title: str) -> Iterator[Report]:
    if callable(progress):
        yield progress
        return
    if not isinstance(progress, bool):
        raise ArgumentError(f"progress= takes True, False or a function of one argument, not {progress!r:.80}.")
    layout = "{desc}: {n:.1f}/{total_fmt} {bar} {elapsed}<{remaining}{postfix}"
    with tqdm(
        desc=title, delay=_QUIET_SECONDS, disable=None if progress else True, leave=False, bar_format=layout
    ) as bar:

        def report(state: Progress) -> None:
            bar.total = state.total
            bar.set_postfix_str(state.detail, refresh=False)
            bar.update(state.done - bar.n)

        yield report


def stop_if_cancelled(cancel: threading.Event | None) -> None:
    if cancel is not None and cancel.is_set():
        raise CancelledError("The job was cancelled. An index, or a fit with a checkpoint, goes on from here.")
