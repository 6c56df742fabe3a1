"""A measurement beside its target, and timing by pairs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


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


def ratio(name: str, ours: Callable[[], object], plain: Callable[[], object], pairs: int, at_most: float) -> Figure:
    """The median over pairs run back to back in alternating order, so that a machine's drift hits both alike."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        kept = work()
        elapsed = time.perf_counter() - start
        del kept
        return elapsed

    ours(), plain()
    timings = [{work: seconds(work) for work in (ours, plain)[:: 1 if pair % 2 else -1]} for pair in range(pairs)]
    low, median, high = statistics.quantiles((timing[ours] / timing[plain] for timing in timings), n=4)
    baseline = statistics.median(timing[plain] for timing in timings)
    note = f"quartiles {low:.2f} to {high:.2f} over {pairs} pairs; plain takes {baseline * 1000:.0f} ms"
    return Figure(name, median, "×", at_most=at_most, note=note)
