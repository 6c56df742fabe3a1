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

from torch import Tensor, nn

from rikugan.model import sites
from rikugan.model.binding.hooks import count_foreign
from rikugan.model.specs.parts import Block, Part, Parts
from rikugan.model.streams.chains import first_of

_POSITION_AXES = {"position_embeddings": -2, "position_ids": -1, "cache_position": -1}


def local_parts(block: Block) -> list[tuple[Part, str]]:
    """The costly modules that treat each position alone, each with the last kind of site that comes before it."""
    projections = dict.fromkeys((block.q_proj, block.k_proj, block.v_proj, block.qkv_proj))  # K's may be V's too
    reading = [(part, sites.RESID_PRE) for part in projections]
    inner = [(part, sites.MLP_IN) for part in (block.mlp, block.mlp_gate, block.mlp_up, block.mlp_gate_up)]
    return [(part, kind) for part, kind in (*reading, (block.o_proj, sites.Z), *inner) if part is not None]


def hooked_by_others(parts: Parts) -> bool:
    """A hook of the user's expects one row for each sequence."""
    wholes = (*(block.whole for block in parts.blocks), parts.final_norm)
    return count_foreign(module for part in wholes for module in part.module.modules()) > 0


class BlockCalls:
    def __init__(self, parts: Parts, *, on_host: bool = False) -> None:
        """The pass may have several rows, padded on the right."""
        self._parts, self._on_host = parts, on_host
        self._thread = threading.get_ident()
        self._calls: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self._output: Tensor | None = None
        self._added: dict[int, Tensor] = {}
        self._stream_shape: tuple[int, ...] = (-1,)
        self.inputs: dict[int, Tensor] = {}
        """[row × pos, d_model], before any edit there. The one after the last block's is the final norm's."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        with ExitStack() as hooks:
            wholes = [*(block.whole for block in self._parts.blocks), self._parts.final_norm]
            for layer, part in enumerate(wholes):
                note = partial(self._note_call, layer)
                receiver = first_of(part.module)
                hooks.enter_context(receiver.register_forward_pre_hook(note, with_kwargs=True, prepend=True))
            for block in self._parts.blocks:
                hooks.enter_context(block.whole.module.register_forward_hook(partial(self._note_output, block)))
            yield

    def _note_call(self, layer: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == self._thread:
            rest, given, self._output = dict(kwargs), self._output, None
            stream = args[0] if args else rest.pop("hidden_states")
            self._stream_shape = stream.shape[2:]
            self.inputs[layer], self._calls[layer] = self._kept(stream), (args[1:], rest)
            if given is not None and given is not stream:
                self._added[layer - 1] = self._kept(stream - given.to(stream.device))

    def _note_output(self, block: Block, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self._output = _first(output).clone() if block.deepstack else _first(output)

    def _kept(self, stream: Tensor) -> Tensor:
        return stream.flatten(0, 1).flatten(1).to("cpu" if self._on_host else stream.device, copy=True)

    def call(self, layer: int, stream: Tensor, positions: Tensor, places: Tensor | None = None) -> Tensor:
        """A block on a stream [token, d_model] of tokens at `positions`, with what the model adds after it.

        With several rows, `places` says where each token is in `inputs`.
        """
        module, (args, kwargs) = self._parts.blocks[layer].whole.module, self._calls[layer]
        names = _parameter_names(type(module).forward)
        placed = [_at(name, value, positions) for name, value in zip(names[1:], args, strict=False)]
        if self._parts.blocks[layer].layer_embed_out:
            own = args[0].flatten(0, 1)
            placed[0] = own[(positions if places is None else places).to(own.device)][None]
        given = stream.unflatten(1, self._stream_shape)[None]
        output = _first(module(given, *placed, **{k: _at(k, v, positions) for k, v in kwargs.items()}))[0].flatten(1)
        if (added := self._added.get(layer)) is None:
            return output
        return output + added[(positions if places is None else places).to(added.device)].to(output.device)


@contextmanager
def computing_only(part: Part, tokens: Tensor, stand_ins: Tensor) -> Iterator[None]:
    """Run a local part on these of its tokens alone. `stand_ins` says which of the results each token then gets."""
    thread = threading.get_ident()

    def narrow(module: nn.Module, args: tuple[Any, ...]) -> Any:
        if threading.get_ident() != thread:
            return None
        return (args[0].index_select(-2, tokens.to(args[0].device)), *args[1:])

    def widen(module: nn.Module, args: Any, output: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        whole = _first(output).index_select(-2, stand_ins.to(_first(output).device))
        return (whole, *output[1:]) if isinstance(output, tuple) else whole

    with part.module.register_forward_pre_hook(narrow), part.module.register_forward_hook(widen, prepend=True):
        yield


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _at(name: str, value: Any, positions: Tensor) -> Any:
    if name not in _POSITION_AXES or value is None:
        return value
    if isinstance(value, dict):  # one for each kind of layer
        return {kind: _at(name, part, positions) for kind, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_at(name, part, positions) for part in value)
    axis = _POSITION_AXES[name]
    of_one_row = value.narrow(axis - 1, 0, 1) if value.ndim > -axis else value
    return of_one_row.index_select(axis, positions.to(value.device))
