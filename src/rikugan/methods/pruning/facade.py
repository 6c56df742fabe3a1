"""`p.prune`"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, Unpack

from rikugan.core.errors import ArgumentError, UnsupportedModelError, require_known
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting, reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Cancel
from rikugan.jobs.choosing import Cluster, executor_for
from rikugan.methods.pruning import building, evaluation, export, healing, scores, search
from rikugan.methods.pruning.measuring import CorpusPasses
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.following import Following
from rikugan.model.surgery import why_not_prunable

Plan = PrunePlan | Iterable[int]


class ProgressKeywords(TypedDict, total=False):
    progress: Reporting
    cancel: Cancel
    cluster: Cluster


class Pruning:
    """A corpus is a `Corpus`, or anything that makes one; all of it is read. With none, the model samples its own."""

    _binding = Following[Binding]()

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def block_influence(self, corpus: Any = None, **options: Unpack[ProgressKeywords]) -> ProbeResult:
        """`score` [layer]: how far each block turns the stream."""
        with self._reading(corpus, "Block Influence", options) as reading:
            return scores.block_influence(reading)

    def angular_distance(self, corpus: Any = None, n: int = 1, **options: Unpack[ProgressKeywords]) -> ProbeResult:
        """`score` [layer]: the angle across the n blocks from each on, over π."""
        with self._reading(corpus, "Angular distance", options) as reading:
            return scores.angular_distance(reading, n)

    def damage(self, corpus: Any = None, *, without: Plan = (), **options: Unpack[ProgressKeywords]) -> ProbeResult:
        """`score` [layer], the KL from the whole model without that layer, and its `perplexity`.

        The layers of `without` are gone throughout, and their scores are NaN.
        """
        with self._reading(corpus, "Damage", options) as reading:
            return scores.damage(reading, _as_plan(without))

    def search(
        self,
        count: int,
        corpus: Any = None,
        *,
        shortlist: int | None = search.SHORTLIST,
        without: Plan = (),
        **options: Unpack[ProgressKeywords],
    ) -> PrunePlan:
        """Choose `count` more layers than `without`, greedily. After one round, `shortlist` are tried; None is all."""
        with self._reading(corpus, "Searching", options) as reading:
            return search.search(reading, count, shortlist, _as_plan(without))

    def heal(
        self, plan: Plan, corpus: Any = None, *, ridge: float | None = None, **options: Unpack[ProgressKeywords]
    ) -> PrunePlan:
        """The plan, with a linear correction before each cut."""
        with self._reading(corpus, "Healing", options) as reading:
            return healing.heal(reading, self._plan(plan), ridge)

    def evaluate(
        self, plan: Plan, corpus: Any = None, *, quick: bool = False, **options: Unpack[ProgressKeywords]
    ) -> ProbeResult:
        """Quality and size in `metadata`, and unless `quick`, speed, samples and lost mechanisms.

        Use text that the plan wasn't made on.
        """
        if options.get("cluster") is not None:
            raise ArgumentError("evaluate builds and times the pruned model in this process. Leave out cluster=.")
        with self._reading(corpus, "Evaluating", options) as reading:
            return evaluation.evaluate(reading, self._plan(plan), quick=quick)

    def build(self, plan: Plan) -> Any:
        """The pruned transformers model, in memory. It shares its unchanged weights with the original."""
        checked = self._plan(plan)
        return building.build(self._binding, checked)

    def export(self, plan: Plan, folder: PathLike, *, evaluation: ProbeResult | None = None) -> Path:
        """Write a new Hugging Face folder, and verify it by loading it. `evaluation` goes on its model card."""
        checked = self._plan(plan)
        return export.export(self._binding, checked, folder, evaluation)

    def _plan(self, given: Plan) -> PrunePlan:
        if reason := why_not_prunable(self._binding.latest(read=True)):
            raise UnsupportedModelError(f"{self._binding.shape.name} can't be pruned: {reason}.")
        plan = _as_plan(given)
        plan.kept(self._binding.shape)
        return plan

    @contextmanager
    def _reading(self, corpus: Any, title: str, options: ProgressKeywords) -> Iterator[CorpusPasses]:
        require_known(options, ProgressKeywords.__optional_keys__)
        with (
            executor_for(self._binding.latest(read=True), options.get("cluster"), options.get("cancel")) as executor,
            reporting(options.get("progress", True), title) as report,
        ):
            yield CorpusPasses(executor, corpus, report)


def _as_plan(given: Plan) -> PrunePlan:
    return given if isinstance(given, PrunePlan) else PrunePlan(given)
