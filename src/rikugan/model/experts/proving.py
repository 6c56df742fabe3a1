"""Whether a layer's experts get sites: only if their neurons, as computed here, add up to what the model gave."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.model import sites
from rikugan.model.experts.mixture import Mixture, chosen_in
from rikugan.model.precision import HALVES, rounding_of
from rikugan.model.shape import LayerShape
from rikugan.model.specs.parts import Block

_UNROUTED = "Its experts' routing weights can't be read, so neither can their neurons."
_UNPROVED = "What its experts add is not their neurons through their down projections."
_NO_SHARED = "It has no shared expert."


class ExpertsRun(NamedTuple):
    """Of one pass, each [token, ...]."""

    given: Tensor
    weights: Tensor
    output: Tensor
    """The experts' own, or the whole MLP's if the block names a router."""


def summed(block: Block, routed: Tensor, shared: Tensor | None) -> Tensor:
    """What `ExpertsRun.output` should be, from what the routed experts add and the shared one's neurons."""
    if block.router is None or block.shared_down is None or shared is None:
        return routed
    return routed + block.shared_down.module(shared).reshape(routed.shape).to(routed)


def with_experts(shape: LayerShape, block: Block, run: ExpertsRun | None, seen: Mapping[str, Tensor]) -> LayerShape:
    """`seen` has the layer's sites in the same pass, by kind."""
    if block.experts is None:
        return shape
    shared = seen.get(sites.SHARED_POST)
    missing = {} if shared is not None else {sites.SHARED_POST: _NO_SHARED}
    shape = replace(shape, d_shared=0 if shared is None else shared.shape[-1])
    try:
        if run is None:
            raise UnsupportedModelError(_UNROUTED)
        shape = replace(shape, d_expert=_proved_width(block, run, shared), expert_source=_source(block, run, seen))
    except UnsupportedModelError as error:
        missing[sites.EXPERT_POST] = str(error)
    return replace(shape, missing=missing | shape.missing)


@torch.no_grad()
def _proved_width(block: Block, run: ExpertsRun, shared: Tensor | None) -> int:
    mixture = Mixture(block)
    try:
        neurons = {n: mixture.neurons(n, run.given, run.weights[:, n]) for n in chosen_in(run.weights)}
        found = summed(block, mixture.total(run.weights, neurons.__getitem__), shared)
        error = torch.dist(found, run.output.float()) / run.output.float().norm()
    except (RuntimeError, LookupError, AttributeError, TypeError) as cause:
        raise_if_out_of_memory(cause)
        raise UnsupportedModelError(_UNPROVED) from cause
    rounding = rounding_of(str(run.given.dtype).removeprefix("torch."), run.given.device)
    widths = {own.shape[-1] for own in neurons.values()}
    if len(widths) != 1 or not error <= (3e-2 if rounding in HALVES else 1e-4):
        raise UnsupportedModelError(_UNPROVED)
    return widths.pop()


def _source(block: Block, run: ExpertsRun, seen: Mapping[str, Tensor]) -> str | None:
    if block.experts_norm:
        return sites.RESID_MID
    mlp_in = seen.get(sites.MLP_IN)
    if block.experts_in and mlp_in is not None:
        return sites.MLP_IN
    same = mlp_in is not None and torch.equal(mlp_in.flatten().to(run.given), run.given.flatten())
    return sites.MLP_IN if same else None
