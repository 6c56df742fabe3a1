"""What the hooks of one pass do in a mixture of experts: show its routing, and the neurons of the wanted experts.

Experts that are called with their routing are seen at that call. Otherwise the block names its router, whose output
is the routing, and an edit of neurons is added to the whole MLP's output.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor, nn

from rikugan.model import sites
from rikugan.model.binding import routing
from rikugan.model.experts.mixture import Mixture
from rikugan.model.experts.proving import ExpertsRun
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Block


def wanted_experts(wanted: Container[Site]) -> dict[int, list[int]]:
    """By layer."""
    found: dict[int, list[int]] = {}
    for site in wanted if isinstance(wanted, Iterable) else ():
        if (expert := sites.expert_of(site.kind)) is not None:
            found.setdefault(site.layer, []).append(expert)
    return {layer: sorted(experts) for layer, experts in found.items()}


def _count(block: Block) -> int | None:
    experts = block.experts and block.experts.module
    return len(experts) if isinstance(experts, nn.ModuleList) else getattr(experts, "num_experts", None)


class ExpertTap:
    """A listener may have `routed(layer, chosen, weights)`, which gives the weights to go on with, and
    `experts_ran(layer, run)`.
    """

    def __init__(self, listener: Any, wanted: dict[int, list[int]]) -> None:
        self._listener, self._wanted = listener, wanted
        self._weights: dict[int, Tensor | None] = {}

    def _routed(self, layer: int, chosen: Tensor, weights: Tensor, n_experts: int) -> tuple[Tensor, Tensor]:
        before = routing.dense(chosen, weights, n_experts)
        if (after := self._listener.visit(Site(layer, sites.ROUTER), before)) is not before:
            chosen, weights = routing.sparse(after, chosen)
        hold = getattr(self._listener, "routed", None)
        return chosen, weights if hold is None else hold(layer, chosen, weights)

    def before_experts(self, layer: int, block: Block, args: tuple[Any, ...], kwargs: Any) -> Any:
        if not routing.is_routing(args) or (n_experts := _count(block)) is None:
            return None
        return (args[0], *self._routed(layer, args[1], args[2], n_experts)), kwargs

    def after_router(self, layer: int, block: Block, args: Any, output: Any) -> Any:
        found = list(output) if isinstance(output, tuple) else [output]
        if block.weighs_input:
            found[0] = self._listener.visit(Site(layer, sites.ROUTER), found[0])
        elif (places := routing.places_in(found)) and (n_experts := _count(block)):
            found[places[0]], found[places[1]] = self._routed(layer, found[places[0]], found[places[1]], n_experts)
        return tuple(found) if isinstance(output, tuple) else found[0]

    def note_routing(self, layer: int, block: Block, args: Any, output: Any) -> None:
        found = list(output) if isinstance(output, tuple) else [output]
        if block.weighs_input:
            self._weights[layer] = found[0]
        elif (places := routing.places_in(found)) and (n_experts := _count(block)):
            self._weights[layer] = routing.dense(found[places[0]], found[places[1]], n_experts)

    def after_experts(self, layer: int, block: Block, args: tuple[Any, ...], output: Any) -> Any:
        """Or after the MLP, if the block names a router."""
        weights = self._weights.pop(layer, None)
        if block.router is None and routing.is_routing(args) and (n_experts := _count(block)):
            weights = routing.dense(args[1], args[2], n_experts)
        if weights is None or not args:
            return None
        own, given = output[0] if isinstance(output, tuple) else output, args[0].flatten(0, -2)
        if ran := getattr(self._listener, "experts_ran", None):
            ran(layer, ExpertsRun(given.clone(), weights, own.flatten(0, -2).clone()))
        if layer not in self._wanted:
            return None

        def visit(expert: int, neurons: Tensor) -> Tensor:
            found: Tensor = self._listener.visit(Site(layer, sites.expert_kind(expert)), neurons)
            return found

        found = Mixture(block).changed(own, given, weights.to(given.device), self._wanted[layer], visit)
        return (found, *output[1:]) if isinstance(output, tuple) else found
