"""Steering towards what an image shows (VISTA): the stream with the image, minus the stream without it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from torch import Tensor

from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import Advice, PromptError, finite_number
from rikugan.core.results.result import ProbeResult
from rikugan.engine.sweep.baseline import Baseline
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.steering import listed_strengths
from rikugan.methods.causal.sweep.grid import Grid, SweepKeywords, run_grid
from rikugan.methods.layers import Layers, chosen_layers, stream_site
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.messages import checked, has_parts
from rikugan.model.inputs.prompts import Prompt, encode
from rikugan.model.inputs.vision import placeholder
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.api import Prober


def without_image(binding: Binding, x: Any) -> Prompt:
    """The same question, asked with nothing to look at."""
    if not isinstance(x, Prompt) or x.image is None or binding.classifies:
        raise PromptError(
            "This needs a vision-language model, and " + Advice("rk.Prompt(text, image=…).", page="an attached image.")
        )
    if not isinstance(x.text, str):
        messages = checked(x.text)
        for message in filter(has_parts, messages):
            message["content"] = [part for part in message["content"] if part["type"] == "text"]
        return Prompt(messages, template_options=x.template_options)
    if placeholder(binding) in x.text or binding.chat_template_owner is None:
        return Prompt(x.text.replace(placeholder(binding), ""))
    return Prompt([{"role": "user", "content": x.text}], template_options=x.template_options)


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
        self,
        x: Prompt,
        metric: Metrics,
        strengths: float | Iterable[float] | None = None,
        **options: Unpack[SweepKeywords],
    ) -> ProbeResult:
        """The metric at each strength; by default at 0, half, once and twice this one's."""
        tried = listed_strengths([self.strength * x for x in (0, 0.5, 1, 2)] if strengths is None else strengths)
        vectors, binding = self.vectors(x), self.prober.binding
        cells = [((n,), _steering(vectors, s) if s else []) for n, s in enumerate(tried)]
        grid = Grid(
            "visual_steering", {"strength": [f"{s:g}" for s in tried]}, {"layers": [s.layer for s in self.sites]}
        )
        return run_grid(binding, gather(binding, x, None, metric), grid, lambda trial: trial.measure(cells), **options)


def _steering(vectors: Mapping[Site, Tensor], strength: float) -> list[Edit]:
    return [
        Edit(site.name, "add_keeping_norm", slice(-1, None), tensors={"direction": strength * v})
        for site, v in vectors.items()
    ]
