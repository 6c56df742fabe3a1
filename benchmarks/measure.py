"""A measurement beside its target, and timing by pairs."""

from __future__ import annotations

import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

SHARED = Path(__file__).resolve().parents[2] / "shared"
"""Other people's data, beside the project and no part of it."""
Work = Callable[[], object]
_IDLE_PERCENT = 20
HEADER = "| Measure | Result | Target | Detail |\n|---|---|---|---|"


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and self.value >= (self.at_least or -1e99)

    def row(self) -> str:
        bounds = (("≤", self.at_most), ("≥", self.at_least))
        target = " ".join(f"{sign} {bound:g}{self.unit}" for sign, bound in bounds if bound is not None)
        return f"| {self.name} | {self.value:.3g}{self.unit}{'' if self.met else ' MISSED'} | {target} | {self.note} |"


def seconds(work: Work, clock: Callable[[], float] = time.perf_counter) -> float:
    """Freeing what it made is not timed."""
    start = clock()
    kept = work()
    elapsed = clock() - start
    del kept
    return elapsed


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if (status := Path("/proc/self/status")).exists():  # on Linux, getrusage starts from the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ratio(
    name: str,
    over: Work,
    under: Work,
    pairs: int,
    at_most: float | None = None,
    at_least: float | None = None,
    *,
    quiet: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> Figure:
    """One time over another: the median of pairs run back to back in alternating order, so that drift hits both.

    With `quiet`, each waits for an idle machine: a server stores a run after answering, which would slow the next.
    """

    def timed(work: Work) -> float:
        for _ in range(100 if quiet else 0):
            if psutil.cpu_percent(0.3) < _IDLE_PERCENT:
                break
        return seconds(work, clock)

    over(), under()
    timings = [{work: timed(work) for work in (over, under)[:: 1 if pair % 2 else -1]} for pair in range(pairs)]
    low, median, high = statistics.quantiles((timing[over] / timing[under] for timing in timings), n=4)
    times = " over ".join(f"{statistics.median(t[work] for t in timings) * 1000:.0f} ms" for work in (over, under))
    note = f"quartiles {low:.2f} to {high:.2f} over {pairs} pairs; {times}"
    return Figure(name, median, "×", at_most=at_most, at_least=at_least, note=note)
