"""A linearised pass with its answer's gradients, from which any number of seeds are pulled back in pieces."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.memory import halving, slices
from rikugan.core.progress import stop_if_cancelled
from rikugan.engine import planning
from rikugan.engine.linear.passes import LinearPass, Pulled, linearised
from rikugan.engine.linear.reading import Detours, Stops
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.why.asked_part import seeded_sites
from rikugan.methods.why.scores import explained_seed
from rikugan.methods.why.subject import Subject
from rikugan.model.sites import Site


class Seed(NamedTuple):
    """The number direction · value[cells] at a watched site."""

    site: Site
    cells: tuple[int | slice, ...]
    """An index into the value [pos, ...]."""
    direction: Tensor


@dataclass(frozen=True)
class GraphTrace:
    subject: Subject
    run: LinearPass
    answer: Seed
    gradients: dict[Site, Tensor]
    """[pos, ...]: the answer's, along all paths, at every scored site."""
    token_scores: Tensor
    """[pos]"""
    cancel: Cancel

    def value_of(self, seed: Seed) -> Tensor:
        return (seed.direction * self.run.values[seed.site][seed.cells].float()).sum()

    def pull(
        self,
        rows: Sequence[Sequence[Seed]],
        wanted: Sequence[Site],
        stops: Stops,
        read: Callable[[Pulled], Sequence[Tensor]],
        detours: Detours | None = None,
    ) -> list[Tensor]:
        """One backward pass for each row, from the sum of its seeds. It gives what `read` does, [row, ...], on the CPU.

        A piece starts at its latest seed, so rows in forward order cost the least.
        """

        def work(piece: Sequence[Sequence[Seed]]) -> list[Tensor]:
            stop_if_cancelled(self.cancel)
            return to_host(read(self.run.pull(self._dense(piece), wanted, stops, detours=detours)))

        size = planning.rows_per_pass(self.subject.binding, len(self.subject.fed.ids), graph=True)
        return [torch.cat(pieces) for pieces in zip(*halving(work, slices(rows, size)), strict=True)]

    def _dense(self, rows: Sequence[Sequence[Seed]]) -> dict[Site, Tensor]:
        found: dict[Site, Tensor] = {}
        for row, seeds in enumerate(rows):
            for site, cells, direction in seeds:
                if site not in found:
                    found[site] = self.run.values[site].new_zeros(len(rows), *self.run.values[site].shape)
                found[site][row][cells].add_(direction.to(found[site]))
        return found


@contextmanager
def traced(
    subject: Subject, scored: Collection[Site], cancel: Cancel = None, *, others: Collection[Site] = ()
) -> Iterator[GraphTrace]:
    """The answer's gradients are kept at `scored`. `others` are only watched."""
    with linearised(
        subject.binding, subject.fed, [*scored, *others, *seeded_sites(subject)], subject.edits, cancel
    ) as run:
        subject, _, start, direction = explained_seed(subject, run)
        pulled = run.pull({start: direction[None]}, list(scored))
        gradients = {site: x[0] for site, x in pulled.gradients.items()}
        yield GraphTrace(subject, run, Seed(start, (slice(None),), direction), gradients, pulled.tokens[0], cancel)
