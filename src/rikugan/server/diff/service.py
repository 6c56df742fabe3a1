"""The Diff workspace's jobs. Each is of the very models that it was asked of, and its result names them."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rikugan.api import Prober
from rikugan.api.evaluation import evaluate
from rikugan.core.call import Call, Reference, call
from rikugan.core.errors import Advice, OtherModelError, Remedy
from rikugan.core.files import make_folder
from rikugan.core.progress import Progress, stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.data.sampled import Written
from rikugan.methods.diff.pair import comparable, fitted_size
from rikugan.methods.exporting.folders import require_new_folder
from rikugan.model.inputs.prompts import encode
from rikugan.recording.recording import Recording
from rikugan.server import corpora
from rikugan.server.diff import scans
from rikugan.server.diff.calls import as_input, call_of
from rikugan.server.diff.messages import (
    OF_A_PAIR,
    REPAIRS,
    Derivation,
    Diff,
    DiffResult,
    DiffTask,
    NamedModel,
)
from rikugan.server.diff.prompts import compared_prompt, continuation
from rikugan.server.diff.results import StoredDiff
from rikugan.server.errors import NoModelError
from rikugan.server.folders import new_folder
from rikugan.server.jobs.job import Job
from rikugan.server.jobs.messages import Lane
from rikugan.server.models.held import HeldModel
from rikugan.server.prune.messages import Exported
from rikugan.server.session import Session
from rikugan.store.artifacts import TRAININGS

_LANES: dict[DiffTask, Lane] = {"at": "measure", "reply": "measure", "hold": "load", "export": "repair"}
_TRAINED = ("undo", "correct")
_BASE, _REPAIR = Reference("model", "base", "base"), Reference("repair", "repair", "repair")


async def start_diff(session: Session, asked: Diff, *, switch: bool = False) -> Job[ProbeResult]:
    """With `switch`, an adapter's base becomes the current model once it is held, as a repaired one always does."""
    repair = None
    if asked.task in ("hold", "export") and asked.repair is not None:
        repair = await asyncio.to_thread(StoredDiff.repair_named, session.jobs.records, asked.repair)
    read = asked.recording if asked.task == "bake" else None
    tuned = await session.model_for(asked.model if repair is None else repair.found.tuned.handle, read)
    base = session.models.get(asked.base) if asked.task in OF_A_PAIR and asked.base is not None else None
    recording = None if read is None else await session.readable(tuned, read)
    asked = await asyncio.to_thread(_checked, asked, tuned, base)
    made = call_of(asked, _BASE if base else None, _REPAIR if repair else None)
    named = None if base is None else NamedModel.of(base.shape)
    found = DiffResult(task=asked.task, tuned=NamedModel.of(tuned.shape), base=named)
    is_repair = asked.task in REPAIRS
    lane = "repair" if is_repair else _LANES.get(asked.task, "diff")
    job = Job[ProbeResult](
        "repair" if is_repair else "diff",
        lane,
        model=tuned.handle,
        beside=asked.base,
        subject=Derivation(parent=found.tuned, repair=asked.repair).name if asked.task == "hold" else asked.task,
        request=asked,
        on_change=session.announce if asked.task == "hold" else None,
    )
    work = _DiffWork(session, job, asked, made, found, tuned, base, repair, recording, switch)
    if asked.task == "export":
        work.destination()
    return session.models.begin(job, work.run) if asked.task == "hold" else session.jobs.submit(job, work.run)


async def derive_again(session: Session, how: Derivation, key: str | None) -> Job[ProbeResult]:
    """For a load by the name of a model that was made from another."""
    if session.models.find(how.parent.handle) is None:
        text = f"That model is made from {how.parent.name}, which isn't loaded, or has changed. Load that one first."
        raise NoModelError(Advice(text, text, Remedy("load_model", how.parent.name)))
    asked = Diff(type="diff", id=key, task="hold", model=how.parent.handle, repair=how.repair)
    return await start_diff(session, asked, switch=True)


def _checked(asked: Diff, tuned: HeldModel, base: HeldModel | None) -> Diff:
    """The request by handles, so that a resumed job finds the same models. Mistakes surface here, and make no job."""
    binding = tuned.prober.binding
    if base is not None and fitted_size(base.prober.binding, binding) is None:
        comparable(base.prober.binding, binding)
    for prompt in (*asked.prompts, *asked.keep):
        encode(binding, as_input(prompt))
    return asked.model_copy(update={"model": tuned.handle, "base": base and base.handle, "request": None})


@dataclass
class _DiffWork:
    session: Session
    job: Job[ProbeResult]
    asked: Diff
    made: Call
    found: DiffResult
    tuned: HeldModel
    base: HeldModel | None
    repair: StoredDiff | None
    recording: Recording | None
    switch: bool

    def run(self) -> ProbeResult:
        self._require_unchanged()
        steps = {"reply": self._reply, "hold": self._hold, "export": self._export}
        result = steps.get(self.asked.task, self._repair if self.asked.task in REPAIRS else self._compare)()
        self._require_unchanged()
        labels = scans.labels_of(result, self.tuned.prober.binding) if self.found.scan else {}
        return StoredDiff.of(replace(result, call=self.made), self.asked, self.found, labels).result

    def destination(self) -> Path:
        folder = new_folder(self.asked.folder, self.session.settings.folders[0])
        return require_new_folder(folder, self.tuned.shape.name)

    def _compare(self) -> ProbeResult:
        def report(progress: Progress) -> None:
            self.job.report(progress._replace(partial=None))

        result: ProbeResult = self._evaluated(progress=report, cancel=self.job.cancel)
        if self.asked.task == "scan":
            self.found.scan = scans.summary_of(result)
        if self.asked.task == "at":
            self.found.compared = compared_prompt(result)
        self.found.sentences, self.found.table = (result.metadata["summary"][x] for x in ("sentences", "table"))
        return result

    def _reply(self) -> ProbeResult:
        rec: Recording = self._evaluated(cancel=self.job.cancel)
        stop_if_cancelled(self.job.cancel)
        self.found.reply = continuation(rec)
        return ProbeResult({}, {})

    def _repair(self) -> ProbeResult:
        options: dict[str, Any] = {"progress": self.job.report, "cancel": self.job.cancel}
        if self.asked.task in _TRAINED:
            options["checkpoint"] = path = self.session.store.path(TRAININGS, self.job.id, self.found.tuned.handle)
            make_folder(path.parent)
        fix = self._evaluated(**options)
        self.session.store.remove(TRAININGS, self.job.id, self.found.tuned.handle)
        self.found.report, self.found.sentences = fix.report, fix.report.sentences
        result: ProbeResult = fix.result
        return result

    def _hold(self) -> ProbeResult:
        self.job.report(Progress(0, None, "Sharing the weights"))
        prober: Prober = self._evaluated()
        stop_if_cancelled(self.job.cancel)
        how = Derivation(parent=self.found.tuned, repair=self.asked.repair)
        switch = self.switch or self.repair is not None
        held = self.session.models.derive(prober, self.tuned, how, switch=switch)
        self.found.held = NamedModel.of(held.shape)
        return ProbeResult({}, {})

    def _export(self) -> ProbeResult:
        self.job.report(Progress(0, None, "writing and verifying"))
        files = sorted((folder := self._evaluated(writes=True)).iterdir())
        loader = "AutoPeftModelForCausalLM" if self.asked.adapter else "AutoModelForCausalLM"
        self.found.exported = Exported(
            folder=str(folder),
            files=[file.name for file in files],
            size_bytes=sum(file.stat().st_size for file in files),
            python=f"{loader}.from_pretrained({str(folder)!r})",
        )
        return ProbeResult({}, {})

    def _evaluated(self, **more: Any) -> Any:
        return evaluate(self.made, self.tuned.prober, self._supply, **more)

    def _supply(self, named: Reference) -> Any:
        prober, folders = self.tuned.prober, self.session.settings.folders
        match named.kind:
            case "model" if self.base is not None:
                return self.base.prober
            case "corpus":
                return corpora.corpus_of(named, prober, folders, self.job.cancel, Written())
            case "repair" if self.repair is not None:
                return evaluate(
                    call("p.repair.restore", Reference("value", "", "kept", value=self.repair.result)), prober
                )
            case "folder":
                return self.destination()
        return self.recording if named.kind == "recording" else None

    def _require_unchanged(self) -> None:
        """A script that shares a model with the page may change it while the job waits, or between its passes."""
        for held, named in ((self.tuned, self.found.tuned), (self.base, self.found.base)):
            if held is not None and named is not None and held.prober.shape.fingerprint != named.handle:
                raise OtherModelError(f"{named.name} has changed since this was asked for. Choose it again.")
