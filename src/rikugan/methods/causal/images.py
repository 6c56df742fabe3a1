"""What an image does to an answer: which regions matter, what is said without it, and steering towards it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack

import torch
from torch import Tensor

from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import ArgumentError, PromptError, at_least, finite_number
from rikugan.core.metrics import LogOdds
from rikugan.core.result import ProbeResult
from rikugan.engine import runs
from rikugan.engine.baseline import Baseline
from rikugan.engine.provenance import provenance
from rikugan.engine.runs import Cancel
from rikugan.methods.attention.layout import image_facts
from rikugan.methods.attention.observed import Observed
from rikugan.methods.causal.examples import Metrics, gather
from rikugan.methods.causal.grid import Cell, Grid, Measured, Running, Trial, run_grid
from rikugan.methods.lenses.base import Layers, chosen_layers, stream_site
from rikugan.methods.lenses.live import reply_pieces
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding import Binding
from rikugan.model.media import Box, TokenLayout
from rikugan.model.prompts import Input, Prompt, encode
from rikugan.model.sites import Site
from rikugan.model.vision import placeholder
from rikugan.recording.recipe import Sampling
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.prober import Prober

_MOST_REGIONS_ACROSS = 16


def without_image(binding: Binding, x: Any) -> Prompt:
    """The same question, asked with nothing to look at."""
    if not isinstance(x, Prompt) or x.image is None or binding.classifies:
        raise PromptError("This needs a vision-language model, and rk.Prompt(text, image=…).")
    if not isinstance(x.text, str):
        kept = [
            [p for p in m["content"] if p.get("type") == "text"] if isinstance(m["content"], list) else m["content"]
            for m in x.text
        ]
        return Prompt([{**message, "content": content} for message, content in zip(x.text, kept, strict=True)])
    if placeholder(binding) in x.text or binding.chat_template_owner is None:
        return Prompt(x.text.replace(placeholder(binding), ""))
    return Prompt([{"role": "user", "content": x.text}])


def _keeping_norm(x: Tensor, params: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    wide = widened(x)
    moved = wide + tensors["direction"]
    return moved * wide.norm(dim=-1, keepdim=True) / moved.norm(dim=-1, keepdim=True)


register_operation("add_keeping_norm", _keeping_norm)


class VisualSteering:
    """VISTA (Li et al., 2025): h ← (h + s v) ‖h‖ / ‖h + s v‖ at all layers together, from the prompt's last position
    on.

    v is that position's stream with the image minus without it, so it costs two runs.
    """

    def __init__(self, prober: Prober, strength: float, layers: Layers) -> None:
        n_layers = prober.shape.n_layers
        self.prober, self.strength = prober, finite_number(strength, "strength")
        self.sites = [stream_site(n) for n in (range(n_layers) if layers is None else chosen_layers(layers, n_layers))]

    def vectors(self, x: Prompt) -> dict[Site, Tensor]:
        binding = self.prober.binding
        blind, seeing = (Baseline(binding, encode(binding, one), self.sites) for one in (without_image(binding, x), x))
        return {site: widened(seeing.read(site)[-1]) - widened(blind.read(site)[-1]) for site in self.sites}

    def edits(self, x: Prompt) -> list[Edit]:
        return _steering(self.vectors(x), self.strength)

    def generate(self, x: Prompt, max_tokens: int = 40, **options: Any) -> Recording:
        return self.prober.generate(x, max_tokens, edits=self.edits(x), **options)

    def run(
        self, x: Prompt, metric: Metrics, strengths: Sequence[float] | None = None, **options: Unpack[Running]
    ) -> ProbeResult:
        """The metric at each strength; by default at 0, half, once and twice this one's."""
        tried = [self.strength * times for times in (0, 0.5, 1, 2)] if strengths is None else list(strengths)
        vectors, binding = self.vectors(x), self.prober.binding
        cells = [((n,), _steering(vectors, s) if finite_number(s, "A strength") else []) for n, s in enumerate(tried)]
        grid = Grid(
            "visual_steering", {"strength": [f"{s:g}" for s in tried]}, {"layers": [s.layer for s in self.sites]}
        )
        return run_grid(binding, gather(binding, x, None, metric), grid, lambda trial: trial.measure(cells), **options)


def _steering(vectors: Mapping[Site, Tensor], strength: float) -> list[Edit]:
    return [
        Edit(site.name, "add_keeping_norm", slice(-1, None), tensors={"direction": strength * v})
        for site, v in vectors.items()
    ]


class Regions:
    """Cut the image into a grid, and take away one region's tokens at a time.

    "knockout" hides them from every other token at every layer. "mean" replaces them by the mean of the image's tokens
    as they enter the first block. Either way, what the vision tower has already spread to other tokens stays.
    Attention sinks belong to no region: taking one away upsets the model whatever the picture shows there.
    """

    def __init__(self, binding: Binding, across: int, by: Literal["knockout", "mean"]) -> None:
        if binding.shape.task == "text":
            raise ArgumentError(f"{binding.shape.name} reads no images, so it has no regions.")
        if at_least(across, 1, "across") > _MOST_REGIONS_ACROSS or by not in ("knockout", "mean"):
            raise ArgumentError(f"across= is at most {_MOST_REGIONS_ACROSS}, and by= is 'knockout' or 'mean'.")
        self.binding, self.across, self.by = binding, across, by
        self._layers = [n for n, layer in enumerate(binding.shape.layers) if sites.PATTERN in layer.paths]
        self._entries = [Site(0, sites.RESID_PRE), *(s for s in binding.shape.sites if s.kind == sites.DEEPSTACK)]
        if by == "knockout" and len(self._layers) < binding.shape.n_layers:
            raise ArgumentError("Some layers have no attention to knock out, so the image would leak. Use by='mean'.")

    def run(
        self, x: Input, metric: Metrics = None, *, said: Sequence[int] = (), **options: Unpack[Running]
    ) -> ProbeResult:
        """`said` are the ids of the answer so far. The metric is by default the log-odds of the model's next choice."""
        binding = self.binding
        prompt = encode(binding, x)
        if prompt.media is None or not prompt.media.layout.boxes:
            raise PromptError("Regions need the image itself, as in rk.Prompt(text, image=…).")
        later = tuple(binding.vocabulary.token_id(token, binding.shape.vocab_size) for token in said)
        layout, prompt = prompt.media.layout, replace(prompt, ids=prompt.ids + later)
        seen, row = Observed(binding, prompt, options.get("cancel")), 0 if binding.classifies else len(prompt.ids) - 1
        choice = int(seen.logits.argmax())
        target = f"the log-odds of {binding.vocabulary.label(choice)!r}" if metric is None else repr(metric)
        rows = [next(seen.rows(layer, [row]))[1][:, 0, layout.visual].mean(0) for layer in self._layers]
        regions = _regions(layout, self.across, seen.sinks)

        def experiment(trial: Trial) -> Measured:
            return trial.measure(self._removals(trial, layout, list(regions.values())))

        labels = {"region": [f"{box[0]:.0f}, {box[1]:.0f}" for box in regions]}
        facts = {
            "by": self.by,
            "boxes": list(map(list, regions)),
            "region_positions": list(regions.values()),
            "image": image_facts(prompt.media, seen.sinks),
            "target": target,
        }
        examples = gather(binding, prompt, None, LogOdds(choice) if metric is None else metric)
        result = run_grid(binding, examples, Grid("regions", labels, facts, self._entries), experiment, **options)
        result.tensors["attention"], result.axes["attention"] = torch.stack(rows).mean(0).float(), ("visual",)
        return result

    def answers(self, x: Prompt, max_tokens: int = 24, *, cancel: Cancel = None) -> ProbeResult:
        """The greedy answer, with each token's log-probability with and without the image, and the answer without
        it."""
        binding, keep = self.binding, (stream_site(self.binding.shape.n_layers - 1).name,)
        sampling = Sampling(max_tokens, stop_ids=tuple(binding.stop_ids()))
        blind, seeing = (encode(binding, one) for one in (without_image(binding, x), x))
        guess, answer = (
            runs.last(runs.generate(binding, one, sampling, None, keep, cancel)) for one in (blind, seeing)
        )
        ids = answer.token_ids[answer.prompt_length :]
        forced = runs.run(binding, encode(binding, [*blind.ids, *ids[:-1]]), None, keep, cancel)
        with_it, without_it = (
            rec.logits(range(-len(ids), 0)).log_softmax(-1)[range(len(ids)), ids] for rec in (answer, forced)
        )
        tensors = {"logprob": with_it, "logprob_without_image": without_it, "token_id": torch.tensor(ids)}
        texts = {"answer": "".join(reply_pieces(answer)), "answer_without_image": "".join(reply_pieces(guess))}
        return ProbeResult(
            tensors,
            dict.fromkeys(tensors, ("token",)),
            {"token": answer.tokens[answer.prompt_length :]},
            provenance(binding, "answers", [seeing]) | texts | {"image": image_facts(seeing.media)},
        )

    def _removals(
        self, trial: Trial, layout: TokenLayout, regions: list[list[int]]
    ) -> Iterator[tuple[Cell, list[Edit]]]:
        means = {site: widened(trial.base.read(site))[list(layout.visual)].mean(0) for site in self._entries}
        for index, positions in enumerate(regions):
            first = (
                0 if self.binding.classifies or trial.base.calls is None else trial.base.first_to_differ(positions[0])
            )
            others = [position for position in range(first, trial.base.length) if position not in positions]
            hiding = (Edit.set(Site(n, sites.SCORES).name, -math.inf, others, keys=positions) for n in self._layers)
            blurring = (Edit.set(site.name, mean, positions) for site, mean in means.items())
            yield (index,), list(hiding if self.by == "knockout" else blurring)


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
