"""How the model called each of its blocks in one pass, so that a block can be called again on chosen positions.

The arguments that depend on position are known by name. A model that has others fails the proof that every sweep makes.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rikugan.model import sites
from rikugan.model.binding.hooks import count_foreign
from rikugan.model.specs.parts import Block, Part, Parts

_POSITION_AXES = {"position_embeddings": -2, "position_ids": -1, "cache_position": -1}


def local_parts(block: Block) -> list[tuple[Part, str]]:
    """The costly modules that treat each position alone, each with the last kind of site that comes before it."""
    reading = [(part, sites.RESID_PRE) for part in (block.q_proj, block.k_proj, block.v_proj, block.qkv_proj)]
    inner = [(part, sites.MLP_IN) for part in (block.mlp, block.mlp_gate, block.mlp_up, block.mlp_gate_up)]
    return [(part, kind) for part, kind in (*reading, (block.o_proj, sites.Z), *inner) if part is not None]


def hooked_by_others(parts: Parts) -> bool:
    """A hook of the user's expects one row for each sequence."""
    wholes = (*(block.whole for block in parts.blocks), parts.final_norm)
    return count_foreign(module for part in wholes for module in part.module.modules()) > 0


class BlockCalls:
    def __init__(self, parts: Parts, *, local: bool = True) -> None:
        """`local` notes what `computing_only` needs."""
        self._parts = parts
        self._local = local
        self._thread = threading.get_ident()
        self._calls: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self.inputs: dict[int, Tensor] = {}
        """[pos, d_model], before any edit there. The one after the last block's is the final norm's."""
        self.outputs: dict[nn.Module, Tensor] = {}
        """[pos, ...] of each block and each of its `local_parts`."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        with ExitStack() as hooks:
            wholes = [*(block.whole for block in self._parts.blocks), self._parts.final_norm]
            for layer, part in enumerate(wholes):
                note = partial(self._note_call, layer)
                hooks.enter_context(part.module.register_forward_pre_hook(note, with_kwargs=True, prepend=True))
            for block in self._parts.blocks:
                hooks.enter_context(block.whole.module.register_forward_hook(self._note_output))
                for part, _ in local_parts(block) if self._local else ():
                    hooks.enter_context(part.module.register_forward_hook(self._note_output, prepend=True))
            yield

    def _note_call(self, layer: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == self._thread:
            rest = dict(kwargs)
            self.inputs[layer] = (args[0] if args else rest.pop("hidden_states"))[0].clone()
            self._calls[layer] = (args[1:], rest)

    def _note_output(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread and (found := _first(output)).ndim == 3:
            self.outputs[module] = found[0].clone()

    def call(self, layer: int, stream: Tensor, positions: Tensor) -> Tensor:
        """A block on a stream [token, d_model] of tokens at `positions`, with what the model adds after it."""
        module, (args, kwargs) = self._parts.blocks[layer].whole.module, self._calls[layer]
        names = _parameter_names(type(module).forward)
        placed = [_at(name, value, positions) for name, value in zip(names[1:], args, strict=False)]
        output = _first(module(stream[None], *placed, **{k: _at(k, v, positions) for k, v in kwargs.items()}))[0]
        given, received = self.outputs[module], self.inputs[layer + 1].to(output.device)
        return output if torch.equal(given, received) else output + (received - given)[positions.to(output.device)]

    @contextmanager
    def computing_only(self, part: Part, tokens: Tensor, positions: Tensor) -> Iterator[None]:
        """Run a local part on these of its tokens alone. The others get what it gave at their position before."""
        known = self.outputs.get(part.module)

        def ours(change: Callable[..., Any]) -> Callable[..., Any]:
            return lambda _, *given: change(*given) if threading.get_ident() == self._thread else None

        def narrow(args: tuple[Any, ...]) -> tuple[Any, ...]:
            return (args[0][:, tokens.to(args[0].device)], *args[1:])

        def widen(args: Any, output: Any) -> Any:
            assert known is not None
            whole = known[positions.to(known.device)].index_copy_(0, tokens.to(known.device), _first(output)[0])[None]
            return (whole, *output[1:]) if isinstance(output, tuple) else whole

        with ExitStack() as hooks:
            if known is not None:
                hooks.enter_context(part.module.register_forward_pre_hook(ours(narrow)))
                hooks.enter_context(part.module.register_forward_hook(ours(widen), prepend=True))
            yield


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _at(name: str, value: Any, positions: Tensor) -> Any:
    if name not in _POSITION_AXES or value is None:
        return value
    if isinstance(value, tuple):
        return tuple(_at(name, part, positions) for part in value)
    return value.index_select(_POSITION_AXES[name], positions.to(value.device))
