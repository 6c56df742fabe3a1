"""One forward pass of the real model, after which any number of linearised backward passes can be taken.

Every norm's scale, every attention pattern and every activation's gain is held at its observed value: see `rules.py`.
A backward pass costs about one forward, and a batch of them much less than one each. If the graph won't fit, each
batch also runs the blocks again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, MemoryBudgetError
from rikugan.core.memory import explaining_exhaustion, halving, release_memory, slices
from rikugan.engine import planning
from rikugan.engine.edits.applying import appliers
from rikugan.engine.forward import FINAL, Row
from rikugan.engine.linear import conservation
from rikugan.engine.linear.listening import EMBED, GATES, LinearListener
from rikugan.engine.linear.reading import Detours, PullOptions, Reduce, Stops, sum_and_size
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.indexing import IndexList
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.model.squares import Rewrite, Square

_FLOAT16_PEAKS = (2.0**8, 1.0, 2.0**-8)
"""A seed is scaled so that its largest cell is the first of these at which no gradient overflows."""


class Pulled(NamedTuple):
    """What a batch of backward passes gives. With no stops, `tokens` and `bias` sum to seed · value for each seed."""

    gradients: dict[Site, Tensor]
    """[seed, pos, ...] at each wanted site, on its device. In the model's precision, but for float16 in float32."""
    tokens: Tensor
    """[seed, pos]: gradient × embedding for each input token, an image's too."""
    bias: Tensor
    """[seed]: what all the constants add, such as biases, position embeddings and values that an edit put in."""


class LinearPass:
    """Use it only inside the `linearised` block that made it."""

    def __init__(self, binding: Binding, listener: LinearListener, length: int) -> None:
        self._binding, self._listener, self._length = binding, listener, length
        self.values = {site: value.detach()[0] for site, value in listener.values.items()}
        """[pos, ...] of each watched site and of `FINAL`, after the edits: in the model's precision, on its device."""
        self.notices = listener.notices
        """Coded texts, about edits that hide their work and about checked scores that don't quite add up."""

    def square(
        self, layer: int, heads: IndexList | None = None, queries: IndexList | None = None
    ) -> tuple[Square, Sequence[Rewrite]]:
        """Some rows of a layer's attention as they were in this pass, and the edits that were made to them."""
        held = self._listener.patterns[layer]
        return held.operands.square(held.layer, heads, queries), held.rewrites

    def pull(
        self,
        seeds: Mapping[Site, Tensor],
        wanted: Sequence[Site],
        stops: Stops | None = None,
        *,
        detours: Detours | None = None,
        reduce: Reduce | None = None,
        check: bool = False,
    ) -> Pulled:
        """The linearised gradients of a batch of targets. Target n is the sum over sites of seeds[site][n] · value.

        Args:
            seeds: [seed, pos, ...] at some watched sites.
            wanted: Watched or read sites, at which to read the gradients. An expert that wasn't chosen has none.
            stops: By such a site, the cells that pass nothing further back: a mask that broadcasts to the value, or
                None for all. Their own gradients are still read, and a seed that starts at one is not stopped.
            detours: By site, an earlier one and a linear function of a gradient [1, pos, ...]. Its result goes on
                from the earlier site as a seed would.
            reduce: What to keep of each gradient as it arrives, in its place.
            check: Make sure that the scores add up in every block. There must be no stops.

        Raises:
            UnsupportedModelError: They don't add up. A small difference is added to `notices` instead.
        """
        if held := [site.name for site in seeds if site.kind in GATES]:
            raise ArgumentError(f"{held[0]} is held at its value, so no gradient starts there.")
        options, count = PullOptions(wanted, stops or {}, detours or {}, reduce, check), len(next(iter(seeds.values())))
        kept = planning.site_bytes(self._binding, () if reduce else wanted)
        size = 1 if count == 1 else planning.rows_per_pass(self._binding, self._length, extra=kept)

        def work(rows: range) -> list[Tensor]:
            return self._batch({site: seed[rows.start : rows.stop] for site, seed in seeds.items()}, options)

        found = [
            x[0] if len(x) == 1 else torch.cat(x) for x in zip(*halving(work, slices(range(count), size)), strict=True)
        ]
        tokens, bias, *rest = found
        if check:
            self._check(seeds, *rest[len(wanted) :])
        return Pulled(dict(zip(wanted, rest, strict=False)), tokens, bias)

    def _batch(self, seeds: Mapping[Site, Tensor], options: PullOptions) -> list[Tensor]:
        """In float16, most gradients would be too small to hold without a scale."""
        if self._binding.dtype != torch.float16:
            return self._mapped(seeds, None, options)
        device = self.values[FINAL].device
        largest = torch.stack([x.flatten(1).abs().amax(1).float().to(device) for x in seeds.values()]).amax(0)
        for peak in _FLOAT16_PEAKS:
            found = self._mapped(seeds, (peak / largest.where(largest > 0, 1)).log2().floor().exp2(), options)
            if torch.stack([x.isfinite().all().to(device) for x in found]).all():
                break
        return found

    def _mapped(self, seeds: Mapping[Site, Tensor], scales: Tensor | None, options: PullOptions) -> list[Tensor]:
        def one(seeds: Mapping[Site, Tensor], scale: Tensor | None) -> list[Tensor]:
            return self._backward(seeds, scale, options)

        if len(next(iter(seeds.values()))) > 1:
            return list(torch.vmap(one, (0, None if scales is None else 0))(dict(seeds), scales))
        return [x[None] for x in one({site: x[0] for site, x in seeds.items()}, None if scales is None else scales[0])]

    def _backward(self, seeds: Mapping[Site, Tensor], scale: Tensor | None, options: PullOptions) -> list[Tensor]:
        """For one seed: tokens, bias, each wanted site, and for a check the streams and what enters each block."""
        listener, reader, tally = self._listener, self._listener.reader, self._listener.tally
        starts = [listener.values[site] for site in seeds]
        scaled = (x if scale is None else x.float() * scale.to(x.device) for x in seeds.values())
        given = [x[None].to(start) for x, start in zip(scaled, starts, strict=True)]
        reader.begin(options, scale)
        tally.clear()
        with ExitStack() as stack:
            stack.callback(reader.begin, PullOptions())
            if listener.recomputed is not None:  # a block runs under this thread's lock and hooks
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.callback(listener.recomputed.drop_block)
            torch.autograd.grad(starts, tally.anchor, given, retain_graph=True, allow_unused=True)
            found, streams = reader.found, reader.streams
        zero = self.values[FINAL].new_zeros((), dtype=torch.float32)
        tokens = sum((x.to(zero.device) for _, x in tally.tokens), zero.expand(self._length))
        blocks = range(self._binding.shape.n_layers + 1)
        biases = torch.stack([tally.biases.get(block, zero).to(zero) for block in blocks])
        unit = 1 if scale is None else scale
        results = [tokens / unit, biases.sum() / unit]
        results += [found[site] if site in found else self._unreached(site, options.reduce) for site in options.wanted]
        if options.check:
            entering = list(biases)
            for block, x in tally.tokens:
                entering[block] = entering[block] + x.sum().to(zero)
            measured = [streams.get(block, zero.expand(2)).to(zero) for block in blocks]
            results += [torch.stack(measured), torch.stack(entering) / unit]
        return results

    def _unreached(self, site: Site, reduce: Reduce | None) -> Tensor:
        binding = self._binding
        dtype = torch.float32 if binding.dtype == torch.float16 else binding.dtype
        device = planning.device_of(binding, site)
        zeros = torch.zeros(self._length, *binding.shape.widths[site], dtype=dtype, device=device)
        return zeros if reduce is None else reduce(site, zeros, zeros)

    def _check(self, seeds: Mapping[Site, Tensor], streams: Tensor, entering: Tensor) -> None:
        listener, last = self._listener, self._binding.shape.n_layers
        started = [torch.stack([sum_and_size(x, self.values[site]) for x in seed]) for site, seed in seeds.items()]
        streams, entering, *started = to_host([streams, entering, *started])
        seeded, nodes = torch.zeros_like(streams), dict(listener.block_ends)
        for site, amounts in zip(seeds, started, strict=True):
            block = 0 if site == EMBED else last if site.layer is None else site.layer
            seeded[:, block] += amounts
            nodes.setdefault(block, listener.values[site].grad_fn)
        for own in zip(streams, seeded, entering, strict=True):
            if (found := conservation.imbalance(*own, self._binding.rounding)) is not None:
                block, share = found
                where = "the final norm" if block == last else f"layer {block}"
                unruled = conservation.unruled(nodes[block], listener.block_ends)
                cutting = listener.tally.uncounted.get(block, set())
                self.notices.append(conservation.notice_of(where, share, unruled, cutting))


@contextmanager
def linearised(
    binding: Binding,
    prompt: Encoded,
    watched: Collection[Site],
    edits: Sequence[Edit] = (),
    cancel: Cancel = None,
    *,
    read: Collection[Site] = (),
) -> Iterator[LinearPass]:
    """Run the model, and hold it while backward passes are taken. `edits` are placed.

    `watched` are the sites that will be seeded, read or stopped, and whose values are kept. `FINAL` always is one.
    Those in `read` can only be read or stopped, and so cost no memory when blocks are computed again.
    """
    if squares := [site.name for site in (*watched, *read) if site.kind in sites.SQUARE]:
        raise ArgumentError(f"{squares[0]} is held at its value, and has no linearised gradient.")
    length, watched = len(prompt.ids), {*watched, FINAL}
    whole = planning.graph_fits(binding, length, extra=planning.site_bytes(binding, [*watched, *read]))
    with binding.using(grad=True):
        for by_block in (False, True) if whole else (True,):
            if by_block and binding.stacks is not None:
                raise MemoryBudgetError(
                    "This explanation's graph won't fit, and an encoder-decoder's layers can't be run again one at a "
                    "time. Use fewer tokens."
                )
            if by_block:
                kept = planning.site_bytes(binding, [*watched, *_kept_by_block(binding)])
                planning.require_pass(binding, length, "This explanation", "Use fewer tokens.", extra=kept)
            row = Row(prompt.ids, appliers(edits, binding.shape), prompt.media)
            listener = LinearListener(binding, row, watched, read, cancel)
            try:
                if _built(listener, by_block=by_block):
                    yield LinearPass(binding, listener, length)
                    return
            finally:
                listener.close()
            del listener
            release_memory()  # the failed pass's frames still hold its graph


def _built(listener: LinearListener, *, by_block: bool) -> bool:
    """The plan is an estimate, so a whole graph may still not fit."""
    try:
        with explaining_exhaustion():
            listener.build(by_block=by_block)
    except MemoryBudgetError:
        if by_block:
            raise
        return False
    return True


def _kept_by_block(binding: Binding) -> list[Site]:
    kinds = (sites.RESID_PRE, sites.RESID_POST, sites.ROT_Q, sites.ROT_K, sites.V)
    return [site for site in binding.shape.sites if site.kind in kinds]
