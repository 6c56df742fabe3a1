"""A batch of prompts' real runs, kept on the model's devices so that edited variants can start from their middle.

For each token and layer it keeps the block's input, K and V. A prompt too long for its devices is kept on the host.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.memory import fitting, require_memory
from rikugan.engine import planning, storage
from rikugan.engine.capture import cells_per_token, joined_media
from rikugan.engine.edits.applying import appliers, require_fired
from rikugan.engine.edits.attending import Operands
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.engine.sweep.kernels import fast_kernels
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.blockcalls import BlockCalls, hooked_by_others
from rikugan.model.indexing import compact
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

Item = TypeVar("Item")


class BaselineBatch:
    def __init__(
        self,
        binding: Binding,
        prompts: Sequence[Encoded],
        keep: Collection[Site] = (),
        edits: Sequence[Sequence[Edit]] | None = None,
        *,
        forks: bool = False,
        cut_short: bool = False,
        cancel: Cancel = None,
    ) -> None:
        """The prompts can share a pass. Each one's `edits` are placed, and stay in all its variants.

        Only with `forks` can variants start late. With `cut_short`, the edits may name positions past a prompt's end.
        """
        self.binding, self.prompts, self.cancel = binding, prompts, cancel
        self.edits = [tuple(own) for own in edits or [()] * len(prompts)]
        self.width = max(len(prompt.ids) for prompt in prompts)
        assert binding.traits.causal or all(len(prompt.ids) == self.width for prompt in prompts)
        with binding.using():  # or another thread's hooks would look like the user's
            has_heads = all(sites.PATTERN in layer.paths and not layer.picks_keys for layer in binding.shape.layers)
            has_heads &= not any(block.spelled_out for block in binding.parts.blocks)  # it would attend across a pack
            forks = (
                forks
                and binding.stacks is None
                and has_heads
                and binding.shape.n_streams == 1
                and not hooked_by_others(binding.parts)
                and not binding.spec.counts_tokens
            )
        kept = kept_sites(binding, keep, forks=forks)
        held = {device: len(prompts) * self.width * size for device, size in bytes_kept(binding, kept, forks).items()}
        on_host = any(fitting(size, device) < 2 for device, size in held.items())  # room for a second prompt's run
        if on_host:
            require_memory(sum(held.values()), f"A run of {self.width:,} tokens", "Use a shorter prompt.")

        self.calls = BlockCalls(binding.parts, on_host=on_host) if forks else None
        media = joined_media(prompts)
        rows = [Row(x.ids, appliers(own, binding.shape), media) for x, own in zip(prompts, self.edits, strict=True)]
        forward = Pass(binding, rows, kept, cancel=cancel, keep_edited=False, on_device=not on_host)
        with binding.using(), fast_kernels(binding), nullcontext() if self.calls is None else self.calls.noting():
            forward.run()
        for row in () if cut_short else rows:
            require_fired(row.appliers, len(row.ids))
        columns = forward.columns
        self.values = {site: x.flatten(0, 1) for site, x in columns.items() if site.kind != sites.KEY_RANGE}
        """[row × pos, ...]. Never write to them."""
        self.key_ranges = {site.layer: x[0] for site, x in columns.items() if site.kind == sites.KEY_RANGE}
        """[pos, 2] by layer. Padding is on the right, so they hold for every prompt."""

    def runs(self) -> list[Baseline]:
        return [Baseline(self, row) for row in range(len(self.prompts))]

    @cached_property
    def reach(self) -> Tensor:
        """[pos], on the host: one past the last key that each query sees in any layer."""
        return torch.stack([ranges[:, 1].cpu() for ranges in self.key_ranges.values()]).amax(0)


@dataclass(frozen=True)
class Baseline:
    """One prompt of a batch."""

    batch: BaselineBatch
    row: int

    @property
    def prompt(self) -> Encoded:
        return self.batch.prompts[self.row]

    @property
    def edits(self) -> tuple[Edit, ...]:
        return self.batch.edits[self.row]

    @property
    def length(self) -> int:
        return len(self.prompt.ids)

    @property
    def first(self) -> int:
        """Its first token's place in the batch's `values`."""
        return self.row * self.batch.width

    def read(self, site: Site) -> Tensor:
        """[pos, ...] in the model's precision, where it is kept. Never write to it."""
        return self.batch.values[site].narrow(0, self.first, self.length)

    def square(self, site: Site, queries: Sequence[int], heads: Sequence[int] | None) -> Tensor:
        """[head, query, key] of the scores or pattern, as they are without edits. Only these rows are computed."""
        layer = self.batch.binding.shape.layers[site.layer or 0]
        query, key = (self.read(site.sibling(kind)).transpose(0, 1) for kind in (sites.ROT_Q, sites.ROT_K))
        chosen = compact(range(layer.n_heads) if heads is None else heads)
        size = 4 * len(chosen) * len(queries) * self.length
        require_memory(size, f"This patch of {site.name}", "Patch fewer heads or positions at a time.", query.device)
        key_range = self.batch.key_ranges[site.layer][: self.length].to(query.device)
        square = Operands(query, key, key, key_range, 0).square(layer, chosen, compact(queries))
        return square.cells(site.kind, [], range(self.length))

    def first_to_differ(self, position: int) -> int:
        """Where a change at `position` can first show: there in a causal model, earlier where tokens look both ways."""
        if self.prompt.media is None and self.batch.binding.traits.causal:
            return position
        while (earlier := int((self.batch.reach > position).int().argmax())) < position:
            position = earlier
        return position


def kept_sites(binding: Binding, keep: Collection[Site], *, forks: bool) -> set[Site]:
    shared = (sites.ROT_K, sites.V, sites.KEY_RANGE) if forks else ()
    layers = range(binding.shape.n_layers)
    return {FINAL, *storage.columns_for(keep), *(Site(layer, kind) for layer in layers for kind in shared)}


def bytes_kept(binding: Binding, kept: Collection[Site], inputs: bool) -> Counter[torch.device]:
    """For each token. `inputs` counts what each block receives, too."""
    shape, cells = binding.shape, Counter[torch.device]()
    devices = [binding.layer_device(layer) for layer in range(shape.n_layers)]
    for site in (site for site in kept if site.kind != sites.KEY_RANGE):
        cells[devices[-1 if site.layer is None else site.layer]] += cells_per_token(shape, [site])
    for device in devices if inputs else ():
        cells[device] += shape.d_stream
    return Counter({device: n * binding.dtype.itemsize for device, n in cells.items()})


def each_batch(
    binding: Binding, prompts: Iterable[Encoded], keep: Collection[Site], cancel: Cancel = None
) -> Iterator[BaselineBatch]:
    """The unedited runs of any prompts, in order."""
    extra = max(bytes_kept(binding, kept_sites(binding, keep, forks=False), False).values())
    run = partial(BaselineBatch, binding, keep=keep, cancel=cancel)
    for some in may_share_passes(binding, prompts, lambda prompt: len(prompt.ids)):
        yield from planning.prompts_in_batches(binding, some, run, extra=extra)


def may_share_passes(
    binding: Binding, items: Iterable[Item], length: Callable[[Item], int]
) -> Iterable[Iterable[Item]]:
    """A hook of the user's could take the last position of a padded row for the end of its prompt. And where tokens see
    later ones, only prompts of one length have the same mask.
    """
    if binding.hooked:
        return ([item] for item in items)
    return [items] if binding.traits.causal else (alike for _, alike in groupby(items, length))


def baselines(
    binding: Binding, prompts: Iterable[Encoded], keep: Collection[Site], cancel: Cancel = None
) -> list[Baseline]:
    return [run for batch in each_batch(binding, prompts, keep, cancel) for run in batch.runs()]
