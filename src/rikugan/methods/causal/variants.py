"""A sweep whose cells are the user's own edits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

from rikugan.core.errors import ArgumentError
from rikugan.core.limits import bounded
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Edits
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.trials import Grid
from rikugan.model.binding.binding import Binding

Variants = Iterable[Edits] | Mapping[str, Edits]


def sweep_variants(
    binding: Binding, x: Any, variants: Variants, metric: Metrics, bos: bool | None, **options: Unpack[SweepKeywords]
) -> ProbeResult:
    if not isinstance(variants, Iterable):
        raise ArgumentError(f"variants= is a list, of which each is an edit or a list of edits, not {variants!r:.80}.")
    each = variants.values() if isinstance(variants, Mapping) else variants
    listed = [list(edits) if isinstance(edits, Iterator) else edits for edits in bounded(each, "variants")]
    if not listed:
        raise ArgumentError("The list of variants is empty. Give at least one.")
    grid = Grid("sweep", {"variant": list(map(str, variants if isinstance(variants, Mapping) else listed))})
    cells = [((index,), edits) for index, edits in enumerate(listed)]
    examples = gather(binding, x, None, metric, bos=bos)
    return run_grid(binding, examples, grid, lambda trials: trials.each(lambda _: cells, strict=True), **options)
