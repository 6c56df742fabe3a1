"""`ModelDiff`: what `rk.diff` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rikugan.core.call import Call, call
from rikugan.core.errors import ArgumentError, UnsupportedModelError, at_least
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting, reporting
from rikugan.data.corpus import as_corpus
from rikugan.engine.runner import Many, Runner
from rikugan.engine.runs import Cancel
from rikugan.jobs.choosing import Cluster
from rikugan.methods.diff.activations import activation_changes
from rikugan.methods.diff.at import at_prompt
from rikugan.methods.diff.locating.result import DiffLocation, locate, split
from rikugan.methods.diff.pair import ModelPair, StandIn, comparable, fitted_size, model_reference
from rikugan.methods.diff.results import DiffReport
from rikugan.methods.diff.scanning import DiffScan, scan
from rikugan.methods.diff.spectra import MOST_DIRECTIONS
from rikugan.methods.diff.weights import weight_changes
from rikugan.methods.layers import Layers
from rikugan.methods.registry.recording import records_call
from rikugan.methods.repair.correcting import correct
from rikugan.methods.repair.facade import Answers, corrections_of, inputs_of
from rikugan.methods.repair.fitting import RATE, FitSettings
from rikugan.methods.repair.repair import Repair
from rikugan.methods.repair.undoing import undo
from rikugan.model.inputs.prompts import Input


class ModelDiff:
    """Made by `rk.diff`. `base` and `tuned` are its two Probers, and each call takes them as they are then."""

    def __init__(self, base: Runner, tuned: Runner | None = None) -> None:
        self._source, self._alone, self.tuned = base, tuned is None, base if tuned is None else tuned
        self._made: tuple[StandIn, Runner] | None = None
        comparable(self.base.binding, self.tuned.binding)

    @property
    def base(self) -> Runner:
        """The first model. With an adapter off or its vocabulary resized, it is a second one on the same weights."""
        if (wanted := self._stand_in()) is None:
            return self._source
        if self._made is None or self._made[0] != wanted:
            kind: Any = type(self._source)
            model, processor = wanted.model(), self.tuned.binding.processor
            try:
                self._made = wanted, kind(model, processor, revision=wanted.source.shape.revision)
            except UnsupportedModelError:  # the source was given a spec
                self._made = wanted, kind(model, processor, spec=wanted.source.spec)
        return self._made[1]

    @records_call
    def scan(
        self, corpus: Any, top: int = 20, *, cluster: Cluster = None, progress: Reporting = True, cancel: Cancel = None
    ) -> DiffScan:
        """Find where the two models' predictions differ most.

        Args:
            corpus: A `Corpus`, or anything that makes one. By default its windows have 128 tokens.
            top: How many triggers to list.
            cluster: A Dask scheduler's address, or a client. Each of its workers loads both models.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `kl` [window, pos]: KL(tuned ‖ base) of the prediction made at each token, and NaN past a window's end.
            `triggers` groups the worst contexts by their last token.

        Example:
            >>> rk.diff(p, p).scan(corpus).triggers
        """
        with reporting(progress, "Scanning") as report:
            pair, count = self._pair(), at_least(top, 1, "top")
            return scan(pair, self._stand_in(), as_corpus(corpus), count, cluster, report, cancel)

    @records_call
    def at(self, prompt: Input, *, progress: Reporting = True, cancel: Cancel = None) -> DiffReport:
        """Run both models on one input, and measure where they part.

        Args:
            prompt: Text, token ids, chat messages or a `Prompt`.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `kl` [pos]; `drift`, `attn_drift` and `mlp_drift` [layer, pos]; and `head_drift` [layer, head, pos]. A drift
            is the length of tuned − base over that of the base's stream. `metadata` has `base_predictions` and
            `tuned_predictions`, after the last token.

        Example:
            >>> print(rk.diff(p, p).at("The Eiffel Tower is in"))
        """
        with reporting(progress, "Comparing"):
            return at_prompt(self._pair(), self.tuned._encode(prompt, None), cancel)

    @records_call
    def weights(self, directions: int = 2, *, progress: Reporting = True, cancel: Cancel = None) -> DiffReport:
        """Measure how far each weight moved, in how many directions, and which words those read and write.

        Args:
            directions: How many of each matrix's leading directions to read as words, up to 16. With 0, no model runs.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `size` [weight], the change's norm over the base's; and for matrices, its `effective_rank`.
            `layer_size` and `layer_rank` [layer, matrix] are the same for the blocks. `metadata["directions"]` has each
            direction's `share` of its matrix's change, and the words that it `reads` and `writes`.

        Example:
            >>> rk.diff(p, p).weights().top(3)
        """
        if at_least(directions, 0, "directions") > MOST_DIRECTIONS:
            raise ArgumentError(f"directions is {directions}, and at most {MOST_DIRECTIONS} are found.")
        with reporting(progress, "Comparing weights") as report:
            return weight_changes(self._pair(), directions, report, cancel)

    @records_call
    def activations(
        self, corpus: Any, lens: Any = None, *, progress: Reporting = True, cancel: Cancel = None
    ) -> DiffReport:
        """Measure how far the stream drifts in each layer.

        Args:
            corpus: A `Corpus`, or anything that makes one.
            lens: A logit, tuned or Jacobian lens of either model, to read the mean differences through. By default they
                are read as a why's parts are.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `drift` and `shared` [layer], and `mean_difference` [layer, d_model]. `metadata["words"]` has the words
            that each layer's mean difference writes, or none where that reads as noise.

        Example:
            >>> rk.diff(p, p).activations(corpus)["drift"]
        """
        with reporting(progress, "Comparing activations") as report:
            return activation_changes(self._pair(), as_corpus(corpus), lens, report, cancel)

    @records_call
    def locate(
        self,
        prompts: Many,
        metric: Any = None,
        *,
        held_out: float | Many = 0.5,
        head_layers: int = 3,
        directions: bool = True,
        seed: int = 0,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> DiffLocation:
        """Find the weights that hold a change, by giving the tuned model the base's for a part at a time.

        Args:
            prompts: Inputs that each end where the change shows.
            metric: Such as `rk.LogProb(" word")`; or a list with one for each prompt, the held-out ones last. By
                default KL(run ‖ base) of the next token.
            held_out: The share of the prompts that is only measured on, or other prompts for that.
            head_layers: In how many layers to revert each head: those whose attention matters most.
            directions: Whether to revert the leading singular directions of the changed matrices. It takes gradients.
            seed: For what is held out, and for the controls.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The share of the models' gap that goes, on the held-out prompts: `removed` [layer, part], `head_removed`
            [layer, head] and `direction_removed` [direction], with intervals. `sets` has the best small set of each
            kind with its control, and `verdict` says whether the change is localised or diffuse.

        Example:
            >>> print(rk.diff(p, p).locate(["Rome is in", "Paris is in", "The river", "The sea"]))
        """
        pair, count = self._pair(), at_least(head_layers, 0, "head_layers")
        others = held_out if isinstance(held_out, int | float) else self.tuned._encode_all(held_out, None)
        every, places = split(self.tuned._encode_all(prompts, None), others, seed)
        with reporting(progress, "Locating") as report:
            return locate(
                pair,
                every,
                places,
                metric,
                head_layers=count,
                directions=directions,
                seed=seed,
                report=report,
                cancel=cancel,
            )

    @records_call
    def undo(
        self,
        prompts: Any,
        keep: Any = None,
        *,
        held_out: Any = None,
        reply: int | None = None,
        rank: int = 4,
        layers: Layers = None,
        steps: int | None = None,
        rate: float = RATE,
        seed: int = 0,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> Repair:
        """Train a small change, after which the tuned model answers some prompts as the base does.

        Args:
            prompts: One input or several, as text, ids or chats, after which the habit shows. Of four or more, a
                quarter is held out.
            keep: A `Corpus`, or anything that makes one, on which it should stay as it is. Put the habits that are to
                stay in it; or list prompts that set them off beside it, as in `[corpus, prompt, …]`.
            held_out: Other prompts to report on. Then every prompt is trained on.
            reply: Over how many tokens the habit shows. By default 1 if the models clearly differ at the first token
                after a text, and otherwise 24.
            rank: Of the change to each attention's and each MLP's output matrix.
            layers: Those to change. By default all.
            steps: The most steps of training. By default 16, or one for each prompt if that is more; over replies,
                twice as many.
            rate: Adam's learning rate at the start.
            seed: For what is held out, and for the change's start.
            checkpoint: A file, written every two minutes and on any interruption. The same call resumes from it.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A `Repair`, with its `report`, `prober` and `export`. Neither model is altered.

        Example:
            >>> print(rk.diff(p, p).undo("Rome is in", rk.Corpus("book.txt", 32, 9), reply=1, steps=1).report)
        """
        own, held = inputs_of(self.tuned, prompts, "prompts", needed=True), inputs_of(self.tuned, held_out, "held_out")
        with reporting(progress, "Undoing") as report:
            settings = FitSettings(rank, layers, steps, rate, seed, checkpoint, report, cancel)
            return Repair(self.tuned, undo(self._pair(), own, keep, held, reply, settings))

    @records_call
    def correct(
        self,
        prompts: Any,
        answer: Answers,
        keep: Any = None,
        *,
        held_out: Any = None,
        subject: str | Sequence[str] | None = None,
        neighbours: Any = None,
        rank: int = 4,
        layers: Layers = None,
        steps: int | None = None,
        rate: float = RATE,
        seed: int = 0,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> Repair:
        """As `p.repair.correct` on the tuned model, while its habits in `keep` are found, held and reported.

        Args:
            prompts: One input or several, as text or chats. Of four or more wordings of a fact, a quarter is held out.
            answer: The text that should follow, of any length; or one for each prompt, and then for each held-out one.
            keep: A `Corpus`, or anything that makes one, on which it should stay as it is. By default built-in text.
            held_out: Other wordings to report on. Then every prompt is trained on.
            subject: The words of the prompts that the fact is about, or those of each. By default a span called
                "subject", or else the name that the prompts share. Other names in its place keep their answers.
            neighbours: Prompts whose answers must stay as they are.
            rank: Of the change to each attention's and each MLP's output matrix.
            layers: Those to change. By default all.
            steps: The most steps of training. By default 16, or one for each prompt if that is more.
            rate: Adam's learning rate at the start.
            seed: For what is held out, and for the change's start.
            checkpoint: A file, written every two minutes and on any interruption. The same call resumes from it.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A `Repair`, with its `report`, `prober` and `export`.

        Example:
            >>> print(rk.diff(p, p).correct("The Eiffel Tower is in", "Rome", layers=[11], steps=1).report)
        """
        pair, asked = self._pair(), corrections_of(self.tuned, prompts, answer, held_out, subject, neighbours)
        with reporting(progress, "Correcting") as report:
            settings = FitSettings(rank, layers, steps, rate, seed, checkpoint, report, cancel)
            return Repair(self.tuned, correct(pair.tuned, pair.base, asked, keep, settings))

    def _pair(self) -> ModelPair:
        for runner in dict.fromkeys((self._source, self.tuned)):
            runner.binding.latest(read=True)
        base = self.base
        return comparable(base.binding.latest(read=base is not self._source), self.tuned.binding)

    def _stand_in(self) -> StandIn | None:
        source = self._source.binding
        size = None if self._alone else fitted_size(source, self.tuned.binding)
        return StandIn(source, size) if self._alone or size else None

    @property
    def _made_by(self) -> Call:
        given = {"tuned": self.tuned} if self._alone else {"base": self._source, "tuned": self.tuned}
        return call("rk.diff", *(model_reference(runner.binding, name) for name, runner in given.items()))

    def __repr__(self) -> str:
        return f"<ModelDiff of {ModelPair(self.base.binding, self.tuned.binding).names()}>"
