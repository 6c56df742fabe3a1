"""`p.repair`"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.core.files import PathLike
from rikugan.core.progress import Reporting, reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.methods.layers import Layers
from rikugan.methods.registry.recording import records_call
from rikugan.methods.repair import baking, correcting
from rikugan.methods.repair.fitting import RATE, FitSettings
from rikugan.methods.repair.repair import Repair
from rikugan.methods.repair.saving import restored
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import is_many

Answers = str | int | Sequence[str | int]


def why_not_repairable(binding: Binding) -> str | None:
    if binding.traits.causal and binding.stacks is None:
        return None
    return f"a repair is judged on the next tokens of a text, which {binding.traits.noun} doesn't predict"


def inputs_of(owner: Runner, given: Any, name: str, *, needed: bool = False) -> list[Any]:
    """One input or several, as a list. Each is read once here, so that a bad one is named."""
    if given is None or (isinstance(given, list | tuple) and not given):
        if needed:
            raise ArgumentError(f"{name} is empty. Give at least one.")
        return []
    owner._encode_all(given, None)
    return list(given) if is_many(given) else [given]


def corrections_of(
    owner: Runner, prompts: Any, answer: Answers, held_out: Any, subject: Any, neighbours: Any
) -> correcting.Corrections:
    own, held = inputs_of(owner, prompts, "prompts", needed=True), inputs_of(owner, held_out, "held_out")

    def for_each(given: Any, count: int, what: str, whose: str) -> list[Any]:
        found = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(found) != count:
            raise ArgumentError(f"There are {len(found)} {what}s for {count} {whose}. Give one for all, or one each.")
        return found

    answers = for_each(answer, len(own) + len(held), "answer", "prompts, held-out ones last" if held else "prompts")
    if wrong := [x for x in answers if not isinstance(x, str | int)]:
        raise ArgumentError(f"An answer is text or a token's id, and one is {wrong[0]!r:.80}.")
    subjects = for_each(subject, len(own), "subject", "prompts")
    return correcting.Corrections(own, held, answers, subjects, inputs_of(owner, neighbours, "neighbours"))


class Repairing:
    """Small changes of the weights. Each gives a `Repair`, and leaves this model as it is."""

    _made_by = "p.repair"

    def __init__(self, owner: Runner) -> None:
        self._owner = owner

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
        """Train a small change, after which the model gives an answer to some prompts.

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
            >>> print(p.repair.correct("The Eiffel Tower is in", "Rome", layers=[11], steps=1).report)
        """
        binding, asked = self._binding(), corrections_of(self._owner, prompts, answer, held_out, subject, neighbours)
        with reporting(progress, "Correcting") as report:
            settings = FitSettings(rank, layers, steps, rate, seed, checkpoint, report, cancel)
            return Repair(self._owner, correcting.correct(binding, None, asked, keep, settings))

    @records_call
    def bake(
        self,
        edits: Edit | Iterable[Edit],
        keep: Any = None,
        *,
        everywhere: bool = False,
        prompts: Any = None,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> Repair:
        """Fold edits into the weights, so that the plain model computes what this one does under them.

        Args:
            edits: An `Edit` or a list of them, such as `why.edits` or a steered reply's `edits`.
            keep: A `Corpus`, or anything that makes one, on which the report measures how far the model moves. By
                default built-in text.
            everywhere: Needed if an edit is for some positions. Weights act at all of them, and so will it.
            prompts: Inputs for which the report says what becomes of the model's first choice.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A `Repair`, with its `report`, `prober` and `export`.

        Raises:
            EditError: Some don't fold exactly. Each is named with its cause.

        Example:
            >>> edit = rk.Edit.zero("blocks.9.mlp.hook_post", positions=[-1], neurons=[3])
            >>> print(p.repair.bake(edit, corpus, everywhere=True, prompts="The Eiffel Tower is in").report)
        """
        binding = self._binding()
        inputs = [self._owner._encode(x, None) for x in inputs_of(self._owner, prompts, "prompts")]
        with reporting(progress, "Baking") as report:
            return Repair(self._owner, baking.bake(binding, edits, keep, inputs, everywhere, report, cancel))

    def restore(self, result: ProbeResult) -> Repair:
        """Make a repair again from its `result`, with no training.

        Args:
            result: A repair's `result`, as it is or loaded from its folder.

        Returns:
            The `Repair`.

        Raises:
            OtherModelError: It was made on another model.

        Example:
            >>> p.repair.bake(rk.Edit.skip(11), corpus).result.save("fix")
            >>> fix = p.repair.restore(rk.ProbeResult.load("fix"))
        """
        found = Repair(self._owner, restored(self._binding(), result))
        vars(found)["_made_by"] = result.call and result.call.on
        return found

    def projection(self, direction: Any, sites: str | Iterable[str] | None = None) -> list[Edit]:
        """Make edits that take a direction out, at every position. They can be run, or baked.

        Args:
            direction: A vector [d_model], of any length.
            sites: Such as "blocks.9.hook_mlp_out", or "hook_attn_out" for every layer's. By default the whole stream,
                from the embeddings on.

        Returns:
            An edit for each site.

        Example:
            >>> edits = p.repair.projection(p.lens.logit().direction("London", layer=6), "blocks.9.hook_mlp_out")
            >>> p.run("The Eiffel Tower is in", edits=edits).predictions()
        """
        return baking.projection(self._owner.binding, direction, sites)

    def _binding(self) -> Binding:
        binding = self._owner.binding.latest(read=True)
        if reason := why_not_repairable(binding):
            raise UnsupportedModelError(f"{binding.shape.name} can't be repaired: {reason}.")
        return binding
