"""Hooks that show a listener each site of one forward pass, and carry on with whatever it returns.

They exist only inside `listening`, and ignore other threads, so the user's own use of the model never meets them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rikugan.model import sites
from rikugan.model.binding import routing
from rikugan.model.binding.tap import AttentionCall, Namespace, tapping
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Block, Part, Parts

Change = Callable[[Tensor], Tensor]


class Listener(Protocol):
    def visit(self, site: Site, value: Tensor) -> Tensor:
        """See a site [batch, pos, ...], and return it or its replacement."""

    def attend(self, layer: int, call: AttentionCall) -> tuple[Tensor, Any]:
        """Stand in for the layer's attention kernel."""

    def rotate(self, layer: int, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for the layer's rotation of Q and K."""


@contextmanager
def listening(parts: Parts, namespaces: list[Namespace], listener: Listener, wanted: Container[Site]) -> Iterator[None]:
    """The stream between blocks and the attention calls are always shown; other sites only if `wanted`."""
    hooks = _Hooks(parts, listener)
    try:
        hooks.install(wanted, rotary=bool(namespaces))
        with tapping(hooks, namespaces):
            yield
    finally:
        hooks.remove()


def count_foreign(modules: Iterable[nn.Module]) -> int:
    """The user's hooks that reach these modules. Those that transformers leaves behind only watch."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    tables += [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    homes = (str(getattr(hook, "__module__", "")) for table in tables for hook in table.values())
    return sum(not home.startswith("transformers.") for home in homes)


class _Hooks:
    def __init__(self, parts: Parts, listener: Listener) -> None:
        self._parts = parts
        self._listener = listener
        self._thread = threading.get_ident()
        self._handles: list[RemovableHandle] = []
        self._layer: int | None = None
        self._attending = False
        self._projected: Tensor | None = None
        self._attended: Tensor | None = None
        self._block_output: Tensor | None = None

    def install(self, wanted: Container[Site], *, rotary: bool) -> None:
        parts = self._parts
        self._watch(parts.embed, self._on_output, Site(None, sites.EMBED), wanted)
        for layer, block in enumerate(parts.blocks):
            self._on_input(block.whole, partial(self._enter, layer))
            self._install_block(layer, block, wanted)
            if rotary:
                self._on_input(block.attn, self._begin_attention)
        self._on_input(parts.final_norm, partial(self._enter, len(parts.blocks)))
        self._watch(parts.final_norm, self._on_output, Site(None, sites.FINAL_NORM), wanted)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _install_block(self, layer: int, block: Block, wanted: Container[Site]) -> None:
        def site(kind: str) -> Site:
            return Site(layer, kind)

        if block.q_proj and block.o_proj and site(sites.GATE) in wanted:
            self._on_output(block.q_proj, self._hold)
            self._on_input(block.o_proj, partial(self._visit_gate, site(sites.GATE)))
        self._watch(block.o_proj, self._on_input, site(sites.Z), wanted)
        for part, added in ((block.attn_out, site(sites.ATTN_OUT)), (block.mlp_out, site(sites.MLP_OUT))):
            if added in wanted:
                self._on_output(part, partial(self._visit_scaled, added, block.multiplier))
        if block.mid and site(sites.RESID_MID) in wanted:
            self._on_input(block.mid, partial(self._visit_in_place, site(sites.RESID_MID)))
        self._watch(block.mlp, self._on_input, site(sites.MLP_IN), wanted)
        if block.mlp_pre and site(sites.MLP_PRE) in wanted:
            visit = self._visit_first_half if block.mlp_gate_up else self._listener.visit
            self._on_output(block.mlp_pre, partial(visit, site(sites.MLP_PRE)))
        self._watch(block.mlp_down, self._on_input, site(sites.MLP_POST), wanted)
        if block.experts and site(sites.ROUTER) in wanted:
            self._handles.append(block.experts.module.register_forward_pre_hook(partial(self._visit_routing, layer)))
        if block.deepstack and site(sites.DEEPSTACK) in wanted:
            self._on_output(block.whole, self._hold_output)

    def _watch(
        self, part: Part | None, on: Callable[[Part, Change], None], site: Site, wanted: Container[Site]
    ) -> None:
        if part is not None and site in wanted:
            on(part, partial(self._listener.visit, site))

    def _enter(self, layer: int, stream: Tensor) -> Tensor:
        """`resid_post` is read where the next block receives it, so that it holds anything added in between."""
        self._attending = False
        if (output := self._block_output) is not None:
            added, self._block_output = stream - output.to(stream.device), None
            edited = self._listener.visit(Site(layer - 1, sites.DEEPSTACK), added)
            stream = (
                stream if edited is added else _where_changed(added, edited, stream, output.to(stream.device) + edited)
            )
        if layer > 0:
            stream = self._listener.visit(Site(layer - 1, sites.RESID_POST), stream)
        self._layer = layer if layer < len(self._parts.blocks) else None
        return stream if self._layer is None else self._listener.visit(Site(layer, sites.RESID_PRE), stream)

    def _begin_attention(self, x: Tensor) -> Tensor:
        """A rotation names no module, so it is ours only between here and the kernel: an edit may run another model."""
        self._attending = True
        return x

    def _visit_in_place(self, site: Site, stream: Tensor) -> Tensor:
        """The block holds this very tensor as its skip connection, so only a change in place reaches both paths."""
        before = stream.clone()
        after = self._listener.visit(site, before)
        return stream if after is before else stream.copy_(after)

    def _hold(self, projected: Tensor) -> Tensor:
        self._projected = projected
        return projected

    def _hold_output(self, output: Tensor) -> Tensor:
        self._block_output = output
        return output

    def _visit_gate(self, site: Site, gated: Tensor) -> Tensor:
        """A Q projection of twice the width also gives each head a gate, which multiplies the kernel's output."""
        projected, attended = self._projected, self._attended
        if projected is None or attended is None or projected.shape[-1] != 2 * gated.shape[-1]:
            return gated
        gate = projected.unflatten(-1, (attended.shape[2], 2, -1))[..., 1, :].contiguous().sigmoid()
        edited = self._listener.visit(site, gate)
        return gated if edited is gate else (attended * edited).flatten(2)

    def _visit_scaled(self, site: Site, multiplier: float, output: Tensor) -> Tensor:
        """The site is what is really added, after the block's multiplier."""
        if multiplier == 1:
            return self._listener.visit(site, output)
        added = output * multiplier
        edited = self._listener.visit(site, added)
        return output if edited is added else _where_changed(added, edited, output, edited / multiplier)

    def _visit_first_half(self, site: Site, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        edited = self._listener.visit(site, gate)
        return gate_and_up if edited is gate else torch.cat([edited, up], -1)

    def _visit_routing(self, layer: int, experts: Any, args: tuple[Any, ...]) -> Any:
        if threading.get_ident() != self._thread or not routing.is_routing(args) or not hasattr(experts, "num_experts"):
            return None
        stream, chosen, weights = args
        before = routing.dense(chosen, weights, experts.num_experts)
        after = self._listener.visit(Site(layer, sites.ROUTER), before)
        return None if after is before else (stream, *routing.sparse(after, chosen))

    def _on_input(self, part: Part, change: Change) -> None:
        def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if threading.get_ident() != self._thread:
                return None
            if args:
                return (change(args[0]), *args[1:]), kwargs
            name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
            return args, {**kwargs, name: change(kwargs[name])}

        self._handles.append(part.module.register_forward_pre_hook(hook, with_kwargs=True))

    def _on_output(self, part: Part, change: Change) -> None:
        def hook(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            if threading.get_ident() != self._thread:
                return None
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        self._handles.append(part.module.register_forward_hook(hook))

    def attend(self, call: AttentionCall) -> tuple[Tensor, Any]:
        if self._layer is None or call.module is not self._parts.blocks[self._layer].attn.module:
            return call.run()
        self._attending = False
        result = self._listener.attend(self._layer, call)
        self._attended = result[0]
        return result

    def rotate(self, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._layer is None or not self._attending:
            return rotation(*args, **kwargs)
        return self._listener.rotate(self._layer, rotation, *args, **kwargs)


def _where_changed(before: Tensor, after: Tensor, original: Tensor, recomputed: Tensor) -> Tensor:
    """Working back from a site rounds, so cells that no edit changed keep the model's own bits."""
    return recomputed if after.requires_grad else torch.where(after == before, original, recomputed)
