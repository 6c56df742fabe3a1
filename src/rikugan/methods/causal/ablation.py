"""Ablation: replace a part of a site by zeros, by its mean over reference prompts, or by its value in one of them.

Zeros are simple, but no run ever has them, so they can overstate a part's role. Position 0 is an attention sink, so it
is replaced only by other first positions, and no other position is given a sink's values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from itertools import cycle, islice
from typing import Annotated, Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, ArgumentError, PromptError, whole_number
from rikugan.core.positions import Onward, resolve, within
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.data import neutral
from rikugan.engine.capture import after_bos
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits
from rikugan.engine.sinks import every_stream, find_sinks, lengths_of, streams_around
from rikugan.engine.sweep.baseline import Baseline
from rikugan.jobs.choosing import Cluster
from rikugan.methods.causal.inputs.examples import Metrics, gather, listed
from rikugan.methods.causal.inputs.pairs import Pair
from rikugan.methods.causal.sweep.grid import SweepKeywords, Trial, run_grid
from rikugan.methods.causal.sweep.replacing import Over, OverOption, Replacing, SiteName, chosen_parts, replacing_edit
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
)
from rikugan.model import sites
from rikugan.model.attention import widened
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
        self._reference: AblationReference | None = None

    @records_call
    def run(
        self,
        x: Any,
        metric: Metrics = None,
        *,
        reference: Any = None,
        bos: bool | None = None,
        edits: Edits = None,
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
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, layer, column], and `mean_effect` [layer, column] with its interval.

        Example:
            >>> p.causal.ablate(layers=[9], mode="mean").run("The Eiffel Tower is in", rk.LogProb(" Paris")).top(3)
        """
        options = SweepKeywords(edits=edits, progress=progress, cancel=cancel, cluster=cluster)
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
        edits = []
        for site in self.layers.present.values():
            values = self._values(site, length if self.mode == "resample" else max(2, length), 0)
            if not isinstance(chosen, Onward) or self.mode == "resample":
                edits.append(replacing_edit(site, values, sorted(within(chosen, length)), self.units))
                continue
            edits += [replacing_edit(site, values, [0], self.units)] * (chosen.start == 0)
            edits.append(
                replacing_edit(site, values, [1], self.units).replace(positions=slice(max(1, chosen.start), None))
            )
        return edits

    def _refer(self, given: Any, length: int, bos: bool | None, cancel: Cancel) -> str | None:
        if self.mode == "zero":
            return None
        binding = self.binding
        inputs = _neutral(binding, length, bos) if given is None else listed(given)
        wanted = list(self.layers.present.values())
        self._reference = AblationReference(binding, inputs, bos, wanted, self.seed, cancel, parallel=given is not None)
        if given is not None:
            return f"{len(inputs)} given prompts"
        return "neutral images" if binding.classifies else "neutral sentences"

    def replacement(self, trial: Trial, site: Site) -> Tensor | None:
        return self._values(site, len(trial.case.base.ids), trial.number, len(trial.case.term.suffix))

    def _values(self, site: Site, length: int, number: int, answer: int = 0) -> Tensor | None:
        if self._reference is None:
            return None
        return (
            self._reference.mean(site, length)
            if self.mode == "mean"
            else self._reference.draw(site, length, number, answer)
        )


class AblationReference:
    def __init__(
        self,
        binding: Binding,
        inputs: Sequence[Any],
        bos: bool | None,
        wanted: list[Site],
        seed: int,
        cancel: Cancel,
        *,
        parallel: bool,
    ) -> None:
        """`parallel`: whether an input as long as the prompt is its counterpart, to be matched position by position."""
        self._streams = every_stream(binding.shape)
        self._run = partial(Baseline, binding, keep=[*wanted, *self._streams], cancel=cancel)
        self._as_run = [encode(binding, x, bos) for x in inputs]
        self._after_bos = [after_bos(binding, x, bos) for x in inputs]
        self._wanted, self._seed, self._parallel = wanted, seed, parallel
        self._means: dict[Site, tuple[Tensor, Tensor]] = {}
        self._drawn: tuple[Baseline, Tensor] | None = None

    def mean(self, site: Site, length: int) -> Tensor:
        """[length, ...]: the mean of the prompts' first positions, and then that of all their words."""
        self._means = self._means or self._find_means()
        first, later = self._means[site]
        return torch.cat([first, later.expand(length - 1, *later.shape[1:])])

    def _find_means(self) -> dict[Site, tuple[Tensor, Tensor]]:
        totals = dict.fromkeys(self._wanted, torch.zeros((), dtype=torch.float64))
        counts = dict.fromkeys(self._wanted, 0)
        for as_run, prompt in zip(self._as_run, self._after_bos, strict=True):
            run = self._run(prompt)
            opening = run if prompt.ids == as_run.ids else self._run(Encoded(as_run.ids[:1]))
            for site in self._wanted:
                later = run.read(site)[_content(run, streams_around([site]))].double()
                totals[site] = totals[site] + torch.stack([opening.read(site)[0].double(), later.sum(0)])
                counts[site] += len(later)
        if not all(counts.values()):
            raise ArgumentError("Every reference prompt is one token long, so there is no mean. Give longer ones.")
        return {
            site: ((total[:1] / len(self._as_run)).float(), (total[1:] / counts[site]).float())
            for site, total in totals.items()
        }

    def draw(self, site: Site, length: int, number: int, answer: int) -> Tensor:
        """From one reference prompt for each example: its first position, and its last words. Too few repeat.

        The ends that meet are the prompts', so that every answer of an example sees the same experiment.
        """
        index = int(np.random.default_rng([self._seed % 2**64, number]).integers(len(self._as_run)))
        spare = len(self._as_run[index].ids) - (length - answer)
        prompt = (self._as_run if spare >= 0 else self._after_bos)[index]
        if self._drawn is None or self._drawn[0].prompt is not prompt:
            run = self._run(prompt)
            self._drawn = (run, _content(run, self._streams))
        run, content = self._drawn
        later = list(range(1, run.length)) if spare == 0 and self._parallel else content.tolist()
        if not later and length > 1:
            raise ArgumentError(
                "A reference prompt is one token long, so there is nothing to resample. Give longer ones."
            )
        return widened(run.read(site))[[0, *(later[back % len(later)] for back in range(1 - length + answer, answer))]]


def _content(run: Baseline, streams: Iterable[Site]) -> Tensor:
    """The positions that are no attention sink in these streams."""
    lengths = [] if run.prompt.media else [lengths_of(run.read(site)) for site in streams]
    return (~find_sinks(run.length, lengths)).nonzero()[:, 0]


def _neutral(binding: Binding, length: int, bos: bool | None) -> list[Encoded]:
    """Images for a classifier. Otherwise texts, each of which starts at another sentence."""
    if binding.classifies:
        return [encode(binding, image) for image in neutral.images()]
    if binding.vocabulary.tokenizer is None:
        raise PromptError(
            f"{binding.shape.name} can't read neutral text here. "
            + Advice("Give reference= some inputs of your own.", page="Ablate to zero instead.")
        )
    found, opening = [], encode(binding, "a", bos)
    for first in range(0, len(neutral.SENTENCES), 2):
        text = " ".join(islice(cycle(neutral.SENTENCES), first, first + 2 + length // 8))
        ids = [*opening.ids[: opening.bos], *binding.vocabulary.tokenizer.encode(text, add_special_tokens=False)]
        found.append(encode(binding, ids[: min(max(length, 16), binding.shape.context_length or len(ids))]))
    return found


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
    """What to ablate."""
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

    def build(self, p: Runner) -> Ablation:
        return Ablation(p.binding, self.site, self.over, self.layers, self.mode, self.seed, **chosen_parts(self))
