"""Path patching (Wang et al., 2022): what a head does to a receiver directly or through MLPs, but through no other
head.

Four runs: the clean prompt; the donor; the clean prompt with the sender from the donor and every other head frozen,
which gives the receivers' new values; and the clean prompt with only those. To the final residual the third run is the
fourth, and since frozen heads move nothing between positions, it computes only the positions that the metric reads.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY
from functools import partial
from itertools import product
from typing import Annotated, Any

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, UnsupportedModelError, index_in
from rikugan.core.limits import bounded
from rikugan.core.positions import PositionsLike, selector
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits
from rikugan.jobs.choosing import Cluster
from rikugan.methods.causal.inputs.examples import Examples, Metrics
from rikugan.methods.causal.patching import Pairing, from_source, shared_prefix
from rikugan.methods.causal.sweep.axes import positions_in
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.replacing import from_values, replacing_edit
from rikugan.methods.causal.sweep.trials import Cell, Grid, Measured, Trial, Trials
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import InJson, MethodOptions
from rikugan.methods.registry.recording import records_call
from rikugan.methods.registry.shared import AlignOption, DirectionOption, PositionsOption, ToleranceOption, UnevenOption
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.up_to_date import UpToDate
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

Head = str | tuple[int, int]
Receiver = str | tuple[int, int, str]
Senders = dict[Cell, dict[int, list[int]]]
"""For each cell, its heads by layer."""
_INPUTS = {"q": sites.Q, "k": sites.K, "v": sites.V}


def why_no_paths(shape: ModelShape) -> str | None:
    lacking = [str(n) for n, layer in enumerate(shape.layers) if sites.Z not in layer.paths]
    return f"layers {', '.join(lacking)} have no attention heads to freeze" if lacking else None


class PathPatching:
    """Made by `p.causal.path`. `run` tests chosen senders, and `sweep` each in turn."""

    binding = UpToDate[Binding]()

    def __init__(
        self, binding: Binding, to: Receiver | Iterable[Receiver] | None, positions: PositionsLike, pairing: Pairing
    ) -> None:
        if reason := why_no_paths(binding.shape):
            raise UnsupportedModelError(f"Path patching can't work on {binding.shape.name}: {reason}. Use patch.")
        self.binding, self.pairing, self.positions = binding, pairing, selector(positions, "positions")
        self.receivers: dict[Site, list[int]] = {}
        self._names: list[str] = []
        for receiver in [] if to in (None, "final") else _several(to):
            layer, head, letter = _parsed(binding.shape, receiver, 3)
            sizes = binding.shape.layers[layer]
            group = 1 if letter == "q" else sizes.n_heads // sizes.n_kv_heads
            kind = sites.ROT_K if letter == "k" and sizes.kv_from is not None else _INPUTS[letter]
            site = binding.shape.site(Site(layer, kind).name)
            served = range(head - head % group, head - head % group + group)
            self.receivers[site] = sorted({*self.receivers.get(site, []), head // group})
            self._names.append(f"{layer}.{head}.{letter}" + f" (shared by heads {list(served)})" * (group > 1))
        self._depth = max((site.layer or 0 for site in self.receivers), default=binding.shape.n_layers)
        if not self._depth:
            raise ArgumentError("No head comes before layer 0, so nothing can send to it. Choose a later receiver.")

    @records_call
    def sweep(
        self,
        x: Any,
        donor: Any = None,
        metric: Metrics = None,
        *,
        bos: bool | None = None,
        edits: Edits = None,
        tolerance: float | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Take every head before the last receiver as the sender, in turn.

        Args:
            x: `rk.Pair`s, of which `direction` chooses the side to run; or the prompts to run, with `donor`.
            donor: The prompts to take values from: one for each of `x`, or one for all.
            metric: Such as `rk.LogitDiff`, or a list with one for each input. By default a pair's own answers are
                scored.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            edits: In force in the baseline and in every experiment, but not in the run that values are taken from.
            tolerance: A cell stops taking examples once its interval is within ± this, as a share of the gap.
                `count` says how many it took. By default every cell takes all.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, layer, head], and `mean_effect` [layer, head] with its interval. `normalized`
            is that as a share of the gap between the two prompts' scores.

        Example:
            >>> pair = rk.Pair("The Eiffel Tower is in", "The Sears Tower is in", " Paris", " Chicago")
            >>> p.causal.path("2.1.q").sweep(pair).top(3)
        """
        options = SweepKeywords(edits=edits, tolerance=tolerance, progress=progress, cancel=cancel, cluster=cluster)
        counts = [layer.n_heads for layer in self.binding.shape.layers[: self._depth]]
        labels = {"layer": list(map(str, range(self._depth))), "head": list(map(str, range(max(counts))))}
        cells: Senders = {(layer, head): {layer: [head]} for layer, count in enumerate(counts) for head in range(count)}
        return self._run(labels, cells, self.pairing.gather(self.binding, x, donor, metric, bos), options)

    @records_call
    def run(
        self,
        x: Any,
        donor: Any = None,
        metric: Metrics = None,
        *,
        senders: Head | Iterable[Head],
        bos: bool | None = None,
        edits: Edits = None,
        tolerance: float | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Patch the paths from some senders together.

        Args:
            x: `rk.Pair`s, of which `direction` chooses the side to run; or the prompts to run, with `donor`.
            donor: The prompts to take values from: one for each of `x`, or one for all.
            metric: Such as `rk.LogitDiff`, or a list with one for each input. By default a pair's own answers are
                scored.
            senders: Heads, each as "9.9" or (9, 9).
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            edits: In force in the baseline and in every experiment, but not in the run that values are taken from.
            tolerance: A cell stops taking examples once its interval is within ± this, as a share of the gap.
                `count` says how many it took. By default every cell takes all.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, senders], and `mean_effect` [senders] with its interval.

        Example:
            >>> pair = rk.Pair("The Eiffel Tower is in", "The Sears Tower is in", " Paris", " Chicago")
            >>> p.causal.path().run(pair, senders=["9.9", "9.6"])["normalized"]
        """
        options = SweepKeywords(edits=edits, tolerance=tolerance, progress=progress, cancel=cancel, cluster=cluster)
        heads: dict[int, list[int]] = {}
        for layer, head, _ in dict.fromkeys(_parsed(self.binding.shape, sender, 2) for sender in _several(senders)):
            if layer >= self._depth:
                raise ArgumentError(f"Head {layer}.{head} doesn't come before any receiver, so there is no such path.")
            heads.setdefault(layer, []).append(head)
        label = ", ".join(f"{layer}.{head}" for layer, listed in heads.items() for head in listed)
        return self._run(
            {"senders": [label]}, {(0,): heads}, self.pairing.gather(self.binding, x, donor, metric, bos), options
        )

    def _run(
        self, labels: dict[str, list[str]], cells: Senders, examples: Examples, options: SweepKeywords
    ) -> ProbeResult:
        heads = [Site(layer, sites.Z) for layer in range(self.binding.shape.n_layers)]
        facts = {"site": sites.Z, "receivers": self._names or ["final residual"], "positions": repr(self.positions)}
        grid = Grid("path", labels, facts, [*heads, *self.receivers], heads[: self._depth])
        return run_grid(self.binding, examples, grid, partial(self._experiment, cells), **options)

    def _experiment(self, cells: Senders, trials: Trials) -> Measured:
        wanted = {cell: heads for cell, heads in cells.items() if trials.wants(cell)}
        positions = {trial: self._positions_in(trial) for trial in trials}

        def sending() -> Iterator[tuple[Trial, Cell, list[Edit]]]:
            for trial, at in positions.items():
                edit_of = from_values(partial(from_source, trial))
                for cell, heads in wanted.items():
                    yield trial, cell, [edit_of(Site(layer, sites.Z), at, own) for layer, own in heads.items() if at]

        if not self.receivers:
            return trials.measure(sending(), frozen=True)
        arrived = trials.sweep(frozen=True).values(((x.base, edits) for x, _, edits in sending()), self.receivers)

        def receiving() -> Iterator[tuple[Trial, Cell, list[Edit]]]:
            for (trial, (cell, heads)), seen in zip(product(trials, wanted.items()), arrived, strict=True):
                later, at = [site for site in self.receivers if (site.layer or 0) > min(heads)], positions[trial]
                yield trial, cell, [replacing_edit(x, seen[x], at, self.receivers[x]) for x in later if seen]

        return trials.measure(receiving())

    def _positions_in(self, trial: Trial) -> list[int]:
        assert trial.case.alignment is not None
        chosen = set(positions_in(trial.case, self.positions)) & set(trial.case.alignment.matched)
        if not self.receivers:
            chosen &= set(trial.target.every)
        return sorted(chosen - set(range(shared_prefix(trial))))


def _several(given: Any) -> Sequence[Any]:
    single = isinstance(given, str) or (isinstance(given, tuple) and given and isinstance(given[0], int))
    found = (
        given.replace(",", " ").split() if isinstance(given, str) else [given] if single else bounded(given, "heads")
    )
    if not found:
        raise ArgumentError("The list of heads is empty. Name at least one.")
    return found


def _parsed(shape: ModelShape, given: Any, n_parts: int) -> tuple[int, int, str]:
    text = ".".join(map(str, given)) if isinstance(given, tuple | list) else given
    found = re.fullmatch(r"(\d{1,6})\.(\d{1,6})(?:\.([qkv]))?", text.lower()) if isinstance(text, str) else None
    if found is None or bool(found[3]) != (n_parts == 3):
        like = "'9.9.q' or (9, 9, 'q'), with q, k or v" if n_parts == 3 else "'9.9' or (9, 9)"
        raise ArgumentError(
            f"{given!r:.60} doesn't name a {'receiver' if n_parts == 3 else 'head'}. Write it as {like}."
        )
    layer = index_in(int(found[1]), shape.n_layers, "layer")
    return layer, index_in(int(found[2]), shape.layers[layer].n_heads, "head"), found[3] or ""


@register_method(
    "path",
    title="Path patching",
    question="Which heads reach the output, or a later head, through no other head?",
    returns="`normalized` and `mean_effect` [layer, head], with intervals, and each example's `effect`.",
    group="Causal",
    path="causal.path",
    reads="pairs",
    run="sweep",
)
class PathOptions(MethodOptions):
    """Patch what heads send to the final residual, or to the inputs of later heads, and to nothing else.

    Example:
        >>> pair = rk.Pair("The Eiffel Tower is in", "The Sears Tower is in", " Paris", " Chicago")
        >>> p.causal.path(to="2.1.q").sweep(pair).top(3)
    """

    to: Annotated[Receiver | Iterable[Receiver] | None, InJson(str | None)] = None
    """Receivers, such as 9.9.q 9.6.q. By default the final residual."""
    _: KW_ONLY
    positions: PositionsOption = None
    direction: DirectionOption = "noise"
    align: AlignOption = "auto"
    uneven: UnevenOption = "end"
    tolerance: ToleranceOption = None

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        return why_no_paths(binding.shape)

    def build(self, p: Runner) -> PathPatching:
        return PathPatching(p.binding, self.to, self.positions, Pairing(self.direction, self.align, self.uneven))
