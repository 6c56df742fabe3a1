"""The forward pass that builds the linear model's graph: where its inputs, its sites and its edits' constants are."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rikugan.core.memory import rows_at_once
from rikugan.core.results.notices import CodedText
from rikugan.engine.edits.applying import SourceReader
from rikugan.engine.edits.attending import Operands
from rikugan.engine.edits.placing import targets
from rikugan.engine.forward import Pass, Row
from rikugan.engine.linear import quantised, rules
from rikugan.engine.linear.mixing import HeldPattern
from rikugan.engine.linear.mode import Linearising
from rikugan.engine.linear.nodes import InputTally, replaced
from rikugan.engine.linear.reading import GradientReader
from rikugan.engine.linear.recomputing import RecomputedBlocks
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.binding import routing
from rikugan.model.binding.alone import forward_replaced
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.differentiable import no_gradient
from rikugan.model.binding.sublayers.scans import selection_held
from rikugan.model.binding.tap import AttentionCall
from rikugan.model.indexing import constant
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part
from rikugan.model.squares import BYTES_PER_CELL

EMBED, FIRST_STREAM = Site(None, sites.EMBED), Site(0, sites.RESID_PRE)
GATES = (sites.ROUTER, sites.GATE)
"""Held at their values. Their gradients can be read, but nothing passes through them."""


class LinearListener(Pass):
    def __init__(
        self, binding: Binding, row: Row, watched: Collection[Site], read: Collection[Site], cancel: Cancel
    ) -> None:
        """Gradients can be read at both `watched` and `read`, and the values of `watched` are kept."""
        streams = [site for site in binding.shape.sites if site.kind == sites.RESID_POST]
        self._watched, self._inputs = {*watched}, _inputs(binding, row)
        differentiated = {*watched, *read, *streams}
        super().__init__(binding, [row], (), differentiate=differentiated, cancel=cancel, keep_edited=False)
        self._wanted |= self._inputs | {site for site in binding.shape.sites if site.kind == sites.ROUTER}
        self.tally, self.reader = InputTally(), GradientReader()
        self.values: dict[Site, Tensor] = {}
        """[1, pos, ...] after the edits and before the site's stop, which is where a seed starts."""
        self.patterns: dict[int, HeldPattern] = {}
        self.block_ends: dict[int, Any] = {}
        """The graph's node at the stream after each block."""
        self.notices: list[str] = []
        self.recomputed: RecomputedBlocks | None = None
        self._mode, self._repeating, self._thread = Linearising(self.tally), False, threading.get_ident()
        self._whole: dict[tuple[torch.device, int], bool] = {}

    def build(self, *, by_block: bool) -> None:
        """Run the model. Call it inside `using`. `by_block` keeps only each block's input."""
        with ExitStack() as stack:
            if by_block:
                self.recomputed = RecomputedBlocks(self._again)
                for layer, block in enumerate(self._binding.parts.blocks):
                    stack.enter_context(self._standing_in(block.whole, partial(self.recomputed.run, layer)))
            if self._binding.has_bare_head:  # whoever needs logits takes them from `FINAL`, so these would be wasted
                unembed: Any = self._binding.parts.unembed
                stack.enter_context(self._standing_in(unembed, partial(_no_logits, unembed.module.out_features)))
            with self._linearising(Part("", self._binding.model)):
                self._forward(inference=False)
        self._fetch()

    def close(self) -> None:
        """Let go of the graph."""
        for held in (self.values, self.block_ends, self.patterns):
            held.clear()
        self._normalized = None
        if self.recomputed is not None:
            self.recomputed.close()
            self.recomputed = None

    @contextmanager
    def _linearising(self, running: Part) -> Iterator[None]:
        with ExitStack() as stack:
            for part in quantised.with_hidden_bias(running):
                stack.enter_context(self._standing_in(part, partial(quantised.counting_bias, self._mode, part)))
            for block in self._binding.parts.blocks:
                if block.mlp_activation:
                    stack.enter_context(self._standing_in(block.mlp_activation, self._activation))
            with selection_held(self._binding.parts.attention_modules), self._mode:
                yield

    @contextmanager
    def _again(self, layer: int) -> Iterator[None]:
        self._repeating, block = True, self._binding.parts.blocks[layer].whole
        with self._binding.observing(self, self._wanted, grad=True, inside=layer), self._linearising(block):
            yield

    def _standing_in(self, part: Part, stand_in: Callable[..., Any]) -> Any:
        own, thread = part.module.forward, self._thread

        def forward(*args: Any, **kwargs: Any) -> Any:
            return stand_in(own, *args, **kwargs) if threading.get_ident() == thread else own(*args, **kwargs)

        return forward_replaced(part.module, forward)

    def _activation(self, forward: Callable[..., Any], x: Tensor) -> Any:
        """The mode doesn't see a function that brings its own backward pass."""
        with self._mode.paused():
            return rules.RULES["gelu"](self._mode, forward, x)

    # Sites

    def _edit(self, site: Site, batch: Tensor) -> Tensor:
        if site in self._inputs:
            batch = self._as_input(site, batch)
        elif site.kind in GATES:
            batch = batch.detach() if batch.requires_grad else batch
        elif not batch.requires_grad:
            cause = rules.cause_of(batch)
            raise no_gradient(f"what comes before {site.name}" + (f" ({cause})" if cause else ""))
        if site not in self._edits:
            return batch
        self._mode.exported = False
        edited = super()._edit(site, batch)
        for _, each in self._edits[site]:
            if isinstance(each, SourceReader) and targets(each.edit, self._binding.shape)[0].layer != site.layer:
                with self._mode.paused():  # every path between blocks is the stream, so this one's is a bias
                    each.seen = each.seen.detach()
        if self._mode.exported and not self._repeating:
            text = (
                f"An edit of {site.name} took its values out of torch. Whatever it computed from them is counted as a "
                "bias, so earlier parts get no credit for it."
            )
            self.notices.append(CodedText("edit_outside_torch", text))
        return edited if edited.requires_grad or site.kind in GATES else self._mode.constant(edited).clone()

    def _as_input(self, site: Site, batch: Tensor) -> Tensor:
        """An image's tokens join the stream after the embedding, and with DeepStack again after some blocks."""
        with self._mode.paused():
            value = batch.detach()
            pull = partial(_count_tokens, self.tally, self._mode.block)
            own = replaced(self.tally.anchor, value.clone(), pull, value.clone())
            if site != FIRST_STREAM or not batch.requires_grad or (media := self._rows[0].media) is None:
                return own
            visual = torch.zeros_like(value[0, :, :1], dtype=torch.bool)
            return own.where(visual.index_fill_(0, constant(media.layout.visual, value.device), True), batch)

    def _probe(self, site: Site, value: Tensor) -> Tensor:
        if site not in self._differentiate:
            return value
        if site in self._watched and not self._repeating:
            self.values[site] = value
        if site.kind == sites.ROUTER and not self._binding.parts.blocks[site.layer or 0].weighs_input:
            return value  # `routed` reads it, where only the chosen experts have weights
        with self._mode.paused():
            own, crossing = value.detach(), partial(self.reader.crossing, site)
            if site.kind in GATES:
                return rules.as_gate(replaced(self.tally.anchor, own, partial(_read_only, crossing), own))
            passing = replaced(value, own.clone(), crossing, own, idle=partial(self.reader.joining, site))
            if site.kind == sites.RESID_POST:
                self.block_ends[self._mode.block] = passing.grad_fn
                self._mode.block += 1
        return passing

    def routed(self, layer: int, chosen: Tensor, weights: Tensor) -> Tensor:
        """An expert's weight × that weight's gradient is what the expert adds."""
        site = Site(layer, sites.ROUTER)
        with self._mode.paused():
            weights = weights.detach()
            if site in self._differentiate:
                n_experts = self._binding.shape.layers[layer].n_experts
                pull = partial(_read_routing, partial(self.reader.crossing, site), n_experts)
                weights = rules.as_gate(replaced(self.tally.anchor, weights, pull, weights, chosen))
        return weights

    # Attention

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        self._stop_if_cancelled()
        self._tapped.add(layer)
        self._visit_attention(layer, call)
        call.query, call.key, value = call.query.detach(), call.key.detach(), call.value
        if sites.PATTERN not in self._binding.shape.layers[layer].paths or not value.requires_grad:
            return call.run()
        with self._mode.paused():
            with torch.no_grad():
                call.value, ranges = value.detach(), self._key_ranges_of(call)
                edited = layer in self._attending.layers
                output = self._attending.output(layer, call, ranges) if edited else call.run()[0]
                if not self._repeating:
                    self.patterns[layer] = self._held(layer, call, ranges[0], edited=edited)
            return replaced(value, output, self.patterns[layer].pull), None

    def _borrowed(self, site: Site, given: Tensor) -> Tensor:
        """What comes through a borrowed V goes round the stream: it leaves the lending block, and enters this one."""
        with self._mode.paused():
            found, lender = super()._borrowed(site, given), self._binding.shape.layers[site.layer or 0].kv_from
            if site.kind != sites.V or not found.requires_grad:
                return found
            own = found.detach()
            return replaced(found, own.clone(), partial(_count_lent, self.tally, lender or 0, site.layer or 0), own)

    def _held(self, layer: int, call: AttentionCall, key_range: Tensor, *, edited: bool) -> HeldPattern:
        shape, device = self._binding.shape.layers[layer], call.query.device
        if (device, shape.n_heads) not in self._whole:
            rows = rows_at_once(shape.n_heads * self._length, device, BYTES_PER_CELL)
            self._whole[device, shape.n_heads] = rows >= self._length
        rewrites = [each for each in self._attending.rewrites(0) if each.site.layer == layer] if edited else []
        operands = Operands(call.query[0], call.key[0], call.value[0], key_range, 0)
        return HeldPattern(shape, operands, rewrites, self._whole[device, shape.n_heads])


def _inputs(binding: Binding, row: Row) -> set[Site]:
    known = binding.shape.sites
    found = {EMBED} & known.keys() | {site for site in known if site.kind in (sites.DEEPSTACK, sites.LAYER_EMBED)}
    return found if EMBED in found and row.media is None else found | {FIRST_STREAM}


def _no_logits(width: int, forward: Callable[..., Any], normalized: Tensor) -> Tensor:
    return normalized.new_zeros(*normalized.shape[:-1], width)


def _count_tokens(tally: InputTally, block: int, gradient: Tensor, value: Tensor) -> None:
    tally.tokens.append((block, (gradient[0].float() * value[0].float()).sum(-1)))


def _count_lent(tally: InputTally, lender: int, borrower: int, gradient: Tensor, value: Tensor) -> Tensor:
    amount = (gradient.float() * value).sum()
    tally.add_bias(borrower, amount)
    tally.add_bias(lender, -amount)
    return gradient


def _read_only(crossing: Callable[[Tensor, Tensor], Any], gradient: Tensor, value: Tensor) -> None:
    crossing(gradient, value)


def _read_routing(
    crossing: Callable[[Tensor, Tensor], Any], n_experts: int, gradient: Tensor, weights: Tensor, chosen: Tensor
) -> None:
    crossing(*(routing.dense(chosen, x, n_experts)[None] for x in (gradient, weights)))
