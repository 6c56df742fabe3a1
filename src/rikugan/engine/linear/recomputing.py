"""A graph that keeps only each block's input. A backward pass runs each block again as it reaches it.

Autograd's nodes all stay, and only the tensors that they save are dropped, so the backward pass is the same either way.
Unlike `torch.utils.checkpoint`, it holds one block at a time even if some of that block's nodes are skipped.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import saved_tensors_hooks

from rikugan.core.errors import UnsupportedModelError


class _Call(NamedTuple):
    forward: Callable[..., Any]
    stream: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shapes: list[tuple[int, ...]]
    """Of the tensors that it saved."""


class RecomputedBlocks:
    def __init__(self, again: Callable[[int], AbstractContextManager[None]]) -> None:
        """`again(layer)` sets up what a block ran under the first time."""
        self._again = again
        self._calls: dict[int, _Call] = {}
        self._saved: dict[int, list[Tensor]] = {}

    def run(self, layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a block's `forward`."""
        stream = args[0] if args else kwargs.pop("hidden_states")
        call = self._calls[layer] = _Call(forward, stream.clone(), args[1:], kwargs, [])

        def pack(x: Tensor) -> tuple[int, int]:
            call.shapes.append(tuple(x.shape))
            return layer, len(call.shapes) - 1

        with saved_tensors_hooks(pack, self._unpack):
            return forward(stream, *call.args, **kwargs)

    def _unpack(self, place: tuple[int, int]) -> Tensor:
        layer, index = place
        if layer not in self._saved:
            self.drop_block()
            self._saved[layer] = self._repeated(layer)
        return self._saved[layer][index]

    def _repeated(self, layer: int) -> list[Tensor]:
        call, saved = self._calls[layer], list[Tensor]()
        with (
            temporarily_clear_interpreter_stack(),  # the seeds' vmap is none of the block's business
            self._again(layer),
            saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: Tensor()),
        ):
            call.forward(call.stream.clone(), *call.args, **call.kwargs)
        if [tuple(x.shape) for x in saved] != call.shapes:
            raise UnsupportedModelError(
                f"This prompt is too long to keep its whole graph, and layer {layer} computed something else when it "
                "was run again. Use fewer tokens, or hooks and edits that give the same result each time."
            )
        return saved

    def drop_block(self) -> None:
        self._saved.clear()

    def close(self) -> None:
        """The graph refers to this and this to the graph, in a cycle that Python can't see."""
        self._calls.clear()
        self.drop_block()
