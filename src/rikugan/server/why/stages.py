"""The work of a why's job: its stages in turn, each published as soon as it is done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rikugan.api.evaluation import evaluate
from rikugan.core.progress import Progress
from rikugan.core.results.result import ProbeResult
from rikugan.recording.recording import Recording
from rikugan.server.jobs.job import Job
from rikugan.server.models.held import HeldModel
from rikugan.server.why.calls import stages_of
from rikugan.server.why.messages import AskWhy
from rikugan.views.contributions import ReportedWhy


class StagedWhy:
    def __init__(
        self,
        job: Job[ProbeResult],
        asked: AskWhy,
        digest: str,
        held: HeldModel,
        rec: Recording,
        folders: Sequence[Path],
    ) -> None:
        self._job, self._asked, self._digest = job, asked, digest
        self._held, self._rec, self._folders = held, rec, folders

    def run(self) -> ProbeResult:
        job = self._job
        for _, made in stages_of(self._asked):
            job.report(Progress(0, None, "Scoring every part"))
            why = evaluate(made, self._held.prober, lambda _: self._rec, progress=False, cancel=job.cancel)
        notes = {"digest": self._digest, "whole": True, "request": self._asked.model_dump(mode="json")}
        return ReportedWhy.of(job.id, replace(why, call=made), why.report(), **notes).result
