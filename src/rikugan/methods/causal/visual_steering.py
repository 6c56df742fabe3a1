"""Steering towards what an image shows (VISTA): the stream with the image, minus the stream without it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from torch import Tensor

from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import Advice, PromptError, finite_number
from rikugan.core.metrics import Answer
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runner import Runner, Sites
from rikugan.engine.runs import Cancel, Edits
from rikugan.engine.sweep.baseline import baselines
from rikugan.jobs.choosing import Cluster
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.steering import listed_strengths
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.trials import Grid
from rikugan.methods.layers import Layers, chosen_layers, stream_site
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import MethodOptions, OptionUse
from rikugan.methods.registry.recording import records_call
from rikugan.methods.registry.shared import LayersOption
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.chat import TemplateOptions, is_chat
from rikugan.model.inputs.messages import checked, has_parts
from rikugan.model.inputs.prompts import Prompt, encode
from rikugan.model.inputs.vision import placeholder
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording


def without_image(binding: Binding, x: Any) -> Prompt:
    """The same question, asked with nothing to look at."""
    x = Prompt(x) if is_chat(x) else x
    if not isinstance(x, Prompt) or not x.has_images or not binding.traits.reads_text:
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

    def __init__(self, prober: Runner, strength: float, layers: Layers) -> None:
        n_layers = prober.shape.n_layers
        self.prober, self.strength = prober, finite_number(strength, "strength")
        self.sites = [stream_site(n) for n in (range(n_layers) if layers is None else chosen_layers(layers, n_layers))]

    def vectors(self, x: Prompt) -> dict[Site, Tensor]:
        """Find what the image adds to the stream at the prompt's last position.

        Args:
            x: An `rk.Prompt` with an image.

        Returns:
            By site, a vector [d_model].

        Example:
            >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
            >>> p.causal.visual_steering().vectors(x)  # doctest: +SKIP
        """
        binding = self.prober.binding
        blind, seeing = baselines(binding, [encode(binding, one) for one in (without_image(binding, x), x)], self.sites)
        return {site: widened(seeing.read(site)[-1].cpu()) - blind.read(site)[-1].cpu() for site in self.sites}

    def edits(self, x: Prompt) -> list[Edit]:
        """Steer all the chosen layers at once.

        Args:
            x: An `rk.Prompt` with an image.

        Returns:
            Edits for `run` or `generate` on this prompt.

        Example:
            >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
            >>> p.run(x, p.causal.visual_steering().edits(x))  # doctest: +SKIP
        """
        return _steering(self.vectors(x), self.strength)

    def generate(
        self,
        x: Prompt,
        max_tokens: int = 40,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop_at_eos: bool = True,
        edits: Edits = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[Answer] = (),
        bos: bool | None = None,
        sites: Sites | None = None,
        layers: Iterable[int] | None = None,
        template_options: TemplateOptions | None = None,
        after: Recording | None = None,
        cancel: Cancel = None,
    ) -> Recording:
        """Answer with the stream pushed towards the image.

        Args:
            x: An `rk.Prompt` with an image.
            max_tokens: How many tokens to add at most.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            seed: For sampling.
            stop_at_eos: Whether to stop at the end of the text, or in a chat, of the turn.
            edits: Further edits, applied after these.
            top_k: Sample from only so many of the likeliest tokens.
            top_p: Sample from only the likeliest tokens that hold this share of the probability.
            stop_tokens: More tokens to stop at, as text or ids.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            sites: What to record. By default the usual set.
            layers: Record only these layers.
            template_options: Variables for the chat template.
            after: An earlier recording, whose cache is reused as far as the tokens agree.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            A recording. Its `continuation` is the answer.

        Example:
            >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
            >>> p.causal.visual_steering(0.05).generate(x).continuation  # doctest: +SKIP
        """
        x = x if isinstance(x, Prompt) else Prompt(x)
        own = self.edits(x if template_options is None else replace(x, template_options=template_options))
        return self.prober.generate(
            x,
            max_tokens,
            temperature,
            seed,
            stop_at_eos,
            [*own, *([edits] if isinstance(edits, Edit) else edits or ())],
            top_k=top_k,
            top_p=top_p,
            stop_tokens=stop_tokens,
            bos=bos,
            sites=sites,
            layers=layers,
            template_options=template_options,
            after=after,
            cancel=cancel,
        )

    @records_call
    def run(
        self,
        x: Prompt,
        metric: Metrics,
        strengths: float | Iterable[float] | None = None,
        *,
        edits: Edits = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Score the answer at each strength.

        Args:
            x: An `rk.Prompt` with an image.
            metric: Such as `rk.LogProb`.
            strengths: By default 0, and half, once and twice this one's.
            edits: In force in the baseline and in every experiment.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, strength], and `mean_effect` [strength] with its interval.

        Example:
            >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
            >>> p.causal.visual_steering().run(x, rk.LogProb(" cat"))["effect"]  # doctest: +SKIP
        """
        options = SweepKeywords(edits=edits, progress=progress, cancel=cancel, cluster=cluster)
        tried = listed_strengths([self.strength * x for x in (0, 0.5, 1, 2)] if strengths is None else strengths)
        vectors, binding = self.vectors(x), self.prober.binding
        cells = [((n,), _steering(vectors, s) if s else []) for n, s in enumerate(tried)]
        grid = Grid(
            "visual_steering", {"strength": [f"{s:g}" for s in tried]}, {"layers": [s.layer for s in self.sites]}
        )
        return run_grid(
            binding, gather(binding, x, None, metric), grid, lambda trials: trials.each(lambda _: cells), **options
        )


def _steering(vectors: Mapping[Site, Tensor], strength: float) -> list[Edit]:
    return [
        Edit(site.name, "add_keeping_norm", slice(-1, None), tensors={"direction": strength * v})
        for site, v in vectors.items()
    ]


def why_no_visual_answers(binding: Binding) -> str | None:
    return None if binding.shape.task == "vision-language" else "it needs a model of both images and text"


@register_method(
    "visual_steering",
    title="Visual steering",
    question="Does pushing towards the image strengthen the answer?",
    returns="`effect` and `score` by strength.",
    group="Images",
    path="causal.visual_steering",
    reads="prompt",
    needs="image",
)
class VisualSteeringOptions(MethodOptions):
    """Push the answer towards what the image adds to the prompt.

    Example:
        >>> x = rk.Prompt("What is this?", image="cat.png")  # doctest: +SKIP
        >>> p.causal.visual_steering().generate(x).continuation  # doctest: +SKIP
    """

    strength: Annotated[float, OptionUse.ADVANCED] = 0.03
    """What the image's vector is multiplied by. Small values suit most models."""
    layers: LayersOption = None
    strengths: Annotated[list[float] | None, OptionUse.RUN] = None
    """Those to try, such as 0,0.02,0.05. By default 0, and half, once and twice `strength`."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return why_no_visual_answers(binding)

    def build(self, p: Runner) -> VisualSteering:
        return VisualSteering(p, self.strength, self.layers)
