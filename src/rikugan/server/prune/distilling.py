"""The distillations of one model. Each has a checkpoint in the store, named by all that it depends on.

So asking again goes on where it stopped, also after a restart, and another plan, text or model never finds it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cachetools import LRUCache

from rikugan.core.errors import FileError
from rikugan.core.files import make_folder
from rikugan.core.progress import Progress, stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.jobs.training import digest_of
from rikugan.methods.pruning.distilling.distilled import Distilled, curve_points
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.shape import ModelShape
from rikugan.server.prune.messages import Distillation, PruneResult
from rikugan.store.artifacts import TRAININGS, ArtifactKind, Store

_PLANS = ArtifactKind("plans", ".plan", evictable=True)
_MOST_HELD = 1
_SECONDS_BETWEEN_LOOKS = 0.2


class Distillations:
    def __init__(self, shape: ModelShape) -> None:
        self._shape, self._held, self._training = shape, LRUCache[str, Distilled](_MOST_HELD), threading.Lock()

    def get(
        self, key: str, make_plan: Callable[[], PrunePlan], distill: Callable[..., Distilled], options: dict[str, Any]
    ) -> Distilled:
        """`key` says all that decides it. `distill` takes the plan, a checkpoint and the job's options."""
        report, store, shape = options["progress"], Store(), self._shape
        name = digest_of([key, shape.dtype])
        while not self._training.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
            stop_if_cancelled(options["cancel"])
            report(Progress(0, None, "waiting for a distillation"))
        try:
            if name not in self._held:
                self._held.clear()
                plan = self._plan(store, name, make_plan)
                file = store.path(TRAININGS, f"{name}-{plan.digest(shape)}", shape.fingerprint)
                make_folder(file.parent)
                drawing = {**options, "progress": partial(_with_curve, report)}
                self._held[name] = distill(plan, drawing | {"checkpoint": file})
            return self._held[name]
        finally:
            self._training.release()

    def _plan(self, store: Store, name: str, make_plan: Callable[[], PrunePlan]) -> PrunePlan:
        """It is kept, since healing again is slow, and on a GPU may not give the very same matrices."""
        if (file := store.find(_PLANS, name, self._shape.fingerprint)) is not None:
            with suppress(FileError):
                return PrunePlan.load(file)
        plan = make_plan()
        with store.writing(_PLANS, name, self._shape.fingerprint) as draft:
            plan.save(draft)
        return plan


def distillation_of(curve: ProbeResult, trained_tokens: int | None = None) -> Distillation:
    return Distillation.model_validate({"curve": curve_points(curve), "trained_tokens": trained_tokens})


def _with_curve(report: Callable[[Progress], None], progress: Progress) -> None:
    """A job's result so far must be a `PruneResult`."""
    if (curve := progress.partial) is not None:

        def so_far() -> Any:
            return PruneResult(distillation=distillation_of(curve()))

        progress = progress._replace(partial=so_far)
    report(progress)
