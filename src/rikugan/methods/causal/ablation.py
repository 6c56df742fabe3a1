"""Ablation: replace a part of a site by zeros, by its mean over reference prompts, or by its value in one of them.

Zeros are simple, but no run ever has them, so they can overstate a part's role. Position 0 is an attention sink, so it
is replaced only by other first positions, and no other position is given a sink's values.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import KW_ONLY
from functools import partial
from typing import Annotated, Any, Literal, get_args

from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, whole_number
from rikugan.core.positions import ENCODER, Onward, resolve, within
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.edits.placing import without_idle
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits
from rikugan.jobs.choosing import Cluster
from rikugan.methods.causal.inputs.examples import Metrics, gather, listed
from rikugan.methods.causal.inputs.joint_reference import JointReference
from rikugan.methods.causal.inputs.pairs import Pair
from rikugan.methods.causal.inputs.reference import AblationReference, neutral_inputs
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.replacing import (
    EditOf,
    Layout,
    Over,
    OverOption,
    Replacing,
    SiteName,
    chosen_parts,
    from_values,
    replacing_edit,
    site_for,
)
from rikugan.methods.causal.sweep.trials import Measured, Trial, Trials
from rikugan.methods.layers import Layers
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import InJson, MethodOptions, OptionUse
from rikugan.methods.registry.recording import records_call
from rikugan.methods.registry.shared import (
    ExpertsOption,
    HeadsOption,
    JointOption,
    LayersOption,
    NeuronsOption,
    PositionsOption,
    ToleranceOption,
)
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded, encode
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

Mode = Literal["zero", "mean", "resample"]


class Ablation(Replacing):
    """Made by `p.causal.ablate`. `run` sweeps it, and `edits` gives it as edits."""

    def __init__(
        self, binding: Binding, site: str, over: Over, layers: Layers, mode: Mode, seed: int = 0, **choice: Any
    ) -> None:
        super().__init__(binding, site, over, layers, **choice)
        if mode not in get_args(Mode):
            raise ArgumentError(f"mode is {mode!r}, but it must be one of {', '.join(get_args(Mode))}.")
        if mode != "zero" and self.kind in sites.SQUARE:
            raise ArgumentError(f"Other prompts' {self.kind} has other keys. Ablate z, or patch between a pair.")
        if self.kind == sites.SCORES:
            raise ArgumentError("Scores of zero mean even attention, not none. Use knockout, or temperature.")
        self.mode, self.seed = mode, whole_number(seed, "seed")
        self._reference: AblationReference | JointReference | None = None

    @records_call
    def run(
        self,
        x: Any,
        metric: Metrics = None,
        *,
        reference: Any = None,
        bos: bool | None = None,
        edits: Edits = None,
        tolerance: float | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Ablate each part in turn, and score the run.

        Args:
            x: Text, token ids, chat messages or a `Prompt`; an `rk.Pair`, of which the clean prompt is run; or a list
                of these.
            metric: Such as `rk.LogitDiff`, or a list with one for each input. By default a pair's own answers are
                scored.
            reference: The inputs that means and samples come from. By default the corrupt prompts of `rk.Pair`s, and
                otherwise neutral sentences or images.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            edits: In force in the baseline and in every experiment.
            tolerance: A cell stops taking examples once its interval is within ± this, in the metric's units.
                `count` says how many it took. By default every cell takes all.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, layer, column], and `mean_effect` [layer, column] with its interval.

        Example:
            >>> p.causal.ablate(layers=[9], mode="mean").run("The Eiffel Tower is in", rk.LogProb(" Paris")).top(3)
        """
        options = SweepKeywords(edits=edits, tolerance=tolerance, progress=progress, cancel=cancel, cluster=cluster)
        inputs = listed(x)
        examples = gather(self.binding, inputs, None, metric, bos=bos)
        if reference is None and all(isinstance(given, Pair) for given in inputs):
            reference = [pair.corrupt for pair in inputs]
        longest = max(len(case.base.ids) for example in examples for case in example.cases)
        facts = {
            "mode": self.mode,
            "seed": self.seed,
            "reference": self._refer(reference, longest, bos, options.get("cancel")),
        }
        layout = self.lay_out(examples, "ablate", facts)
        return run_grid(self.binding, examples, layout.grid, partial(self.experiment, layout), **options)

    def edits(self, x: Any, *, reference: Any = None, bos: bool | None = None) -> list[Edit]:
        """Ablate all the chosen layers and units at once.

        Zeros and means reach future tokens too; resampling can't.

        Args:
            x: Text, token ids, chat messages, an image, a `Prompt`, or a recording, for the positions that it has.
            reference: The inputs that means and samples come from. By default neutral sentences or images.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.

        Returns:
            Edits for `run` or `generate` on this input.

        Example:
            >>> edits = p.causal.ablate(layers=[9], heads=[9], mode="mean").edits("The Eiffel Tower is in")
            >>> p.run("The Eiffel Tower is in", edits).predictions()
        """
        if isinstance(x, Recording):
            x = Encoded(x.recipe.token_ids[: x.n_positions], x.recipe.spans, x.recipe.bos, x.recipe.media)
        prompt = encode(self.binding, x, bos)
        length, chosen = len(prompt.ids), resolve(self.positions, len(prompt.ids), prompt.spans)
        self._refer(reference, length, bos, None)
        drawing = self._reference if self.mode == "resample" else None
        with nullcontext() if drawing is None else drawing.drawn([(0, length)]):
            n = length + 1 if drawing is None else length
            by_site = {site: self._values(site, prompt, n, 0) for site in self.layers.present.values()}
        edits = []
        for site, values in by_site.items():
            if not isinstance(chosen, Onward) or self.mode == "resample":
                edits.append(replacing_edit(site, values, sorted(within(chosen, length)), self.units))
                continue
            later = self.binding.shape.source_length(prompt.ids) + 1
            if first := [at for at in self.binding.shape.working(site, prompt.ids) if chosen.start <= at < later]:
                edits.append(replacing_edit(site, values, first, self.units))
            onward = slice(max(later, chosen.start), None)
            edits.append(replacing_edit(site, values, [later], self.units).replace(positions=onward))
        edits = without_idle(edits, self.binding.shape, prompt) or edits
        return [edit.replace() for edit in edits]  # each with a copy of its own, on the host

    def _refer(self, given: Any, length: int, bos: bool | None, cancel: Cancel) -> str | None:
        if self.mode == "zero":
            return None
        binding = self.binding
        inputs = neutral_inputs(binding, length, bos) if given is None else listed(given)
        wanted = list(self.layers.present.values())
        taken = (binding, inputs, bos, wanted, self.seed, cancel)
        self._reference = (
            JointReference(*taken) if binding.stacks else AblationReference(*taken, parallel=given is not None)
        )
        if given is not None:
            return f"{len(inputs)} given prompts"
        return "neutral sentences" if binding.traits.reads_text else "neutral images"

    def experiment(self, layout: Layout, trials: Trials) -> Measured:
        drawing = self._reference if self.mode == "resample" else None
        with nullcontext() if drawing is None else drawing.drawn([(x.number, x.case.prompt_length) for x in trials]):
            yield from super().experiment(layout, trials)

    def replacement(self, trial: Trial) -> EditOf:
        sizes = (trial.base.length, trial.number, len(trial.case.term.suffix))
        return from_values(lambda site: self._values(site, trial.base.prompt, *sizes), joint=self.joint)

    def _values(self, site: Site, prompt: Encoded, length: int, number: int, answer: int = 0) -> Tensor | None:
        if self._reference is None:
            return None
        if isinstance(self._reference, JointReference):
            place = (site, len(prompt.spans[ENCODER]), length)
            return self._reference.mean(*place) if self.mode == "mean" else self._reference.draw(*place, number)
        return (
            self._reference.mean(site, length)
            if self.mode == "mean"
            else self._reference.draw(site, length, number, answer)
        )


@register_method(
    "ablate",
    title="Ablation",
    question="What does the answer lose without each part?",
    returns="`mean_effect` [layer, column] with its interval, and each example's `effect`.",
    group="Causal",
    path="causal.ablate",
    corrupt="optional",
)
class AblateOptions(MethodOptions):
    """Replace one part of a site at a time by zeros, its mean, or its value in another prompt.

    Example:
        >>> p.causal.ablate("z", layers=[9]).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
    """

    site: Annotated[str, InJson(SiteName)] = "z"
    """What to ablate. By default the heads, or in a model that has none, attn_out."""
    over: OverOption = "auto"
    layers: LayersOption = None
    _: KW_ONLY
    mode: Mode = "zero"
    """What to put there. Means and samples are of the corrupt prompts, or else of neutral text or images."""
    positions: PositionsOption = None
    heads: Annotated[HeadsOption, OptionUse.ADVANCED] = None
    neurons: NeuronsOption = None
    experts: ExpertsOption = None
    joint: JointOption = False
    seed: int = 0
    """For resampling."""
    tolerance: ToleranceOption = None

    def build(self, p: Runner) -> Ablation:
        site = site_for(self, p.binding)
        return Ablation(p.binding, site, self.over, self.layers, self.mode, self.seed, **chosen_parts(self))
