"""How many tokens go in one pass of a model, given what each of its devices has free.

A device holds one block's working set, and with a graph what each of its blocks keeps for the backward pass. The
unembedding's device holds the logits too. The tightest device decides. These are estimates: every batched loop also
runs under `halving`, and what is computed never depends on how its work was cut.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

import torch

from rikugan.core.memory import fitting, halving, require_memory
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.shape import LayerShape
from rikugan.model.sites import FINAL_NORM, Site

Item = TypeVar("Item")
Result = TypeVar("Result")
Extra = int | Mapping[torch.device, int]

TOKENS_ON_A_CPU = 1024
"""More would fall out of the processor's cache."""
TOKENS_ON_AN_ACCELERATOR = 16_384
CELLS_IN_A_TABLE = 2**26
"""A result with more float32 cells is too large to store and send as a matter of course."""
_BYTES_PER_LOGIT = 16
"""A float32 logit, its log-probability, and a gradient or working copy of each."""


def usual_tokens(binding: Binding) -> int:
    """Enough to keep the device busy. It is the same whatever is free, so it may size a shard or a step."""
    return TOKENS_ON_A_CPU if binding.device.type == "cpu" else TOKENS_ON_AN_ACCELERATOR


def bytes_per_token(
    binding: Binding, length: int, *, graph: bool = False, logits: float = 0, extra: Extra = 0
) -> dict[torch.device, int]:
    """What one token of a pass takes on each of the model's devices.

    Args:
        length: Of the longest row.
        graph: Whether a backward pass follows.
        logits: The share of positions that are unembedded.
        extra: The bytes that the caller keeps for each token: by device, or one number that any may have to hold.
    """
    shape, blocks = binding.shape, dict[torch.device, list[int]]()
    for index, layer in enumerate(shape.layers):
        blocks.setdefault(binding.layer_device(index), []).append(_block_bytes(binding, layer, length))
    kept = dict.fromkeys(blocks, extra) if isinstance(extra, int) else extra
    found = {device: max(sizes) + graph * sum(sizes) + kept.get(device, 0) for device, sizes in blocks.items()}
    last = binding.layer_device(shape.n_layers - 1)
    found[last] += int(logits * _BYTES_PER_LOGIT * shape.vocab_size)
    return found


def _block_bytes(binding: Binding, layer: LayerShape, length: int) -> int:
    """Norms work in float32, and only eager attention builds its pattern."""
    width, size = binding.shape.d_stream, binding.dtype.itemsize
    cells = 6 * width + 6 * layer.n_heads * layer.d_head + 5 * (layer.d_mlp or 4 * width)
    eager = getattr(binding.config, "_attn_implementation", None) == "eager"
    return size * cells + 16 * width + eager * (4 + 2 * size) * layer.n_heads * length


def tokens_per_pass(binding: Binding, length: int, *, graph: bool = False, logits: float = 0, extra: Extra = 0) -> int:
    """How many tokens, padding included, should share a pass. The arguments are those of `bytes_per_token`."""
    sizes = bytes_per_token(binding, length, graph=graph, logits=logits, extra=extra)
    most = max(1, usual_tokens(binding) // (2 if graph else 1))
    return min(most, *(fitting(size, device) for device, size in sizes.items()))


def rows_per_pass(binding: Binding, length: int, *, graph: bool = False, logits: float = 0, extra: Extra = 0) -> int:
    """How many rows of `length` tokens should share a pass. It is at least one."""
    return max(1, tokens_per_pass(binding, length, graph=graph, logits=logits, extra=extra) // length)


def require_pass(
    binding: Binding, length: int, what: str, advice: str, *, graph: bool = False, logits: float = 0, extra: Extra = 0
) -> None:
    """Refuse work whose single row of `length` tokens won't fit on one of the model's devices."""
    for device, size in bytes_per_token(binding, length, graph=graph, logits=logits, extra=extra).items():
        require_memory(length * size, what, advice, device)


def require_graphs(binding: Binding, n_tokens: int, length: int, *, logits: float, extra: Extra) -> None:
    """Refuse inputs whose graphs won't all fit at once. `length` is that of the longest."""
    advice = "Give fewer inputs at a time, or turn gradients off with torch.no_grad()."
    for device, size in bytes_per_token(binding, length, graph=True, logits=logits, extra=extra).items():
        require_memory(n_tokens * size, f"The gradients of these {n_tokens:,} tokens", advice, device)


def graph_fits(binding: Binding, length: int, *, extra: Extra = 0) -> bool:
    """Whether one row's whole graph can be kept. It would hold every offloaded weight on its device too."""
    sizes = bytes_per_token(binding, length, graph=True, extra=extra)
    for layer, block in enumerate(binding.parts.blocks):
        if offloaded := sum(weight.nbytes for weight in block.whole.module.parameters() if weight.is_meta):
            sizes[binding.layer_device(layer)] += offloaded // length
    return all(fitting(size, device) >= length for device, size in sizes.items())


def table_fits(binding: Binding, n_cells: int) -> bool:
    """Whether a float32 result may be kept whole. It is made on a device, and copied twice on its way into a table."""
    return n_cells <= min(CELLS_IN_A_TABLE, fitting(8, binding.device), fitting(12))


def device_of(binding: Binding, site: Site) -> torch.device:
    return binding.layer_device(-1 if site.kind == FINAL_NORM else site.layer or 0)


def site_bytes(binding: Binding, held: Iterable[Site]) -> dict[torch.device, int]:
    """What one token of these sites takes on each device. None of them is a pattern."""
    by_layer, found = Counter[int](), Counter[torch.device]()
    for site in held:
        by_layer[-1 if site.kind == FINAL_NORM else site.layer or 0] += math.prod(binding.shape.widths[site])
    for layer, cells in by_layer.items():
        found[binding.layer_device(layer)] += cells * binding.dtype.itemsize
    return found


def in_batches(
    binding: Binding,
    items: Iterable[Item],
    prompt_of: Callable[[Item], Encoded],
    work: Callable[[Sequence[Item]], Result],
    *,
    graph: bool = False,
    logits: float = 0,
    extra: Extra = 0,
) -> Iterator[Result]:
    """`work` on runs of consecutive items that can share a pass, under `halving`. Items are read as they are needed."""
    most = cache(partial(tokens_per_pass, binding, graph=graph, logits=logits, extra=extra))
    hooked = binding.hooked

    def go_together(one: Encoded, other: Encoded) -> bool:
        """A hook of the user's may take the last position of a padded row for the end of its prompt.

        Gradients are taken for one row, since the hook may also change no other.
        """
        return share_a_pass(binding, one, other) and not (hooked and (graph or len(one.ids) != len(other.ids)))

    def batches() -> Iterator[Sequence[Item]]:
        batch, longest = list[Item](), 0
        for item in items:
            prompt = prompt_of(item)
            longest = max(longest, len(prompt.ids))
            # Lengths are rounded up to a power of two, so that the devices are asked only a few times.
            crowded = batch and (len(batch) + 1) * longest > most(1 << (longest - 1).bit_length())
            if crowded or (batch and not go_together(prompt_of(batch[0]), prompt)):
                yield batch
                batch, longest = [], len(prompt.ids)
            batch.append(item)
        if batch:
            yield batch

    return halving(work, batches(), lambda batch: len(batch) * max(len(prompt_of(item).ids) for item in batch))


def prompts_in_batches(
    binding: Binding, prompts: Iterable[Encoded], work: Callable[[Sequence[Encoded]], Result], *, extra: Extra = 0
) -> Iterator[Result]:
    return in_batches(binding, prompts, lambda prompt: prompt, work, extra=extra)


def share_a_pass(binding: Binding, one: Encoded, other: Encoded) -> bool:
    """Never if one's length would change how the other is computed. Of images, only a classifier's are batched."""
    if binding.stacks is not None:
        return len({(len(x.ids), binding.shape.source_length(x.ids)) for x in (one, other)}) == 1
    if one.media is None and other.media is None:
        return binding.stable_length(len(one.ids)) == binding.stable_length(len(other.ids))
    if binding.traits.reads_text or one.media is None or other.media is None:
        return False
    ours, theirs = one.media.inputs, other.media.inputs
    return {*ours, *theirs} == {"pixel_values"} and ours["pixel_values"].shape == theirs["pixel_values"].shape
