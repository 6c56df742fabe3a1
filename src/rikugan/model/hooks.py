"""Hooks that show a listener each site of one forward pass, and carry on with whatever it returns.

They exist only inside `listening`, and ignore other threads, so the user's own use of the model never meets them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rikugan.model import sites
from rikugan.model.parts import Block, Part, Parts
from rikugan.model.sites import Site
from rikugan.model.tap import AttentionCall, Namespace, tapping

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


class _Hooks:
    def __init__(self, parts: Parts, listener: Listener) -> None:
        self._parts = parts
        self._listener = listener
        self._thread = threading.get_ident()
        self._handles: list[RemovableHandle] = []
        self._layer: int | None = None
        self._attending = False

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
        self._watch(block.o_proj, self._on_input, Site(layer, sites.Z), wanted)
        self._watch(block.attn_out, self._on_output, Site(layer, sites.ATTN_OUT), wanted)
        if block.mid and (mid := Site(layer, sites.RESID_MID)) in wanted:
            self._on_input(block.mid, partial(self._visit_in_place, mid))
        self._watch(block.mlp, self._on_input, Site(layer, sites.MLP_IN), wanted)
        self._watch(block.mlp_pre, self._on_output, Site(layer, sites.MLP_PRE), wanted)
        self._watch(block.mlp_down, self._on_input, Site(layer, sites.MLP_POST), wanted)
        self._watch(block.mlp_out, self._on_output, Site(layer, sites.MLP_OUT), wanted)

    def _watch(
        self, part: Part | None, on: Callable[[Part, Change], None], site: Site, wanted: Container[Site]
    ) -> None:
        if part is not None and site in wanted:
            on(part, partial(self._listener.visit, site))

    def _enter(self, layer: int, stream: Tensor) -> Tensor:
        """`resid_post` is read where the next block receives it, so that it holds anything added in between."""
        self._attending = False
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
        return self._listener.attend(self._layer, call)

    def rotate(self, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._layer is None or not self._attending:
            return rotation(*args, **kwargs)
        return self._listener.rotate(self._layer, rotation, *args, **kwargs)
