"""Running Probe's methods in a lane of their own, and their results as the page reads them."""

from __future__ import annotations

import asyncio
import base64
import json
from dataclasses import replace

import torch

from rikugan.api import Prober
from rikugan.api.evaluation import evaluate
from rikugan.core.results.result import ProbeResult
from rikugan.methods.causal.sweep.checkpoint import sweeps_checkpointed
from rikugan.server.errors import NotFoundError
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.queue import JobQueue
from rikugan.server.probe.messages import Probe, ResultData, TensorData
from rikugan.server.uploads import ImageStore
from rikugan.store.artifacts import Store

MOST_VALUES = 1_000_000
_MOST_BY_EXAMPLE = 300_000
_MOST_LABELS = 50_000


class Probes:
    def __init__(self, jobs: JobQueue, images: ImageStore, store: Store) -> None:
        self._jobs, self._images, self._store = jobs, images, store

    def start(self, prober: Prober, probe: Probe) -> Job[ProbeResult]:
        model, made = prober.shape.fingerprint, probe.call(classifies=prober.binding.classifies)
        job = Job[ProbeResult]("probe", "probe", probe.id, model=model, subject=probe.method, request=probe)

        def work() -> ProbeResult:
            image = probe.image and self._images.get(probe.image)
            with sweeps_checkpointed(self._store, json.dumps(made.to_json())):
                result = evaluate(made, prober, lambda _: image, progress=job.report, cancel=job.cancel)
            return replace(result, call=made)  # which names the image, where the library's would hold its bytes

        return self._jobs.submit(job, work)

    async def result(self, key: str) -> ProbeResult:
        """Of a method that ran to its end, on this server or an earlier one."""
        record = None if self._jobs.get(key) else await asyncio.to_thread(self._jobs.records.get, key)
        if record is None or record.status.state != "complete" or not record.has_result:
            raise NotFoundError(f"The job {key} is no method that has finished, so there is nothing to download.")
        return await asyncio.to_thread(self._jobs.records.result, key)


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
        description=result.description,
        metadata=json.loads(json.dumps(result.metadata), parse_constant=lambda _: None),
        figures=[figure.name for figure in result.description.figures],
        omitted=omitted,
    )
