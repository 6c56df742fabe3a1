"""The work of a why's job: its stages in turn, each published as soon as it is done."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rikugan.api.evaluation import evaluate
from rikugan.core.call import Call, Reference
from rikugan.core.errors import CancelledError
from rikugan.core.progress import Progress, stop_if_cancelled
from rikugan.core.results.description import Notice
from rikugan.core.results.result import ProbeResult
from rikugan.engine.replaying import own_binding
from rikugan.methods.why.result import Why
from rikugan.recording.recording import Recording
from rikugan.server.errors import problem
from rikugan.server.features import discovery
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
    like: Recording | None = None
    """The one that `asked.like` names."""
    _stage: WhyStage = "scores"

    def run(self) -> ProbeResult:
        """Only the scores can fail the job. A later stage that fails ends it with a notice."""
        job = self.job
        try:
            for why, report in self._reports():
                if job.result is None or _reached(ReportedWhy(job.id, job.result).report) <= _reached(report):
                    job.result = self._stored(why, report, whole=False)  # it may begin with a cancelled job's
                    job.announce()
        except Exception as error:
            if self._stage == "scores" or isinstance(error, CancelledError):
                raise
            text = f"This why stops before its {self._stage}. {problem(error).detail}"
            notices = [*report.notices, Notice(code="stage_failed", text=text)]
            return self._stored(why, report.model_copy(update={"notices": notices}), whole=False)
        return self._stored(why, report, whole=True)

    def _reports(self) -> Iterator[tuple[Why, WhyReport]]:
        earlier = {} if self.asked.again else self.held.latest_why
        if earlier:  # a user's hook since then is in no fingerprint
            own_binding(self.held.prober.binding, self.rec, reuse=True)
        self.held.dictionaries.keep_only(self.asked.dictionaries)
        kept: dict[tuple[str, str], object] = {}
        whole: Call | None = None
        made: Any = None
        why: Any = None
        for stage, step in steps_of(self.asked):
            self._stage = stage
            self.job.report(Progress(0, None, _DOING[stage]))
            if stage == "names":  # words come sooner than examples, and both follow the lenses and indexes
                yield why, why.report(self._evaluated(step, made, examples=False).diagram)
                made = self._evaluated(step, made, folders=discovery.index_folders(self.folders))
            else:
                whole = after(step, whole)
                made = earlier.get(key := (self.inputs, repr(whole))) or self._evaluated(step, made)
                kept[key] = made
                self.held.latest_why = kept
            if not isinstance(made, Why):
                yield why, why.report(made.diagram)
            elif self.asked.part is None or step.on is not None:  # not the why that a part was taken from
                why = replace(made, call=whole)
                yield why, why.report()

    def _evaluated(self, step: Call, earlier: object, **more: Any) -> Any:
        def report(progress: Progress) -> None:
            self.job.report(progress._replace(detail=_DOING[self._stage], partial=None))

        stop_if_cancelled(self.job.cancel)
        made = after(step, Reference("value", "", "earlier", value=earlier))
        return evaluate(made, self.held.prober, self._supply, **more, progress=report, cancel=self.job.cancel)

    def _supply(self, named: Reference) -> Any:
        if named.kind == "dictionary":
            return self.held.dictionaries.get(named.id, self.job.cancel)
        if named.kind != "recording":
            return None
        return self.like if named.id == self.asked.like else self.rec

    def _stored(self, why: Why, report: WhyReport, *, whole: bool) -> ProbeResult:
        """Only a `whole` one answers the same question from the store."""
        asked = self.asked.model_dump(mode="json", exclude={"id", "request", "model", "again"})
        notes = {"request": asked, "digest": self.digest, "whole": whole, "recorded_by": self.rec.shape.fingerprint}
        return ReportedWhy.of(self.job.id, why, report, **notes).result


def _reached(report: WhyReport) -> int:
    return STAGES.index(report.stage)
