"""The Prune workspace's measurements of one model. What was measured once is kept."""

from __future__ import annotations

import asyncio
import math
import threading
from functools import partial
from pathlib import Path
from typing import Any

from rikugan.api import Prober
from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError
from rikugan.core.progress import Progress, stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.methods.pruning.export import require_new_folder
from rikugan.methods.pruning.facade import ProgressKeywords
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.pruning.search import CAVEAT
from rikugan.server import corpora
from rikugan.server.common_messages import CorpusChoice, PlanSpec
from rikugan.server.folders import new_folder
from rikugan.server.jobs.sidejobs import SideJobs, SideRun
from rikugan.server.kept import Kept
from rikugan.server.prune.messages import (
    Behaviour,
    Evidence,
    Exported,
    Found,
    LayerScores,
    Prune,
    PruneResult,
    PruneUpdate,
    Quality,
)

_QUICK = ("block_influence", "angular_distance", "measure")
_MOST_RESULTS, _MOST_PLANS = 512, 8
_SECONDS_BETWEEN_LOOKS = 0.2


class Pruner:
    def __init__(self, prober: Prober, side: SideJobs) -> None:
        self._prober, self._side = prober, side
        self._results, self._plans = Kept[str, PruneResult](_MOST_RESULTS), Kept[str, PrunePlan](_MOST_PLANS)
        self._healing = threading.Lock()

    def start(self, asked: Prune) -> SideRun:
        PrunePlan(asked.plan.drop).kept(self._prober.shape)
        run = SideRun(asked.id, PruneUpdate)
        options = ProgressKeywords(progress=run.report, cancel=run.task.cancel)
        if asked.task == "export":
            write = partial(self._export, asked, self._destination(asked), options)
            return self._side.exports.put(run.task.key, self._side.submit(run, "prune", asked.corpus, write))
        key = asked.model_dump_json(include={"task", "count"}) + self._key(asked.plan, asked.corpus)
        work = partial(self._results.remember, key, partial(self._measure, asked, options))
        run.result = self._results.get(key)
        if run.result is not None:
            run.task.finished = True
            return run
        return self._side.submit(run, "measure" if asked.task in _QUICK else "prune", asked.corpus, work)

    async def edits(self, spec: PlanSpec, key: str) -> list[Edit]:
        """For the job `key`. Healing that is still to do takes its turn in a lane, where that id cancels it."""
        run = SideRun(key, PruneUpdate)

        def make() -> list[Edit]:
            return self._plan(spec, ProgressKeywords(progress=False, cancel=run.task.cancel)).edits

        if spec.heal is None or self._plans.get(self._key(spec, spec.heal)) is not None:
            return await asyncio.to_thread(make)
        await self._side.submit(run, "measure", spec.heal, make).task.wait()
        return list(run.result)

    def _plan(self, spec: PlanSpec, options: ProgressKeywords) -> PrunePlan:
        plan, choice = PrunePlan(spec.drop), spec.heal
        plan.kept(self._prober.shape)
        if choice is None or not plan.drop:
            return plan
        if (known := self._plans.get(key := self._key(spec, choice))) is not None:
            return known
        corpus = self._side.corpus(choice, options["cancel"])
        while not self._healing.acquire(timeout=_SECONDS_BETWEEN_LOOKS):  # another lane may be healing this very plan
            stop_if_cancelled(options["cancel"])
            if callable(report := options["progress"]):
                report(Progress(0, None, "waiting for healing"))
        try:
            return self._plans.remember(key, lambda: self._prober.prune.heal(plan, corpus, **options))
        finally:
            self._healing.release()

    def _key(self, plan: PlanSpec, corpus: CorpusChoice) -> str:
        """A file that was changed since is another corpus."""
        read = [choice for choice in (corpus, plan.heal) if choice is not None and choice.source != corpora.SAMPLED]
        states = [corpora.path_of(choice.source, self._side.folders).stat() for choice in read]
        return repr((sorted(plan.drop), plan.heal, corpus, [(state.st_mtime_ns, state.st_size) for state in states]))

    def _measure(self, asked: Prune, options: ProgressKeywords) -> PruneResult:
        pruning, corpus, gone = self._prober.prune, self._side.corpus(asked.corpus, options["cancel"]), asked.plan.drop
        if asked.task in ("measure", "evaluate"):
            plan = self._plan(asked.plan, options)
            return self._evaluated(plan, pruning.evaluate(plan, corpus, quick=asked.task == "measure", **options))
        if asked.task == "search":
            step = pruning.search(asked.count, corpus, without=gone, **options).history[-1]
            return PruneResult(found=Found(evidence=self._evidence(step | {"caveat": CAVEAT}), rounds=step["rounds"]))
        found = getattr(pruning, asked.task)(corpus, **({"without": gone} if asked.task == "damage" else {}), **options)
        listed = {name: [x if math.isfinite(x) else None for x in found[name].tolist()] for name in found.tensors}
        evidence = self._evidence(found.metadata)
        return PruneResult(
            scores=LayerScores(evidence=evidence, score=listed["score"], perplexity=listed.get("perplexity"))
        )

    def _destination(self, asked: Prune) -> Path:
        if not asked.plan.drop:
            raise ArgumentError("The plan removes no layer, so there is nothing to export.")
        return require_new_folder(new_folder(asked.folder, self._side.folders[0]), self._prober.shape.name)

    def _export(self, asked: Prune, folder: Path, options: ProgressKeywords) -> PruneResult:
        pruning, plan = self._prober.prune, self._plan(asked.plan, options)
        chosen = {"step": "choose", "acts": [act.model_dump() for act in asked.acts]}
        plan = PrunePlan(plan.drop, plan.corrections, plan.model, [chosen] * bool(asked.acts) + list(plan.history))
        evaluation = pruning.evaluate(plan, self._side.corpus(asked.corpus, options["cancel"]), **options)
        if callable(report := options["progress"]):
            report(Progress(0, None, "writing and verifying"))
        files = sorted(pruning.export(plan, folder, evaluation=evaluation).iterdir())
        size = sum(file.stat().st_size for file in files)
        exported = Exported(folder=str(folder), files=[file.name for file in files], size_bytes=size)
        return self._evaluated(plan, evaluation).model_copy(update={"exported": exported})

    def _evaluated(self, plan: PrunePlan, evaluation: ProbeResult) -> PruneResult:
        facts = dict(evaluation.metadata)
        return PruneResult(
            quality=Quality(**facts, evidence=self._evidence(facts), healed=sorted(plan.corrections)),
            behaviour=Behaviour(**facts) if "samples" in facts else None,
            notices=[notice for step in plan.history for notice in step.get("notices", ())],
        )

    def _evidence(self, facts: dict[str, Any]) -> Evidence:
        shape = self._prober.shape
        return Evidence.model_validate(
            facts | {"model": shape.name, "revision": shape.revision, "fingerprint": shape.fingerprint}
        )
