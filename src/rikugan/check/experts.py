"""The self-check of the neurons inside experts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor

from rikugan.engine import runs
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.experts.mixture import Mixture, chosen_in
from rikugan.model.experts.proving import summed
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording


def experts_sum(binding: Binding, prompt: Encoded, recorded: Recording) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The chosen experts' hooked neurons against the model's own kernel, and against those that a recording derives."""
    layers = [layer for layer, own in enumerate(binding.shape.layers) if own.d_expert]
    weights = {layer: recorded[Site(layer, sites.ROUTER).name] for layer in layers}
    wanted = [Site(layer, sites.expert_kind(n)) for layer in layers for n in chosen_in(weights[layer])]
    if not wanted:
        return
    hooked, outputs = _with_outputs(binding, prompt, layers, wanted)
    for layer in layers:
        block, own, device = binding.parts.blocks[layer], binding.shape.layers[layer], outputs[layer].device
        first = next(site for site in wanted if site.layer == layer)
        neurons = {
            sites.expert_of(site.kind): hooked[site.name].to(device, binding.dtype)
            for site in wanted
            if site.layer == layer
        }
        shared = recorded[Site(layer, sites.SHARED_POST).name].to(device, binding.dtype) if own.d_shared else None
        with binding.using():
            found = summed(block, Mixture(block).total(weights[layer].to(device), neurons.__getitem__), shared)
        yield f"layer {layer}'s experts", found.cpu(), outputs[layer].cpu()
        if own.expert_source:
            yield first.name, recorded[first.name], hooked[first.name]


def _with_outputs(
    binding: Binding, prompt: Encoded, layers: list[int], wanted: list[Site]
) -> tuple[Recording, dict[int, Tensor]]:
    outputs, thread = dict[int, Tensor](), get_ident()

    def keep(layer: int, module: Any, args: Any, output: Any) -> None:
        if get_ident() == thread:
            outputs[layer] = (output[0] if isinstance(output, tuple) else output).flatten(0, -2).clone()

    with binding.watch.lock, ExitStack() as hooks:
        for layer in layers:
            part = binding.parts.blocks[layer].mixed_by
            assert part is not None
            hooks.enter_context(part.module.register_forward_hook(partial(keep, layer)))
        return runs.run(binding, prompt, [], tuple(site.name for site in wanted)), outputs
