"""Calling one block by itself, just as some pass called it.

Only the model knows a block's arguments: its mask, its rotation, its positions. So the model's own forward is run with
every block left out, which costs no more than the embeddings, and each block's arguments are noted.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rikugan.core.errors import UnsupportedModelError
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.feed import Feed


class BlockArguments(NamedTuple):
    """All but the stream. `cache` is the one that stands among them, if any."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cache: Any

    def call(self, block: nn.Module, stream: Tensor, cache: Any) -> None:
        """Run the block on a stream [pos, d_model], with another cache."""

        def placed(value: Any) -> Any:
            return cache if value is not None and value is self.cache else value

        block(stream[None], *map(placed, self.args), **{name: placed(value) for name, value in self.kwargs.items()})


class _LastBlockReachedError(Exception):
    pass


def block_arguments(binding: Binding, feeds: Iterable[Feed]) -> list[list[BlockArguments]]:
    """[pass][layer], for passes in order of position. Call it while holding the model."""
    blocks, thread = [block.whole.module for block in binding.parts.blocks], threading.get_ident()
    noted, streams, found = list[BlockArguments](), list[Tensor](), list[list[BlockArguments]]()
    lengths, held = None, 0

    def note(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return forward(*args, **kwargs)
        streams.append(args[0] if args else kwargs.pop("hidden_states"))
        noted.append(BlockArguments(args[1:], kwargs, lengths))
        if len(noted) == len(blocks):
            raise _LastBlockReachedError
        return streams[0]

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(forward_replaced(block, partial(note, block.forward)))
        for feed in feeds:
            if feed.start > held:  # positions and masks follow from the cache's length, so it needs no real values
                lengths = binding.new_cache() if lengths is None else lengths
                blank, held = torch.zeros(1, 1, feed.start - held, 1), feed.start
                for layer in binding.cached_layers:
                    lengths.update(blank, blank, layer)
                lengths.get_seq_length = lambda *_, n=held, **__: n  # or a linear-attention layer would answer 0
            with suppress(_LastBlockReachedError):
                binding.plain_forward(Feed(feed.ids, feed.start, feed.media, lengths))
            if len(noted) < len(blocks):
                raise UnsupportedModelError(f"{binding.shape.name} doesn't call each of its blocks in turn.")
            found.append(noted)
            noted, streams = [], []
    return found


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module)
    before = own.get("forward")  # accelerate keeps its wrapper there
    own["forward"] = forward
    try:
        yield
    finally:
        own.pop("forward") if before is None else own.update(forward=before)


def _is_the_models(hook: Callable[..., Any]) -> bool:
    """transformers collects a vision tower's hidden states through hooks."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


@contextmanager
def hooks_muted(model: nn.Module) -> Iterator[None]:
    """The hooks that are on a model now ignore this thread meanwhile: the user's, and those of a pass under way."""
    everywhere, thread = torch.nn.modules.module, threading.get_ident()
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    tables += [table for module in model.modules() for table in (module._forward_hooks, module._forward_pre_hooks)]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items() if not _is_the_models(hook)]

    def elsewhere(hook: Callable[..., Any], /, *args: Any) -> Any:
        return None if threading.get_ident() == thread else hook(*args)

    for table, key, hook in hooks:
        table[key] = partial(elsewhere, hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook
