"""Running Probe's methods on the model's thread, and keeping their latest results."""

from __future__ import annotations

import base64
import json
import secrets
import time
from typing import Any

import torch

from rikugan.core.errors import ArgumentError, CancelledError
from rikugan.core.progress import Progress
from rikugan.core.results.result import ProbeResult
from rikugan.plots.figures import figures_of
from rikugan.server.errors import NotFoundError
from rikugan.server.jobs.worker import Task, Worker
from rikugan.server.kept import Kept
from rikugan.server.models.host import ModelHost
from rikugan.server.probe.calls import call_of
from rikugan.server.probe.messages import Probe, ProbeUpdate, ResultData, TensorData
from rikugan.server.probe.methods import METHODS
from rikugan.server.uploads import ImageStore

MOST_RESULTS = 32
MOST_VALUES = 1_000_000
_MOST_BY_EXAMPLE = 300_000
_MOST_LABELS = 50_000
_SECONDS_BETWEEN_UPDATES = 0.15
_SHARE_FOR_DRAWING = 0.1


class ProbeRun:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.result: ProbeResult | None = None
        """So far, and in the end the whole."""
        self._progress = Progress(0, None)
        self._started = self._reported = time.monotonic()
        self._draw_after = 0.0

    def perform(self, work: Any) -> None:
        self._started = time.monotonic()
        try:
            self.result = work()
        except CancelledError:
            self.result = self._progress.partial() if self._progress.partial else None
            raise
        finally:
            self._progress, self._reported = self._progress._replace(partial=None), time.monotonic()

    def report(self, progress: Progress) -> None:
        """Summing up a large sweep takes time, so the larger it is, the less often that is done."""
        self._progress, now = progress, time.monotonic()
        if now - self._reported > _SECONDS_BETWEEN_UPDATES:
            if progress.partial is not None and now > self._draw_after:
                self.result = progress.partial()
                self._draw_after = now + (time.monotonic() - now) / _SHARE_FOR_DRAWING
            self._reported = now
            self.task.announce()

    def update(self, request: int | None, result: ProbeResult | None, *, final: bool) -> ProbeUpdate:
        done, total, detail, _ = self._progress
        return ProbeUpdate(
            request=request,
            id=self.task.key,
            done=done,
            total=total,
            detail=detail,
            result=None if result is None else result_data(result),
            final=final,
            cancelled=isinstance(self.task.error, CancelledError),
            seconds=self._reported - self._started,
        )


class Probes:
    def __init__(self, host: ModelHost, worker: Worker, images: ImageStore) -> None:
        self._host, self._worker, self._images = host, worker, images
        self._runs = Kept[str, ProbeRun](MOST_RESULTS)

    def start(self, probe: Probe) -> ProbeRun:
        prober, run = self._host.require(), ProbeRun(Task(probe.id or secrets.token_hex(6)))
        if run.task.key in self._worker.tasks:
            raise ArgumentError(f"A job called {run.task.key} is running already. Choose another id, or leave it out.")
        made = call_of(probe, classifies=prober.binding.classifies)
        more = {"cancel": run.task.cancel} | ({"progress": run.report} if METHODS[probe.method].reports else {})

        def work() -> ProbeResult:
            if prober is not self._host.prober:
                raise CancelledError("The model was changed before the job started.")
            return made.evaluate(prober, self._images, **more)

        self._worker.submit(run.task, lambda: run.perform(work))
        return self._runs.put(run.task.key, run)

    def get(self, key: str) -> ProbeRun:
        if (run := self._runs.get(key)) is None:
            raise NotFoundError(f"This server no longer has the result {key}. Run the method again.")
        return run

    def result(self, key: str) -> ProbeResult:
        run = self.get(key)
        if run.result is None or not run.task.finished or run.task.error is not None:
            raise NotFoundError(f"The method {key} has not finished, so there is nothing to download.")
        return run.result


def result_data(result: ProbeResult) -> ResultData:
    def packed(name: str) -> TensorData:
        values = result[name].to(torch.float32).contiguous().numpy().astype("<f4", copy=False)
        data = base64.b64encode(values.tobytes()).decode()
        return TensorData(axes=list(result.axes[name]), shape=list(result[name].shape), data=data)

    omitted = [
        name
        for name, tensor in result.tensors.items()
        if tensor.numel() > (_MOST_BY_EXAMPLE if "example" in result.axes[name] else MOST_VALUES)
    ]
    return ResultData(
        tensors={name: packed(name) for name in result.tensors if name not in omitted},
        labels={axis: names for axis, names in result.labels.items() if len(names) <= _MOST_LABELS},
        metadata=json.loads(json.dumps(result.metadata), parse_constant=lambda _: None),
        figures=list(figures_of(result)),
        omitted=omitted,
    )
