"""The work of a why's job: its stages in turn, each published as soon as it is done."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rikugan.api.evaluation import Evaluator, evaluate
from rikugan.core.call import Call, Reference
from rikugan.core.errors import CancelledError
from rikugan.core.progress import Progress, stop_if_cancelled
from rikugan.core.results.description import Notice
from rikugan.core.results.result import ProbeResult
from rikugan.engine.replaying import own_binding
from rikugan.methods.why.result import Why
from rikugan.recording.recording import Recording
from rikugan.server.errors import problem
from rikugan.server.features.discovery import dictionary_at
from rikugan.server.jobs.job import Job
from rikugan.server.models.held import HeldModel
from rikugan.server.why.calls import STAGES, after, steps_of
from rikugan.server.why.messages import AskWhy
from rikugan.views.contributions import ReportedWhy
from rikugan.views.why_schema import WhyReport, WhyStage

_DOING: dict[WhyStage, str] = {
    "scores": "Scoring every part",
    "proof": "Removing parts from the model",
    "graph": "Tracing the graph",
    "names": "Naming the parts",
}


@dataclass
class StagedWhy:
    job: Job[ProbeResult]
    asked: AskWhy
    held: HeldModel
    rec: Recording
    folders: Sequence[Path]
    digest: str
    """Of the question and its inputs."""
    inputs: str
    """A digest of the recording and the dictionaries alone."""

    def run(self) -> ProbeResult:
        """Only the scores can fail the job. A later stage that fails ends it with a notice."""
        job, planned = self.job, [*steps_of(self.asked)]
        earlier = {} if self.asked.again else self.held.latest_why
        if earlier:  # a user's hook since then is in no fingerprint
            own_binding(self.held.prober.binding, self.rec, reuse=True)
        self.held.latest_why = kept = {}
        whole: Call | None = None
        made: Any = None
        for stage, steps in groupby(planned, lambda each: each[0]):
            job.report(Progress(0, None, _DOING[stage]))
            try:
                for _, step in steps:
                    whole = after(step, whole)
                    made = earlier.get(key := (self.inputs, repr(whole))) or self._evaluated(step, made, stage)
                    kept[key] = made
            except Exception as error:
                if stage == "scores" or isinstance(error, CancelledError):
                    raise
                return self._stopped(stage, error)
            if isinstance(made, Why):
                self._why, self._report = replace(made, call=whole), made.report()
            else:
                self._report = self._why.report(made.diagram)
            if job.result is None or STAGES.index(ReportedWhy(job.id, job.result).report.stage) <= STAGES.index(stage):
                job.result = self._reported(self._report, whole=False)
        return self._reported(self._report, whole=True)

    def _evaluated(self, step: Call, earlier: Any, stage: WhyStage) -> Any:
        def report(progress: Progress) -> None:
            self.job.report(progress._replace(detail=_DOING[stage], partial=None))

        stop_if_cancelled(self.job.cancel)
        made = after(step, Reference("value", "", "earlier", value=earlier))
        takes = inspect.signature(Evaluator(self.held.prober).target(made)).parameters
        more = {name: value for name, value in {"progress": report, "cancel": self.job.cancel}.items() if name in takes}
        return evaluate(made, self.held.prober, self._supply, **more)

    def _supply(self, named: Reference) -> Any:
        if named.kind == "file":
            return dictionary_at(named.id, self.folders)
        return self.rec if named.kind == "recording" else None

    def _stopped(self, stage: WhyStage, error: Exception) -> ProbeResult:
        text = f"This why stops before its {stage}. {problem(error).detail}"
        notices = [*self._report.notices, Notice(code="stage_failed", text=text)]
        return self._reported(self._report.model_copy(update={"notices": notices}), whole=False)

    def _reported(self, report: WhyReport, *, whole: bool) -> ProbeResult:
        """Only a `whole` one answers the same question from the store."""
        asked = self.asked.model_dump(mode="json", exclude={"id", "request", "model", "again"})
        notes = {"request": asked, "digest": self.digest, "whole": whole, "recorded_by": self.rec.shape.fingerprint}
        return ReportedWhy.of(self.job.id, self._why, report, **notes).result
