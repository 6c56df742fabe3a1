"""Attention rollout: M = rownormalise(mean_h A + I) for each layer, and R = M_L ⋯ M_0.

One forward pass, and a product of length × length matrices a layer. It knows no metric, and ignores what heads carry.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import torch

from rikugan.core.errors import ArgumentError, index_in, whole_number
from rikugan.core.memory import require_memory
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.methods.attention.base import (
    AttentionMethod,
    Finding,
    PrefixOption,
    Question,
    RunControl,
    lacking,
    one_or_many,
    questions,
)
from rikugan.methods.attention.observed import Observed
from rikugan.methods.descriptions.attention import described_reading
from rikugan.methods.layers import Layers
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import MethodOptions, OptionUse
from rikugan.methods.registry.recording import records_call
from rikugan.model import sites
from rikugan.model.binding.binding import Binding


def broken_chain(binding: Binding, layers: Sequence[int]) -> str | None:
    """Why patterns can't be multiplied from the input up through `layers`."""
    if missing := lacking(binding.shape, range(max(layers) + 1), sites.PATTERN):
        first, reason = next(iter(missing.items()))
        advice = f"Stop before it with the layers 0 to {int(first) - 1}, or use" if first != "0" else "Use"
        return (
            f"It multiplies the patterns of all layers from the first, and can't cross layer {first}. {reason} "
            f"{advice} grad_cam or attribution, which read one layer at a time."
        )
    if len(layers) <= max(layers):
        raise ArgumentError(
            f"The layers {list(layers)} leave out layers that the tokens pass through on the way. "
            f"Give a prefix, such as all from 0 to {max(layers)}."
        )
    return None


class Rollout(AttentionMethod):
    """Made by `p.attention.rollout`. `run` multiplies the layers' patterns together."""

    kind, title, quantity = "rollout", "Rollout", "share of rolled-out attention"

    def __init__(self, binding: Binding, layers: Layers = None, position: int | None = None) -> None:
        super().__init__(binding, layers)
        self.position = (0 if binding.classifies else -1) if position is None else whole_number(position, "position")

    @classmethod
    def obstacle(cls, binding: Binding, layers: Sequence[int]) -> str | None:
        return broken_chain(binding, layers)

    @records_call
    def run(self, x: Any, *, bos: bool | None = None, cancel: Cancel = None, progress: Reporting = True) -> ProbeResult:
        """Roll out one input, or each of a list.

        Args:
            x: Text, token ids, chat messages, an image or a `Prompt`; or a list of these, which adds an `example` axis.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            cancel: A `threading.Event` that stops the work once it is set.
            progress: False hides the progress bar. A function gets each report instead.

        Returns:
            `map` [key], `by_layer` [layer, key] and `matrix` [query, key].

        Example:
            >>> p.attention.rollout().run("The Eiffel Tower is in")["map"]
        """
        inputs, many = one_or_many(x)
        asked = questions(self.binding, inputs, bos)
        lengths = [len(question.prompt.ids) for question in asked]
        index_in(self.position, min(lengths), "position", negative=True)
        require_memory(4 * max(lengths) ** 2 * (4 + 2 * len(asked)), "This rollout", "Use fewer tokens or inputs.")
        return described_reading(self._result(asked, self._each(asked, self._read, cancel, progress), many))

    def _read(self, question: Question, work: RunControl) -> Finding:
        seen = Observed(self.binding, question.prompt, work.cancel)
        position, rolled, rows = self.position % seen.length, torch.eye(seen.length), {}
        for layer in self.layers:
            mixing = torch.cat([piece.mean(0) for _, piece in seen.rows(layer)]).float()
            mixing.diagonal().add_(1)
            rolled = mixing.div_(mixing.sum(1, keepdim=True)) @ rolled
            rows[layer] = rolled[position].clone()
            work.report(len(rows) / (len(self.layers) + 1), f"layer {layer}")
        named = {
            "map": (rolled[position], ("key",)),
            "by_layer": (self.by_layer(rows), ("layer", "key")),
            "matrix": (rolled, ("query", "key")),
        }
        return Finding(named, seen.facts([position]))


@register_method(
    "rollout",
    title="Rollout",
    question="Which tokens does attention mix into the last one?",
    returns="`map` [key] and `by_layer` [layer, key].",
    group="Attention",
    path="attention.rollout",
    reads="prompt",
    answer="unused",
)
class RolloutOptions(MethodOptions):
    """Multiply the attention patterns through the layers.

    Example:
        >>> p.attention.rollout().run("The Eiffel Tower is in")["map"]
    """

    layers: PrefixOption = None
    position: Annotated[int | None, OptionUse.ADVANCED] = None
    """The token whose mixture is mapped. By default the last, or a classifier's class token."""

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return Rollout.obstacle_by_default(binding)

    def build(self, p: Runner) -> Rollout:
        return Rollout(p.binding, self.layers, self.position)
