"""Attention attribution: A ⊙ mean_k G(α_k A), the integrated gradient from no attention to the layer's own.

One layer is scaled at a time, at the midpoints α_k = (k − ½) / steps. Its attributions should sum to S(A) − S(0), which
is measured too. That is steps + 1 forward and backward passes a layer, in batches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import NumericalError, at_least
from rikugan.core.limits import MOST_STEPS
from rikugan.core.memory import free_memory, require_memory
from rikugan.core.metrics import Term
from rikugan.core.results.notices import CodedText
from rikugan.engine import scoring, storage
from rikugan.engine.edits.applying import appliers
from rikugan.engine.edits.placing import place_all
from rikugan.engine.forward import Pass, Row
from rikugan.engine.gradients import graph_bytes
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.methods.attention.base import Finding, Named, Question, RunControl
from rikugan.methods.attention.graded import Graded, GradientMap
from rikugan.methods.attention.observed import Observed
from rikugan.methods.layers import Layers
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import MethodOptions, OptionUse
from rikugan.methods.registry.shared import LayersOption
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

_TOKENS_AT_ONCE = 1024
_INCOMPLETE = 0.1
"""Of the largest layer's effect."""


class Attribution(GradientMap):
    """Made by `p.attention.attribution`. `run` integrates the gradient along each layer's attention."""

    kind, title, quantity = "attribution", "Attention attribution", "attribution, in the metric's units"

    def __init__(self, binding: Binding, layers: Layers = None, steps: int = 16, full: bool = False) -> None:
        super().__init__(binding, layers)
        self.steps, self.full = at_least(steps, 1, "steps", MOST_STEPS), bool(full)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"steps": self.steps}

    def squares_kept(self) -> int:
        most_heads = max(layer.n_heads for layer in self.binding.shape.layers)
        return 1 + 2 * self.full * len(self.layers) * most_heads

    def explain(self, question: Question, seen: Observed, found: Graded, work: RunControl) -> Finding:
        rows, heads, effects, cells = {}, {}, {}, {}
        matrix = torch.zeros(found.tree.size, found.tree.size)
        for done, layer in enumerate(self.patterned):
            work.report(done / len(self.patterned), f"layer {layer}")
            paths = [self._integrate(question.prompt, term, layer, work.cancel) for term in question.terms]
            own = found.pattern(layer) * found.tree.joined([gradient for gradient, _ in paths], add=True)
            if not own.isfinite().all():
                raise NumericalError(f"Scaling layer {layer}'s attention gives NaN or infinity. Load in float32.")
            effects[layer] = found.score - sum(without for _, without in paths)
            rows[layer], heads[layer] = found.row(own.sum(0)), own.sum((1, 2))
            matrix += own.sum(0)
            if self.full:
                cells[layer] = found.over_prompt(own)
        named: Named = {
            "map": (found.row(matrix), ("key",)),
            "by_layer": (self.by_layer(rows), ("layer", "key")),
            "head": (self.by_layer(heads), ("layer", "head")),
            "effect": (self.by_layer(effects), ("layer",)),
            "matrix": (found.over_prompt(matrix), ("query", "key")),
        }
        if self.full:
            named["attribution"] = self.by_layer(cells), ("layer", "head", "query", "key")
        return Finding(named, notices=self._incomplete(heads, effects))

    def _integrate(self, prompt: Encoded, term: Term, layer: int, cancel: Cancel) -> tuple[Tensor, Tensor]:
        """The mean gradient along the path, and the score at its start."""
        fed, site = scoring.extended(self.binding, prompt, term), Site(layer, sites.PATTERN)
        factors, size = [0.0, *((step + 0.5) / self.steps for step in range(self.steps))], self._batch(fed, term, site)
        scores, total = [], torch.zeros(())
        for first in range(0, len(factors), size):
            score, gradient = _scaled(self.binding, fed, term, site, factors[first : first + size], cancel)
            scores.append(score)
            total = total + gradient[first == 0 :].sum(0)
        return total / self.steps, scores[0][0]

    def _batch(self, fed: Encoded, term: Term, site: Site) -> int:
        shape, length = self.binding.shape, len(fed.ids)
        logits = 8 * length * shape.vocab_size * (len(scoring.rows_of(self.binding, fed, term)) > 1)
        each = graph_bytes(shape, length) + logits + 3 * storage.edited_pattern_bytes(shape, [site], length)
        require_memory(each, "This gradient", "Use fewer tokens.")
        if fed.media is not None and not self.binding.classifies:
            return 1
        return max(1, min(_TOKENS_AT_ONCE // length, free_memory(self.binding.device) // (2 * each)))

    def _incomplete(self, heads: dict[int, Tensor], effects: dict[int, Tensor]) -> list[str]:
        limit = _INCOMPLETE * max(float(effect.abs()) for effect in effects.values())
        off = [layer for layer, effect in effects.items() if (heads[layer].sum() - effect).abs() > limit]
        if not off:
            return []
        advice = "Use more steps."
        if any(self.binding.parts.blocks[layer].attn_post for layer in off):
            advice = "A norm after attention undoes the scaling, so their size depends on the steps. Prefer a knockout."
        text = f"In layers {off}, the attributions don't sum to the effect of removing the attention. {advice}"
        return [CodedText("incomplete_attribution", text)]


def _scaled(
    binding: Binding, fed: Encoded, term: Term, site: Site, factors: Sequence[float], cancel: Cancel
) -> tuple[Tensor, Tensor]:
    """Scores [factor], and gradients at the scaled pattern [factor, head, query, key]."""
    shape, media = binding.shape, fed.media
    if media is not None and binding.classifies:
        media = replace(media, inputs={name: x.repeat_interleave(len(factors), 0) for name, x in media.inputs.items()})
    edits = (place_all([Edit.scale(site.name, factor)], shape, fed, len(fed.ids)) for factor in factors)
    rows = [Row(fed.ids, appliers(placed, shape), media) for placed in edits]
    forward = Pass(binding, rows, (), differentiate={site}, cancel=cancel)
    with binding.using(grad=True):
        scores = term.score(forward.run_for_metric(scoring.rows_of(binding, fed, term)), None)
        (gradient,) = torch.autograd.grad(scores.sum(), forward.probes[site], materialize_grads=True)
    return scores.detach().cpu(), widened(gradient).cpu()


@register_method(
    "attention_attribution",
    title="Attention attribution",
    question="Which attention links build the answer?",
    returns="`map` [key], `by_layer` [layer, key] and `head` [layer, head].",
    group="Attention",
    path="attention.attribution",
    reads="prompt",
    answer="optional",
)
class AttributionOptions(MethodOptions):
    """Integrate the gradient of each layer's pattern.

    Example:
        >>> p.attention.attribution(layers=[9], steps=4).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["head"]
    """

    layers: LayersOption = None
    steps: int = 16
    """Of integration."""
    full: Annotated[bool, OptionUse.ADVANCED] = False
    """Keep every cell of every head."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return Attribution.obstacle_by_default(binding)

    def build(self, p: Runner) -> Attribution:
        return Attribution(p.binding, self.layers, self.steps, self.full)
