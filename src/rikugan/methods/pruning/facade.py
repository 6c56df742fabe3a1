"""`p.prune`"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting, reporting
from rikugan.core.results.result import ProbeResult
from rikugan.data.corpus import as_corpus
from rikugan.engine.runs import Cancel
from rikugan.jobs.choosing import Cluster, executor_for
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.pruning import building, evaluation, export, healing, scores, search
from rikugan.methods.pruning.distilling.distilled import Distilled
from rikugan.methods.pruning.distilling.merging import TrainedChange
from rikugan.methods.pruning.distilling.reading import TOKENS
from rikugan.methods.pruning.distilling.training import RANK, DistillSettings, distill
from rikugan.methods.pruning.measuring import CorpusPasses
from rikugan.methods.pruning.pairs import pair_cost
from rikugan.methods.pruning.plan import PrunePlan
from rikugan.methods.registry.recording import records_call
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.up_to_date import UpToDate
from rikugan.model.surgery import why_not_prunable

Plan = PrunePlan | Iterable[int]


class Pruning:
    """A corpus is a `Corpus`, or anything that makes one; all of it is read. With none, the model samples its own."""

    _binding = UpToDate[Binding]()

    _made_by = "p.prune"

    def __init__(self, binding: Binding, make_prober: Callable[..., Any]) -> None:
        self._binding, self._make_prober = binding, make_prober

    @records_call
    def block_influence(
        self, corpus: Any = None, *, progress: Reporting = True, cancel: Cancel = None, cluster: Cluster = None
    ) -> ProbeResult:
        """Score how far each block turns the stream: 1 − the mean cosine of its input and output.

        It takes one pass for each window. It sees direction only, so a low score only suggests a layer to test.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. All of it is read.
                With none, the model samples its own.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` [layer].

        Example:
            >>> p.prune.block_influence(corpus)["score"]
        """
        with self._reading(corpus, "Block Influence", progress, cancel, cluster) as reading:
            return scores.block_influence(reading)

    @records_call
    def angular_distance(
        self,
        corpus: Any = None,
        n: int = 1,
        *,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Score the angle by which the stream turns across n blocks, at each window's last token.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. All of it is read.
                With none, the model samples its own.
            n: How many blocks in a row.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` [layer]: the angle across the n blocks from each on, over π.

        Example:
            >>> p.prune.angular_distance(corpus, n=2)["score"]
        """
        with self._reading(corpus, "Angular distance", progress, cancel, cluster) as reading:
            return scores.angular_distance(reading, n)

    @records_call
    def damage(
        self,
        corpus: Any = None,
        *,
        without: Plan = (),
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Measure what the loss of each layer does to the model's predictions.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. All of it is read.
                With none, the model samples its own.
            without: A plan or a list of layers that are gone throughout. Their scores are NaN.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` [layer], the KL from the whole model without that layer; and `perplexity` [layer]. A classifier or
            an embedding model has no perplexity, and `metadata["measure"]` names its score.

        Example:
            >>> p.prune.damage(corpus, without=[3])["score"]
        """
        with self._reading(corpus, "Damage", progress, cancel, cluster) as reading:
            return scores.damage(reading, _as_plan(without))

    def search(
        self,
        count: int,
        corpus: Any = None,
        *,
        shortlist: int | None = search.SHORTLIST,
        without: Plan = (),
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> PrunePlan:
        """Choose layers to drop, greedily: drop the one that leaves the least loss, measure again, and repeat.

        Args:
            count: How many layers to choose.
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. All of it is read.
                With none, the model samples its own.
            shortlist: After the first round, try only so many of the least harmful. None tries all.
            without: A plan or a list of layers to go on from. They don't count towards `count`.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            The plan.

        Example:
            >>> p.prune.search(1, corpus).drop
        """
        with self._reading(corpus, "Searching", progress, cancel, cluster) as reading:
            return search.search(reading, count, shortlist, _as_plan(without))

    def heal(
        self,
        plan: Plan,
        corpus: Any = None,
        *,
        ridge: float | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> PrunePlan:
        """Repair each cut with a linear correction to the MLP before it, fitted by ridge regression.

        Give it about ten times more tokens than the model is wide. A cut that can't be healed is warned of.

        Args:
            plan: A `PrunePlan`, or a list of layers to drop.
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. All of it is read.
                With none, the model samples its own.
            ridge: The strength of the regularisation. By default it is chosen on text that the fit didn't see, and a
                cut that every correction makes worse gets none.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            A new plan, with its `corrections` [d_model, d_model] by layer.

        Raises:
            UnsupportedModelError: This model can't be pruned.

        Example:
            >>> plan = p.prune.heal([3, 4], corpus)
        """
        with self._reading(corpus, "Healing", progress, cancel, cluster) as reading:
            return healing.heal(reading, self._plan(plan), ridge)

    @records_call
    def distill(
        self,
        plan: Plan,
        corpus: Any,
        tokens: int = TOKENS,
        *,
        rank: int = RANK,
        rate: float = 1.0,
        seed: int = 0,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> Distilled:
        """Train the pruned model to predict what the whole one does. The loaded model is not changed.

        Args:
            plan: A `PrunePlan`, best a healed one, or a list of layers to drop.
            corpus: A `Corpus`, or anything that makes one, such as a file's name. It is read from its start.
            tokens: The most that are read, each once. A few of them are held out, to choose the step that is kept.
            rank: Of the change to each matrix. It is cut to the narrowest matrix.
            rate: Multiplies the size of the steps, which is set from the model and the damage.
            seed: For the order of the windows, and the change's start.
            checkpoint: A file that is saved as it goes. The same call goes on from there.
            progress: False hides the progress bar. A function gets each report, whose `partial()` is the curve so far.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The distilled model, with its `curve`. `evaluate`, `build` and `export` take it in place of a plan.

        Raises:
            UnsupportedModelError: This model can't be pruned, or writes no text.
            MemoryBudgetError: The gradients of one window don't fit.

        Example:
            >>> p.prune.distill([3, 4], rk.Corpus("book.txt", window=8), tokens=24).curve["kl"]
        """
        checked, settings = self._plan(plan), DistillSettings(tokens, rank, rate, seed)
        with reporting(progress, "Distilling") as report:
            return distill(
                self._binding, checked, as_corpus(corpus), settings, checkpoint, self._make_prober, report, cancel
            )

    @records_call
    def evaluate(
        self,
        plan: Plan | Distilled,
        corpus: Any = None,
        *,
        quick: bool = False,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Build the pruned model, and measure it beside the original.

        Args:
            plan: A `PrunePlan`, or a list of layers to drop; or what `distill` gave.
            corpus: Text that the plan wasn't made on. With none, the model samples its own.
            quick: Leave out the speed, the samples and the lost mechanisms.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: Must be None, since the pruned model is built and timed in this process.

        Returns:
            A result whose `metadata` has "perplexity", "original_perplexity", "kl", "top1_agreement" and
            "n_parameters"; and unless `quick`, "speedup", "samples" and "mechanisms". A classifier or an embedding
            model has no perplexities. An embedding's one figure is "cosine_distance", and that of a head with no
            softmax is "logit_change".

        Raises:
            UnsupportedModelError: This model can't be pruned.

        Example:
            >>> p.prune.evaluate([3, 4], corpus, quick=True).metadata["perplexity"]
        """
        if cluster is not None:
            raise ArgumentError("evaluate builds and times the pruned model in this process. Leave out cluster=.")
        with self._reading(corpus, "Evaluating", progress, cancel, cluster) as reading:
            whole, (checked, trained) = reading.binding, self._subject(plan)
            with building.running(whole, checked, trained) as pruned:
                digest = building.digest_of_model(whole, checked, trained)
                return evaluation.evaluate(reading, checked, pruned, digest, quick=quick)

    @records_call
    def evaluate_pairs(
        self,
        plan: Plan | Distilled,
        pairs: Any,
        metric: Metrics = None,
        *,
        bos: bool | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> ProbeResult:
        """Score your own task on the whole model and on the pruned one, with 95% intervals.

        Args:
            plan: A `PrunePlan`, or a list of layers to drop; or what `distill` gave.
            pairs: `Pair`s, as `rk.read_pairs` gives them, whose clean prompts are run. Or inputs, with a `metric`.
            metric: One for all, or one for each. By default each pair's own. `rk.KL()` is from the whole model.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `original_score`, `score` and their `change` [example], each with a `_mean`, `_low` and `_high`. For logit
            differences, `metadata` counts those above zero in "original_n_right" and "n_right".

        Raises:
            UnsupportedModelError: This model can't be pruned.

        Example:
            >>> pairs = [rk.Pair("The Eiffel Tower is in", "The Big Ben is in", " Paris", " London")]
            >>> p.prune.evaluate_pairs([3, 4], pairs)["change_mean"]
        """
        (checked, trained), whole = self._subject(plan), self._binding
        examples = gather(whole, pairs, metric=metric, bos=bos)
        with reporting(progress, "Scoring pairs") as report, building.running(whole, checked, trained) as pruned:
            facts = {"drop": list(checked.drop), "plan_digest": building.digest_of_model(whole, checked, trained)}
            return pair_cost(whole, pruned, examples, facts, report, cancel)

    def build(self, plan: Plan | Distilled) -> Any:
        """Make the pruned model in memory.

        Args:
            plan: A `PrunePlan`, or a list of layers to drop; or what `distill` gave.

        Returns:
            A transformers model, which shares its unchanged weights with the original.

        Raises:
            UnsupportedModelError: This model can't be pruned.

        Example:
            >>> small = rk.Prober(p.prune.build([10, 11]), p.processor)
        """
        checked, trained = self._subject(plan)
        return building.build(self._binding, checked, trained)

    def export(self, plan: Plan | Distilled, folder: PathLike, *, evaluation: ProbeResult | None = None) -> Path:
        """Write the pruned model as a Hugging Face folder, and verify it by loading it.

        Args:
            plan: A `PrunePlan`, or a list of layers to drop; or what `distill` gave.
            folder: A new folder. Nothing is ever replaced.
            evaluation: What `evaluate` gave for this very plan. It goes on the model card.

        Returns:
            The folder.

        Raises:
            FileError: Something is there already.
            UnsupportedModelError: This model can't be pruned.

        Example:
            >>> small = rk.load(p.prune.export([10, 11], "small"))
        """
        checked, trained = self._subject(plan)
        return export.export(self._binding, checked, folder, evaluation, trained)

    def _subject(self, given: Plan | Distilled) -> tuple[PrunePlan, TrainedChange | None]:
        if isinstance(given, Distilled):
            return self._plan(given._with_history()), given._trained
        return self._plan(given), None

    def _plan(self, given: Plan) -> PrunePlan:
        if reason := why_not_prunable(self._binding.latest(read=True)):
            raise UnsupportedModelError(f"{self._binding.shape.name} can't be pruned: {reason}.")
        plan = _as_plan(given)
        plan.kept(self._binding.shape)
        return plan

    @contextmanager
    def _reading(
        self, corpus: Any, title: str, progress: Reporting, cancel: Cancel, cluster: Cluster
    ) -> Iterator[CorpusPasses]:
        with (
            executor_for(self._binding.latest(read=True), cluster, cancel) as executor,
            reporting(progress, title) as report,
        ):
            yield CorpusPasses(executor, corpus, report)


def _as_plan(given: Plan) -> PrunePlan:
    if isinstance(given, Distilled):
        raise ArgumentError("This takes a plan, and a distilled model is more. Give its `plan`, or use its `prober()`.")
    return given if isinstance(given, PrunePlan) else PrunePlan(given)
