"""Grad-CAM with heads as the channels: relu(mean_h w_h A_h), where w_h is the mean of G_h.

The mean leaves out masked cells, whose gradient is not zero although no attention can ever be there.
A plain pass, and a backward one for each answer.
"""

from __future__ import annotations

from rikugan.core.results.notices import CodedText
from rikugan.engine.runner import Runner
from rikugan.methods.attention.base import Finding, Question, RunControl
from rikugan.methods.attention.graded import Graded, GradientMap
from rikugan.methods.attention.observed import Observed
from rikugan.methods.layers import Layers
from rikugan.methods.registry.catalog import Starter, register_method
from rikugan.methods.registry.options import MethodOptions
from rikugan.methods.registry.shared import IndicesOption
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.sites import Site


class GradCam(GradientMap):
    """Made by `p.attention.grad_cam`. `run` weighs each head's pattern by its mean gradient."""

    kind, title, quantity = "grad_cam", "Grad-CAM", "attention × mean gradient"

    def __init__(self, binding: Binding, layers: Layers = None) -> None:
        super().__init__(binding, layers)
        if layers is None:
            self.layers = (self.patterned[-1],)

    def graded_sites(self) -> list[Site]:
        return [Site(layer, kind) for layer in self.patterned for kind in sites.SQUARE]

    def squares_kept(self) -> int:
        return 0

    def explain(self, question: Question, seen: Observed, found: Graded, work: RunControl) -> Finding:
        weights, rows = {}, {}
        for layer in self.patterned:
            visible = found.visible(layer)
            weights[layer] = (found.gradient(layer) * visible).sum((1, 2)) / visible.sum((1, 2))
            rows[layer] = found.row((weights[layer][:, None, None] * found.pattern(layer)).mean(0).relu())
        by_layer = self.by_layer(rows)
        named = {
            "map": (by_layer.nanmean(0), ("key",)),
            "by_layer": (by_layer, ("layer", "key")),
            "weight": (self.by_layer(weights), ("layer", "head")),
        }
        empty = "No key gets a positive weight, so the map is all zeros. Try other layers, or relevance."
        return Finding(named, notices=[] if by_layer.nansum() > 0 else [CodedText("empty_map", empty)])


@register_method(
    "grad_cam",
    title="Grad-CAM",
    question="Where do the heads that help the answer look?",
    returns="`map` [key] and `by_layer` [layer, key].",
    group="Attention",
    path="attention.grad_cam",
    reads="prompt",
    answer="optional",
    starters=[Starter(question="Where do the helpful heads look?", rank=50, of="image")],
)
class GradCamOptions(MethodOptions):
    """Weight each head's pattern by its mean gradient.

    Example:
        >>> p.attention.grad_cam().run("The Eiffel Tower is in", rk.LogProb(" Paris"))["map"]
    """

    layers: IndicesOption = None
    """By default the last that has a pattern."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return GradCam.obstacle_by_default(binding)

    def build(self, p: Runner) -> GradCam:
        return GradCam(p.binding, self.layers)
