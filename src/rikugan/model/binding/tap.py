"""The attention tap: see Q, K, V and the mask on their way into the model's own kernel.

This leans on two internals of transformers, and is the only module that does: attention layers fetch their kernel
from `ALL_ATTENTION_FUNCTIONS.get_interface`, and rotate through their file's global `apply_rotary_pos_emb`.
Both are process-wide, so the wrappers pass through every call that isn't from the observing thread's own model.
"""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rikugan.core.errors import Advice, UnsupportedModelError
from rikugan.core.memory import rows_at_once

_ROTATE = "apply_rotary_pos_emb"
Kernel = Callable[..., tuple[Tensor, Any]]
Namespace = dict[str, Any]


@dataclass
class AttentionCall:
    """One call of a kernel. Tensors are [batch, head, pos, d]; key and value include the cache."""

    kernel: Kernel
    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> tuple[Tensor, Any]:
        """The model's own kernel: its output [batch, pos, head, d], and whatever else it returns."""
        return self.kernel(self.module, self.query, self.key, self.value, *self.args, **self.kwargs)

    @property
    def mask(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("attention_mask")

    @property
    def scale(self) -> float:
        scaling = self.kwargs.get("scaling")
        return float(self.query.shape[-1] ** -0.5 if scaling is None else scaling)

    @property
    def softcap(self) -> float | None:
        return self.kwargs.get("softcap")

    @property
    def bias(self) -> Tensor | None:
        """[batch or 1, head, query, key], added to the scores. A mask that differs by head holds one."""
        in_mask = isinstance(self.mask, Tensor) and self.mask.ndim == 4 and self.mask.shape[1] > 1
        given = self.kwargs.get("position_bias")
        return self.mask if given is None and in_mask and self.mask.is_floating_point() else given

    @property
    def sinks(self) -> list[float] | None:
        sinks = self.kwargs.get("s_aux")
        return None if sinks is None else list(sinks.float().tolist())

    @property
    def picked(self) -> Tensor | None:
        """[batch, query, n]: the keys that an indexer chose, and −1 for none. Any mask already leaves out the rest."""
        return self.kwargs.get("indices")

    @property
    def mask_identity(self) -> tuple[Any, ...]:
        """Equal for two calls of one forward pass that mask alike."""
        return (id(self.mask), self.key.shape[2], self.kwargs.get("sliding_window"), self._causal, self.query.device)

    @property
    def _causal(self) -> bool:
        asked = self.kwargs.get("is_causal")
        return bool(getattr(self.module, "is_causal", True) if asked is None else asked)

    def key_range(self, end: int) -> Tensor:
        """[query, 2]: the absolute keys that each query sees, when the pass ends at position `end`."""
        found = self.key_ranges(end)[0]
        if self.mask is not None and self.picked is None:
            require_no_gaps(found)
        return found

    def key_ranges(self, end: int, *, padded: bool = False) -> Tensor:
        """[1, query, 2], without waiting for the device. A query whose keys have gaps gets an empty range.

        With `padded`, [row, query, 2] in the batch's own columns, and a range may reach into its row's padding.
        """
        (n_rows, _, n_queries, _), n_keys, mask = self.query.shape, self.key.shape[2], self.mask
        n_rows = n_rows if padded else 1
        if mask is None or (padded and isinstance(mask, Tensor) and mask.ndim == 2):  # flash is told only of padding
            stop = torch.arange(end - n_queries + 1, end + 1, device=self.query.device, dtype=torch.int32)
            window = self.kwargs.get("sliding_window") or end
            start = (stop - window).clamp(min=end - n_keys)
            stop = stop if self._causal else (stop + window - 1).clamp(max=end)
            if self.picked is not None:  # it picks all of a query's keys for as long as they fit
                stop = stop.where(stop - start <= (self.picked >= 0).sum(-1).amax(0), start)
            return torch.stack([start, stop], 1).expand(n_rows, -1, -1)
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            raise UnsupportedModelError(
                f"This attention kernel takes a mask that Rikugan can't read ({type(mask).__name__}). "
                + Advice("Load the model with attn_implementation='sdpa' or 'eager'.", page="Choose another model.")
            )
        rows = mask[:n_rows, 0, :, :n_keys].expand(n_rows, n_queries, n_keys)
        size = 1 if n_queries == 1 else rows_at_once(n_rows * n_keys, rows.device)
        return (torch.cat([_ranges_in(piece) for piece in rows.split(size, 1)], 1) + (end - n_keys)).int()


def _ranges_in(mask: Tensor) -> Tensor:
    """[row, query, key] -> [row, query, 2]"""
    visible = (mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2).int()
    start, stop = visible.argmax(2), mask.shape[2] - visible.flip(2).argmax(2)
    return torch.stack([start, torch.where(stop - start == visible.sum(2), stop, start)], 2)


def require_no_gaps(ranges: Tensor) -> None:
    """Of key ranges [..., 2]."""
    if (ranges[..., 0] == ranges[..., 1]).any():
        raise UnsupportedModelError("This model's attention mask has gaps, which a recording can't store.")


class Tapped(Protocol):
    def attend(self, call: AttentionCall) -> tuple[Tensor, Any]: ...
    def rotate(self, rotation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...


def rotary_namespaces(attention_modules: Sequence[nn.Module]) -> list[Namespace]:
    """The globals of each modelling file whose attention rotates Q and K in the usual way."""
    spaces = (inspect.unwrap(kind.forward).__globals__ for kind in {type(module) for module in attention_modules})
    return list({id(space): space for space in spaces if _ROTATE in space}.values())


def mentions_rotation(attention_modules: Sequence[nn.Module]) -> bool:
    """Whether the code of any of them names something rotary."""
    codes = (inspect.unwrap(kind.forward).__code__ for kind in {type(module) for module in attention_modules})
    return any(re.search("rotary|rope|rotate", name) for code in codes for name in code.co_names)


@contextmanager
def tapping(observer: Tapped, namespaces: Sequence[Namespace]) -> Iterator[None]:
    """Send this thread's attention and rotation calls through `observer`."""
    outer = getattr(_thread, "observer", None)
    with ExitStack() as stack:
        interface = ALL_ATTENTION_FUNCTIONS
        stack.enter_context(patched(vars(interface), "get_interface", interface.get_interface, _get_interface))
        for space in namespaces:
            stack.enter_context(patched(space, _ROTATE, space[_ROTATE], _rotate))
        _thread.observer = observer
        try:
            yield
        finally:
            _thread.observer = outer


_thread = threading.local()
_patch_lock = threading.Lock()
_patches: dict[tuple[int, str], list[Any]] = {}


@contextmanager
def patched(space: Namespace, name: str, original: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Keep `space[name]` wrapped while any thread needs it, then put back exactly what was there."""
    key = (id(space), name)
    with _patch_lock:
        if key not in _patches:
            original = getattr(original, "rikugan_original", original)  # read while another thread's patch stood
            _patches[key] = [0, space.get(name)]
            space[name] = partial(wrapper, original)
            space[name].rikugan_original = original
        _patches[key][0] += 1
    try:
        yield
    finally:
        with _patch_lock:
            _patches[key][0] -= 1
            if _patches[key][0] == 0:
                found = _patches.pop(key)[1]
                space.pop(name) if found is None else space.update({name: found})


def _get_interface(original: Callable[..., Kernel], *args: Any, **kwargs: Any) -> Kernel:
    kernel = original(*args, **kwargs)
    observer: Tapped | None = getattr(_thread, "observer", None)
    if observer is None:
        return kernel

    def tapped(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
        return observer.attend(AttentionCall(kernel, module, query, key, value, rest, named))

    return tapped


def _rotate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    observer: Tapped | None = getattr(_thread, "observer", None)
    return original(*args, **kwargs) if observer is None else observer.rotate(original, *args, **kwargs)
