"""Many variants of one prompt, in batches that fit the memory: packed where that is proved right, otherwise whole.

The proof is one unedited variant that goes through the packed path and must come out as the baseline did.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import RikuganError
from rikugan.core.memory import free_memory, require_memory
from rikugan.core.metrics import Term
from rikugan.engine import scoring
from rikugan.engine.edits.applying import Applier, appliers, require_fired
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.engine.sweep.baseline import Baseline, scores
from rikugan.engine.sweep.packing import UNPACKABLE, Fork, Pack, moment_of
from rikugan.model import sites
from rikugan.model.sites import Site

Variant = Sequence[Edit]
"""Placed edits. With none, it is the baseline, and costs nothing."""
Seen = dict[Site, Tensor]

_TOKENS_AT_ONCE = {"cpu": 640, "cuda": 32_768, "mps": 4096}
"""On a CPU, more would fall out of the processor's cache."""
_MOST_VARIANTS = 4096
_SHARE_OF_MEMORY = 0.25
_TOLERANCE = {"bfloat16": 0.08, "float16": 0.08, "float32": 2e-4, "float64": 1e-6}


class Sweep:
    def __init__(self, base: Baseline, *, frozen: bool = False, strict: bool = False) -> None:
        """`frozen` holds every head's output at the baseline's. `strict` refuses an edit that the mask hides."""
        self.packed = base.calls is not None
        """False once any batch has had to run whole."""
        self._base, self._frozen, self._strict, self._shape = base, frozen, strict, base.binding.shape
        self._can_pack = self.packed
        self._proved_from = self._shape.n_layers + 1
        self._budget = int(free_memory(base.binding.device) * _SHARE_OF_MEMORY)

    def scores(self, variants: Iterable[Variant], term: Term, reference: Tensor | None = None) -> Iterator[Tensor]:
        """[variant], a batch at a time, in order."""
        base, unedited = self._base, self._base.score(term, reference)
        for batch in self._batches(variants, [FINAL], scoring.rows_of(base.binding, base.prompt, term)):
            found, ran = unedited.repeat(len(batch)), [index for index, seen in enumerate(batch) if seen is not None]
            if ran:
                found[ran] = scores(base.binding, term, torch.stack([seen[FINAL] for seen in batch if seen]), reference)
            yield found

    def values(self, variants: Iterable[Variant], observed: Collection[Site]) -> Iterator[Seen | None]:
        """Each variant's sites at every position; None for one with no edits. The baseline must hold those sites."""
        for batch in self._batches(variants, observed, range(self._base.length)):
            yield from batch

    def _batches(
        self, variants: Iterable[Variant], observed: Collection[Site], rows: range
    ) -> Iterator[list[Seen | None]]:
        most = _TOKENS_AT_ONCE.get(self._base.binding.device.type, 512)
        batch: list[Fork | None] = []
        count = tokens = longest = 0
        for variant in variants:
            fork = self._fork(variant)
            size = 0 if fork is None else self._base.length - fork.start
            crowded = tokens + size > most or self._bytes(count + 1, tokens + size, max(longest, size)) > self._budget
            if (size and count and crowded) or len(batch) == _MOST_VARIANTS:
                yield self._run(batch, observed, rows)
                batch, count, tokens, longest = [], 0, 0, 0
            batch.append(fork)
            count, tokens, longest = count + bool(size), tokens + size, max(longest, size)
        if batch:
            yield self._run(batch, observed, rows)

    def _bytes(self, count: int, tokens: int, longest: int) -> int:
        """A block's working set: the MLP's for each token, and each variant's unpacked keys, values and pattern."""
        layer = self._shape.layers[-1]
        by_token = 6 * (max(layer.d_mlp, 4 * self._shape.d_model) + self._shape.d_model)
        return 4 * (tokens * by_token + count * self._base.length * layer.n_heads * 4 * (layer.d_head + longest))

    def _fork(self, variant: Variant) -> Fork | None:
        if not variant:
            return None
        own = appliers(variant, self._shape)
        start = min(selection.first(applier.positions) for applier in own)
        whole = not self._can_pack or any(not edit.cellwise for edit in self._base.edits)
        moment = min(moment_of(applier.site, self._shape.n_layers) for applier in own)
        start = 0 if whole else self._base.first_to_differ(start)
        return Fork([*self._inherited(), *own], moment, start)

    def _inherited(self) -> list[Applier]:
        """A frozen head's value is the baseline's, which has its edits in it already."""
        kept = appliers(self._base.edits, self._shape)
        for applier in kept:
            applier.fired = True
        return [applier for applier in kept if not (self._frozen and applier.site.kind == sites.Z)]

    def _run(self, batch: list[Fork | None], observed: Collection[Site], rows: range) -> list[Seen | None]:
        forks = sorted((fork for fork in batch if fork is not None), key=lambda fork: fork.moment)
        if not forks:
            return [None] * len(batch)
        length = self._base.length - forks[0].start
        require_memory(self._bytes(1, length, length), "One variant of this prompt", "Use a shorter prompt.")
        found = self._packed(forks, observed, rows)
        if found is None:
            self.packed, found = False, list(self._whole(forks, observed, rows))
        for fork in forks if self._strict else ():
            require_fired(fork.appliers, self._base.length)
        by_fork = dict(zip(forks, found, strict=True))
        return [None if fork is None else by_fork[fork] for fork in batch]

    def _packed(self, forks: list[Fork], observed: Collection[Site], rows: range) -> list[Seen] | None:
        outside = any(applier.site.kind in UNPACKABLE for fork in forks for applier in fork.appliers)
        if not self._can_pack or outside:
            return None
        layer = forks[0].moment[0]
        if layer >= self._proved_from:
            return Pack(self._base, forks, observed, rows, self._frozen).run()
        # It goes after another variant, whose tokens would reach it if anything but attention mixed positions.
        proof = Fork(self._inherited(), forks[0].moment, min(fork.start for fork in forks))
        try:
            first, seen, *rest = Pack(self._base, [forks[0], proof, *forks[1:]], observed, rows, self._frozen).run()
            self._can_pack = all(self._agrees(site, value, rows) for site, value in seen.items())
        except RikuganError:
            raise
        except (
            RuntimeError,
            TypeError,
            IndexError,
            ValueError,
        ):  # a fault of the user's own comes again when run whole
            self._can_pack = False
        self._proved_from = layer
        return [first, *rest] if self._can_pack else None

    def _agrees(self, site: Site, value: Tensor, rows: range) -> bool:
        expected = self._base.on(site, value.device)[rows.start : rows.stop].float()
        return bool((value.float() - expected).norm() <= _TOLERANCE[self._base.binding.rounding] * expected.norm())

    def _whole(self, forks: list[Fork], observed: Collection[Site], rows: range) -> Iterator[Seen]:
        base, length = self._base, self._base.length
        held = [Site(layer, sites.Z) for layer in range(self._shape.n_layers) if self._frozen]
        freezing = appliers([Edit.set(site.name, base.read(site), range(length)) for site in held], self._shape)
        fitting = min(_TOKENS_AT_ONCE["cpu"] * 4 // length, self._budget // self._bytes(1, length, length))
        step = 1 if base.prompt.media is not None else max(1, fitting)
        for first in range(0, len(forks), step):
            batch = [
                Row(base.prompt.ids, [*freezing, *f.appliers], base.prompt.media) for f in forks[first : first + step]
            ]
            forward = Pass(base.binding, batch, observed, cancel=base.cancel, keep_edited=False)
            forward.run()
            for index in range(len(batch)):
                columns = forward.segment(index).columns
                yield {site: columns[site][rows.start : rows.stop].clone() for site in observed}
