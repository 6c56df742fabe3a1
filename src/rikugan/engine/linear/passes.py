"""One forward pass of the real model, after which any number of linearised backward passes can be taken.

Every norm's scale, every attention pattern and every activation's gain is held at its observed value: see `rules.py`.
A backward pass costs about one forward, and a batch of them much less than one each.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.engine import planning
from rikugan.engine.edits.applying import appliers
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.engine.linear.rules import Linearising
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

EMBED, FIRST_STREAM = Site(None, sites.EMBED), Site(0, sites.RESID_PRE)


class Pulled(NamedTuple):
    """What a batch of backward passes gives. For each seed, `tokens` and `bias` sum to seed · value."""

    gradients: dict[Site, Tensor]
    """[seed, pos, ...] at each wanted site, in the model's precision and on the site's device."""
    tokens: Tensor
    """[seed, pos]: gradient × embedding for each input token, an image's too."""
    bias: Tensor
    """[seed]: what all the constants add, such as biases, position embeddings and values that an edit put in."""


class _Linear(Pass):
    def __init__(self, binding: Binding, row: Row, watched: Collection[Site], cancel: Cancel) -> None:
        super().__init__(binding, [row], (), differentiate=watched, cancel=cancel, keep_edited=False, on_device=True)
        self.arriving: dict[Site, Tensor] = {}
        """Each watched site before its stop, which is where a seed starts."""
        self.stops: Mapping[Site, Tensor | None] = {}

    def _probe(self, site: Site, value: Tensor) -> Tensor:
        if site not in self._differentiate:
            return value
        self.arriving[site], passing = value, value.view_as(value)
        if passing.requires_grad:
            passing.register_hook(partial(self._stopped, site))
        self.probes[site] = torch.zeros_like(value, requires_grad=True)
        with torch._C.DisableTorchFunction():  # the probe is no bias, and the value it is added to is none either
            self.live[site] = passing + self.probes[site]
        return self.live[site]

    def _stopped(self, site: Site, gradient: Tensor) -> Tensor:
        if site not in self.stops:
            return gradient
        return gradient * 0 if (cells := self.stops[site]) is None else gradient * ~cells.to(gradient.device)

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        call.query, call.key = call.query.detach(), call.key.detach()
        return super().attend(layer, call)


class LinearPass:
    """Use it only inside the `linearised` block that made it."""

    def __init__(self, forward: _Linear, mode: Linearising, prompt: Encoded) -> None:
        self._forward, self._mode, self._prompt = forward, mode, prompt
        self.values = {site: value.detach()[0] for site, value in forward.live.items()}
        """[pos, ...] of each watched site and of `FINAL`, after the edits: in the model's precision, on its device."""

    def pull(
        self, seeds: Mapping[Site, Tensor], wanted: Sequence[Site], stops: Mapping[Site, Tensor | None] | None = None
    ) -> Pulled:
        """The linearised gradients of a batch of targets. Target n is the sum over sites of seeds[site][n] · value.

        Args:
            seeds: [seed, pos, ...] at some watched sites.
            wanted: Watched sites at which to read the gradients.
            stops: By watched site, the cells that pass nothing further back: a mask that broadcasts to the value, or
                None for all. Their own gradients are still read, and a seed that starts at one is not stopped.
        """
        forward = self._forward
        inputs = [site for site in (EMBED, FIRST_STREAM) if site in forward.probes]
        read = list(dict.fromkeys([*wanted, *inputs]))
        leaves = [*(forward.probes[site] for site in read), *self._mode.counters.values()]
        outputs = [forward.arriving[site] for site in seeds]
        given = [seed[:, None].to(y) for seed, y in zip(seeds.values(), outputs, strict=True)]
        count, forward.stops = len(given[0]), stops or {}
        found = torch.autograd.grad(
            outputs,
            leaves,
            given if count > 1 else [seed[0] for seed in given],
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=count > 1,
        )
        whole = [
            leaf.new_zeros(count, *leaf.shape) if x is None else x if count > 1 else x[None]
            for leaf, x in zip(leaves, found, strict=True)
        ]
        gradients = {site: x[:, 0] for site, x in zip(read, whole, strict=False)}
        tokens = self._tokens(gradients, inputs)
        bias = sum((x.to(tokens.device) for x in whole[len(read) :]), tokens.new_zeros(count))
        return Pulled({site: gradients[site] for site in wanted}, tokens, bias)

    def _tokens(self, gradients: Mapping[Site, Tensor], inputs: Sequence[Site]) -> Tensor:
        """An image's tokens join the stream after the embedding."""
        scores = [(gradients[site].float() * self.values[site].float()).sum(-1) for site in inputs]
        if self._prompt.media is not None:
            visual = list(self._prompt.media.layout.visual)
            scores[0][:, visual] = scores[-1][:, visual].to(scores[0].device)
        return scores[0]


@contextmanager
def linearised(
    binding: Binding, prompt: Encoded, watched: Collection[Site], edits: Sequence[Edit] = (), cancel: Cancel = None
) -> Iterator[LinearPass]:
    """Run the model, and hold it while backward passes are taken. `edits` are placed.

    `watched` are the sites that will be seeded, read or stopped. `FINAL` always is.
    """
    planning.require_pass(binding, len(prompt.ids), "This explanation", "Use fewer tokens.", graph=True)
    inputs = [site for site in (EMBED, FIRST_STREAM) if site in binding.shape.sites]
    row = Row(prompt.ids, appliers(edits, binding.shape), prompt.media)
    forward = _Linear(binding, row, {*watched, *inputs, FINAL}, cancel)
    with binding.using(grad=True):
        with Linearising() as mode:
            forward.run()
        yield LinearPass(forward, mode, prompt)
