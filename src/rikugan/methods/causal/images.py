"""What an image does to an answer: which regions matter, and what is said without it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, ArgumentError, PromptError, at_least, option_name
from rikugan.core.metrics import LogOdds, Similarity
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine import runs
from rikugan.engine.provenance import provenance
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits
from rikugan.engine.tower import reading as tower
from rikugan.jobs.choosing import Cluster
from rikugan.methods.attention.layout import image_facts
from rikugan.methods.attention.observed import Observed
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.trials import Cell, Grid, Measured, Trial, Trials
from rikugan.methods.causal.visual_steering import why_no_visual_answers, without_image
from rikugan.methods.descriptions.sweeps import described_answers, described_sweep
from rikugan.methods.layers import stream_site
from rikugan.methods.lenses.live import reply_pieces
from rikugan.methods.registry.catalog import Starter, register_method
from rikugan.methods.registry.options import MethodOptions, OptionUse
from rikugan.methods.registry.recording import records_call
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.up_to_date import UpToDate
from rikugan.model.indexing import compact
from rikugan.model.inputs.chat import turn_end_ids
from rikugan.model.inputs.media import Box, TokenLayout
from rikugan.model.inputs.prompts import Input, Prompt, encode
from rikugan.model.sites import Site, TowerSite
from rikugan.model.squares import Square
from rikugan.recording.recipe import Sampling

_MOST_REGIONS_ACROSS = 16
_ANSWER_TOKENS = 24
By = Literal["mean", "knockout", "patches"]


class Regions:
    """Cut each image into a grid, and take away one region's tokens at a time.

    "knockout" hides them from every other token at every layer. "mean" replaces them by the mean of its image's tokens
    as they enter the first block. Either way, what the vision tower has already spread to other tokens stays.
    "patches" comes before that: it replaces the region's patches by their image's mean as they enter the tower.
    Attention sinks belong to no region: taking one away upsets the model whatever the picture shows there.
    """

    binding = UpToDate[Binding]()

    def __init__(self, binding: Binding, across: int, by: By) -> None:
        if not binding.traits.reads_images:
            raise ArgumentError(f"{binding.shape.name} reads no images, so it has no regions.")
        if at_least(across, 1, "across") > _MOST_REGIONS_ACROSS or by not in get_args(By):
            raise ArgumentError(
                option_name("across")
                + f" is at most {_MOST_REGIONS_ACROSS}, and "
                + option_name("by")
                + " is 'mean', 'knockout' or 'patches'."
            )
        self.binding, self.across, self.by = binding, across, by
        self._layers = [n for n, layer in enumerate(binding.shape.layers) if sites.PATTERN in layer.paths]
        self._entries = [
            Site(0, sites.RESID_PRE),
            *(s for s in binding.shape.sites if s.kind in (sites.DEEPSTACK, sites.LAYER_EMBED)),
        ]
        self._in_tower: TowerSite | None = None
        if by == "patches" and binding.traits.reads_text:  # an image encoder's tokens are its patches
            (self._in_tower,) = binding.shape.tower_sites(TowerSite.of(Site(0, sites.RESID_PRE)).name)
        if by == "knockout" and len(self._layers) < binding.shape.n_layers:
            raise ArgumentError(
                "Some layers have no attention to knock out, so the image would leak. "
                + Advice("Use by='mean'.", page="Set “by” to mean.")
            )

    @records_call
    def run(
        self,
        x: Input,
        metric: Metrics = None,
        *,
        said: Sequence[int] = (),
        edits: Edits = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Take away each region in turn, and score the run.

        Args:
            x: An image, or an `rk.Prompt` with one.
            metric: By default the log-odds of the model's next choice, or for an embedding its cosine with the
                unedited one.
            said: The ids of the answer so far.
            edits: In force in the baseline and in every experiment.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `effect` [example, region], and `attention` [visual] if the model has patterns. `metadata` has each
            region's box in `boxes`, and which image it lies on in `region_images`.

        Example:
            >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
            >>> p.causal.regions().run(x).top(3)  # doctest: +SKIP
        """
        options = SweepKeywords(edits=edits, progress=progress, cancel=cancel, cluster=cluster)
        binding = self.binding
        prompt = encode(binding, x)
        if prompt.media is None or not prompt.media.layout.boxes:
            raise PromptError(
                "Regions need the image itself" + Advice(", as in rk.Prompt(text, image=…).", page=". Attach one.")
            )
        later = tuple(binding.vocabulary.token_id(token, binding.shape.vocab_size) for token in said)
        layout, prompt = prompt.media.layout, replace(prompt, ids=prompt.ids + later)
        seen, row = Observed(binding, prompt, options.get("cancel")), binding.shape.answer_position(prompt.ids)
        choice = int(seen.logits.argmax())
        target = f"the log-odds of {binding.vocabulary.label(choice)!r}" if metric is None else repr(metric)
        if metric is None and binding.traits.output == "embedding":
            metric, target = Similarity(), "the cosine with the whole image's embedding"
        queries = binding.shape.pooled_positions(len(prompt.ids)) if binding.shape.pooling else range(row, row + 1)

        def on_image(piece: Square) -> Tensor:
            return piece.cells(sites.PATTERN, [], compact(layout.visual)).sum(1).mean(0).cpu() / len(queries)

        rows = [torch.stack(list(seen.pieces(layer, on_image, queries))).sum(0) for layer in self._layers]
        cut = binding.shape.patches(prompt.media).layout if self._in_tower else layout
        regions = {
            (number, box): positions
            for number, image in enumerate(cut.images)
            for box, positions in _regions(image, self.across, () if self._in_tower else seen.sinks).items()
        }

        def experiment(trials: Trials) -> Measured:
            return trials.each(lambda trial: self._removals(trial, cut, regions))

        labels = {"region": [f"image {n}: " * bool(layout.several) + f"{x:.0f}, {y:.0f}" for n, (x, y, *_) in regions]}
        facts = {
            "by": self.by,
            "boxes": [list(box) for _, box in regions],
            "region_images": [number for number, _ in regions],
            "sheet_boxes": [list(layout.on_sheet([box], number)[0]) for number, box in regions],
            "region_positions": [_tokens_on(layout, *key) for key in regions]
            if self._in_tower
            else list(regions.values()),
            **({"region_patches": list(regions.values())} if self._in_tower else {}),
            "image": image_facts(prompt.media, seen.sinks),
            "target": target,
        }
        examples = gather(binding, prompt, None, LogOdds(choice) if metric is None else metric)
        result = run_grid(binding, examples, Grid("regions", labels, facts, self._entries), experiment, **options)
        if rows:
            result.tensors["attention"], result.axes["attention"] = torch.stack(rows).mean(0).float(), ("visual",)
        return described_sweep(result)

    @records_call
    def answers(
        self, x: Prompt, max_tokens: int = _ANSWER_TOKENS, *, progress: Reporting = True, cancel: Cancel = None
    ) -> ProbeResult:
        """Answer greedily with the image, and without it.

        Args:
            x: An `rk.Prompt` with an image.
            max_tokens: How many tokens to add at most.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            `logprob` and `logprob_without_image` [token] of the first answer. `metadata` has both texts.

        Example:
            >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
            >>> p.causal.regions().answers(x).metadata["answer_without_image"]  # doctest: +SKIP
        """
        binding, keep = self.binding, (stream_site(self.binding.shape.n_layers - 1).name,)
        sampling = Sampling(max_tokens, stop_ids=tuple(sorted(binding.stop_ids() | turn_end_ids(binding))))
        blind, seeing = (encode(binding, one) for one in (without_image(binding, x), x))
        with reporting(progress, "Answering") as report:
            report(Progress(0, 2, "without the image"))
            guess = runs.last(runs.generate(binding, blind, sampling, None, keep, cancel))
            report(Progress(1, 2, "with the image"))
            answer = runs.last(runs.generate(binding, seeing, sampling, None, keep, cancel))
        ids = answer.token_ids[answer.prompt_length :]
        forced = runs.run(binding, encode(binding, [*blind.ids, *ids[:-1]]), None, keep, cancel)
        with_it, without_it = (
            binding.decode(rec.read(keep[0], range(-len(ids), 0))).cpu().log_softmax(-1)[range(len(ids)), ids]
            for rec in (answer, forced)
        )
        tensors = {"logprob": with_it, "logprob_without_image": without_it, "token_id": torch.tensor(ids)}
        texts = {"answer": "".join(reply_pieces(answer)), "answer_without_image": "".join(reply_pieces(guess))}
        result = ProbeResult(
            tensors,
            dict.fromkeys(tensors, ("token",)),
            {"token": answer.tokens[answer.prompt_length :]},
            provenance(binding, "answers", [seeing]) | texts | {"image": image_facts(seeing.media)},
        )
        return described_answers(result)

    def _removals(
        self, trial: Trial, layout: TokenLayout, regions: dict[tuple[int, Box], list[int]]
    ) -> Iterator[tuple[Cell, list[Edit]]]:
        entering: dict[Any, Tensor] = {site: trial.base.read(site) for site in self._entries}
        if self._in_tower:
            entering = tower.read(trial.binding, trial.base.prompt, [self._in_tower], trial.base.edits)
        means = [
            {site: widened(x[list(own.visual)]).mean(0).cpu() for site, x in entering.items()} for own in layout.images
        ]
        for index, ((image, _), positions) in enumerate(regions.items()):
            whole = self._in_tower or not trial.binding.traits.causal or trial.base.batch.calls is None
            first = 0 if whole else trial.base.first_to_differ(positions[0])
            others = [position for position in range(first, trial.base.length) if position not in positions]
            hiding = (Edit.set(Site(n, sites.SCORES).name, -math.inf, others, keys=positions) for n in self._layers)
            blurring = (Edit.set(site.name, mean, positions) for site, mean in means[image].items())
            yield (index,), list(hiding if self.by == "knockout" else blurring)


def _tokens_on(layout: TokenLayout, image: int, box: Box) -> list[int]:
    """Those whose centres lie in a region, or if it is smaller than one, the nearest."""
    own, x, y = layout.images[image], box[0] + box[2], box[1] + box[3]
    distances = [math.hypot(left + right - x, top + bottom - y) for left, top, right, bottom in own.boxes]
    return layout.inside(box, image) or [own.visual[distances.index(min(distances))]]


def _regions(layout: TokenLayout, across: int, sinks: Sequence[int]) -> dict[Box, list[int]]:
    """The tokens whose centres lie in each cell of the grid, by the box that they cover. Padding belongs to none."""
    assert layout.image_size is not None
    (width, height), cells = layout.image_size, dict[tuple[int, int], list[int]]()
    for index, (left, top, right, bottom) in enumerate(layout.boxes):
        x, y = (left + right) / 2 / width, (top + bottom) / 2 / height
        if 0 <= x < 1 and 0 <= y < 1 and layout.visual[index] not in sinks:
            cells.setdefault((int(y * across), int(x * across)), []).append(index)

    def covered(members: list[int]) -> Box:
        left, top, right, bottom = zip(*(layout.boxes[index] for index in members), strict=True)
        return max(0, min(left)), max(0, min(top)), min(width, max(right)), min(height, max(bottom))

    return {covered(members): [layout.visual[index] for index in members] for _, members in sorted(cells.items())}


@register_method(
    "regions",
    title="Regions",
    question="Which part of the image does the answer depend on?",
    returns="`effect` by region, and `attention` by image token.",
    group="Images",
    path="causal.regions",
    reads="prompt",
    answer="optional",
    needs="image",
    starters=[Starter(question="Which regions does the answer depend on?", rank=20, of="image")],
    explains_with="said",
)
class RegionsOptions(MethodOptions):
    """Rank the parts of an image by what taking each away does to the answer.

    Example:
        >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
        >>> p.causal.regions(across=3).run(x).plot()  # doctest: +SKIP
    """

    across: int = 4
    """Regions on each side."""
    by: By = "mean"
    """Replace a region's tokens by the image's mean, hide them, or replace its patches before the vision tower."""
    said: Annotated[list[int] | None, OptionUse.RUN] = None
    """The ids of the answer's earlier tokens."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return None if binding.traits.reads_images else "this model reads text only"

    def build(self, p: Runner) -> Regions:
        return Regions(p.binding, self.across, self.by)


@register_method(
    "answers",
    title="Answer with and without the image",
    question="Which words of the answer come from the image?",
    returns="`logprob` and `logprob_without_image` for each token of the answer.",
    group="Images",
    path="causal.regions",
    reads="prompt",
    answer="unused",
    needs="image",
    run="answers",
    starters=[Starter(question="What does it say with the image, and without?", rank=10, of="image")],
)
class AnswersOptions(MethodOptions):
    max_tokens: Annotated[int, OptionUse.RUN] = _ANSWER_TOKENS
    """The longest answer."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return why_no_visual_answers(binding)

    def build(self, p: Runner) -> Regions:
        return RegionsOptions().build(p)
