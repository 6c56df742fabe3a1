"""Edits of attention before the softmax, so that each row still sums to one.

Knockout sets chosen query-key scores to −∞. Reweighting adds log(factor) to them. Temperature divides whole rows.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Unpack

from rikugan.core import positions as selection
from rikugan.core.edit import Edit, Indices
from rikugan.core.errors import Advice, ArgumentError, RikuganWarning, finite_number, option_name, require_known
from rikugan.core.positions import PositionsLike, Selector
from rikugan.core.results.result import ProbeResult
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.sweep.axes import LayerAxis, TokenAxis, chosen_units
from rikugan.methods.causal.sweep.grid import Cell, Grid, Measured, SweepKeywords, Trial, run_grid
from rikugan.methods.layers import Layers, chosen_positions
from rikugan.model import sites
from rikugan.model.inputs.prompts import Encoded, Input, encode
from rikugan.model.sites import Site
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.api import Prober

_OVER = ("layer", "head", "key")


class AttentionEdit:
    def __init__(
        self,
        prober: Prober,
        method: str,
        amount: float,
        keys: PositionsLike,
        queries: PositionsLike = None,
        layers: Layers = None,
        *,
        heads: Indices = None,
        over: str = "layer",
        joint: bool = False,
        **unknown: Any,
    ) -> None:
        """`queries` are by default the other tokens after the first key; for a temperature or a classifier, all."""
        require_known(unknown, ("heads", "over", "joint"))
        self.prober, self.method, self.over, self.joint = prober, method, over, joint
        self.amount = finite_number(amount, "The factor" if method != "temperature" else "The temperature")
        if self.amount < 0 or (method == "temperature" and not self.amount):
            raise ArgumentError(f"{amount} is too small: a factor is at least 0, and a temperature above 0.")
        if over not in _OVER or (over, method) == ("key", "temperature"):
            raise ArgumentError(f"over is {over!r}, but it must be layer, head or, where there are keys, key.")
        if keys is None and method != "temperature" and over != "key":
            raise ArgumentError(
                "Say which tokens' attention to change with "
                + option_name("keys")
                + Advice(", or sweep over='key'.", page=", or set “over” to key.")
            )
        self.keys, self.queries = selection.selector(keys, "keys"), selection.selector(queries, "queries")
        self._classifies = prober.binding.classifies
        self.layers = LayerAxis.of(prober.shape, sites.SCORES, layers)
        self._heads = chosen_units(prober.shape, self.layers, heads) if heads is not None or over == "head" else None

    def __getstate__(self) -> dict[str, Any]:
        """A sweep goes to a cluster without the prober, since each worker has its own model."""
        return {name: value for name, value in vars(self).items() if name != "prober"}

    def edits(self, x: Input, *, bos: bool | None = None) -> list[Edit]:
        """At all the chosen layers and heads at once, for `run` or `generate` on this prompt."""
        prompt = encode(self.prober.binding, x, bos)
        heads = None if self._heads is None else list(self._heads)
        for notice in self._leaks():
            warnings.warn(notice, RikuganWarning, stacklevel=2)
        return self._edits(self.layers.present.values(), heads, prompt, self._keys_in(prompt))

    def generate(self, x: Input, max_tokens: int = 40, **options: Any) -> Recording:
        return self.prober.generate(x, max_tokens, edits=self.edits(x, bos=options.get("bos")), **options)

    def run(
        self, x: Any, metric: Metrics = None, *, bos: bool | None = None, **options: Unpack[SweepKeywords]
    ) -> ProbeResult:
        binding = self.prober.binding
        examples = gather(binding, x, None, metric, bos=bos, notices=self._leaks() if self.joint else ())
        labels = {} if self.joint else {"layer": self.layers.labels}
        tokens = TokenAxis.by_position(binding, examples, self.keys) if self.over == "key" else None
        if tokens is not None:
            labels["key"] = tokens.labels
        elif self.over == "head" and self._heads:
            labels["head"] = list(self._heads.values())
        facts = {"site": sites.SCORES, "amount": self.amount, "keys": repr(self.keys), "queries": repr(self.queries)}
        facts |= {"joint": self.joint, "missing": self.layers.missing, "layers": [s.layer for s in self.layers.sites]}
        facts |= {} if tokens is None else tokens.facts("key")
        grid = Grid(self.method, labels, facts | {"units": self._heads and list(self._heads)})
        return run_grid(binding, examples, grid, partial(self._experiment, tokens), **options)

    def _experiment(self, tokens: TokenAxis | None, trial: Trial) -> Measured:
        prompt, present, heads = trial.example.base, self.layers.present, self._heads and list(self._heads)
        rows = [((), list(present.values()))] if self.joint else [((row,), [site]) for row, site in present.items()]
        columns: list[tuple[Cell, Any, Sequence[int] | None]] = [((), heads, self._keys_in(prompt))]
        if tokens is not None:
            unseen = self.queries is None and not trial.binding.classifies  # no later token sees the last
            last = len(prompt.ids) - unseen
            columns = [((n,), heads, at) for n, at in enumerate(tokens.positions[trial.number]) if at and at[0] < last]
        elif self.over == "head":
            columns = [((n,), [head], columns[0][2]) for n, head in enumerate(heads or ())]

        def experiments() -> Iterator[tuple[Cell, list[Edit]]]:
            for (row, chosen), (column, own, keys) in product(rows, columns):
                yield (*row, *column), self._edits(chosen, own, prompt, keys)

        return trial.measure(experiments())

    def _leaks(self) -> list[str]:
        """For all layers at once, which reads as cutting the keys off."""
        if self.method != "knockout" or not self.layers.missing:
            return []
        return [f"Layers {', '.join(self.layers.missing)} have no scores to edit, so the keys get through them."]

    def _keys_in(self, prompt: Encoded) -> list[int] | None:
        return None if self.keys is None else chosen_positions(self.keys, prompt)

    def _queries_in(self, prompt: Encoded, keys: Sequence[int] | None) -> list[Selector]:
        """Tokens between the keys count, such as those between an image's tiles, or they would pass the keys on."""
        if self.queries is not None or keys is None or self._classifies:
            return [self.queries]
        if max(keys) == len(prompt.ids) - 1:
            raise ArgumentError(
                "No token comes after the last key. Say whose attention to change with " + option_name("queries") + "."
            )
        between, later = tuple(sorted(set(range(min(keys), max(keys))) - set(keys))), slice(max(keys) + 1, None)
        return [between, later] if between else [later]

    def _edits(
        self, chosen: Iterable[Site], heads: Sequence[int] | None, prompt: Encoded, keys: Sequence[int] | None
    ) -> list[Edit]:
        def edit(site: Site, queries: Selector) -> Edit:
            if self.method == "temperature":
                return Edit.scale(site.name, 1 / self.amount, queries, heads=heads)
            if not self.amount:
                return Edit.set(site.name, -math.inf, queries, heads=heads, keys=keys)
            return Edit.add(site.name, math.log(self.amount), queries, heads=heads, keys=keys)

        return [edit(site, queries) for site, queries in product(chosen, self._queries_in(prompt, keys))]
