"""A vector added to a site, at each layer and strength in turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any

import torch
from torch import Tensor

from rikugan.core.call import Call, call
from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, finite_number, option_name
from rikugan.core.limits import MOST_STEPS, bounded
from rikugan.core.positions import PositionsLike
from rikugan.core.progress import Reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel, Edits
from rikugan.jobs.choosing import Cluster
from rikugan.methods.causal.inputs.examples import Metrics, gather
from rikugan.methods.causal.sweep.axes import LayerAxis
from rikugan.methods.causal.sweep.grid import SweepKeywords, run_grid
from rikugan.methods.causal.sweep.trials import Cell, Grid
from rikugan.methods.layers import Layers
from rikugan.methods.registry.catalog import register_method
from rikugan.methods.registry.options import MethodOptions, OptionUse
from rikugan.methods.registry.recording import records_call
from rikugan.methods.registry.shared import IndicesOption, JointOption, NumbersOption, TokensOption, ToleranceOption
from rikugan.methods.vectors import SteeringVector
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.up_to_date import UpToDate
from rikugan.model.sites import Site


class Steering:
    """Made by `p.causal.steer`. `run` sweeps it, and `edits` gives it as edits."""

    binding = UpToDate[Binding]()

    def __init__(
        self,
        binding: Binding,
        vector: Any,
        layers: Layers,
        strengths: float | Iterable[float],
        site: str,
        positions: PositionsLike,
        joint: bool,
    ) -> None:
        by_layer = (
            vector.vectors if isinstance(vector, SteeringVector) else vector if isinstance(vector, Mapping) else None
        )
        self.binding, self.positions, self.joint = binding, positions, joint
        self.layers = LayerAxis.of(binding.shape, site, list(by_layer) if layers is None and by_layer else layers)
        self.strengths = listed_strengths(strengths)
        if by_layer and (
            lacking := [site.layer for site in self.layers.present.values() if site.layer not in by_layer]
        ):
            raise ArgumentError(f"There is no vector for layer {lacking[0]}. There are ones for {list(by_layer)}.")
        present = self.layers.present
        given = [by_layer[site.layer or 0] for site in present.values()] if by_layer else vector
        self._vectors = dict(zip(present, _one_each(given, present, binding), strict=True))

    def edits(self, strength: float = 1.0) -> list[Edit]:
        """Add the vector at all the chosen layers at once.

        Args:
            strength: What the vector is multiplied by.

        Returns:
            Edits for `run` or `generate`.

        Example:
            >>> vector = p.steering_vector("I love it", "I hate it", layers=[6])
            >>> p.generate("The Eiffel Tower is in", 3, edits=p.causal.steer(vector).edits(2.0)).continuation
        """
        return self._edits(finite_number(strength, "strength"), self._vectors)

    def _edits(self, strength: float, rows: Iterable[int]) -> list[Edit]:
        return [Edit.add(self.layers.sites[row].name, strength * self._vectors[row], self.positions) for row in rows]

    @records_call
    def run(
        self,
        x: Any,
        metric: Metrics = None,
        *,
        bos: bool | None = None,
        edits: Edits = None,
        tolerance: float | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> ProbeResult:
        """Add the vector at each layer and strength in turn, and score the run.

        Args:
            x: Text, token ids, chat messages or a `Prompt`; an `rk.Pair`, of which the clean prompt is run; or a list
                of these.
            metric: Such as `rk.LogitDiff`, or a list with one for each input. By default a pair's own answers are
                scored.
            bos: True makes sure that each input starts with BOS, and False removes it. By default the tokenizer
                decides.
            edits: In force in the baseline and in every experiment.
            tolerance: A cell stops taking examples once its interval is within ± this, in the metric's units.
                `count` says how many it took. By default every cell takes all.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            `score` and `effect` [example, layer, strength], and `mean_effect` [layer, strength] with its interval.

        Example:
            >>> vector = p.steering_vector("I love it", "I hate it", layers=[6])
            >>> p.causal.steer(vector).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
        """
        options = SweepKeywords(edits=edits, tolerance=tolerance, progress=progress, cancel=cancel, cluster=cluster)
        every = list(self._vectors)
        rows: list[tuple[Cell, list[int]]] = [((), every)] if self.joint else [((n,), [n]) for n in every]
        cells = [
            ((*row, n), self._edits(s, chosen) if s else [])
            for row, chosen in rows
            for n, s in enumerate(self.strengths)
        ]
        labels = {} if self.joint else {"layer": self.layers.labels}
        facts = {"site": self.layers.sites[0].kind, "joint": self.joint, "missing": self.layers.missing}
        facts |= {"layers": [site.layer for site in self.layers.sites], "positions": repr(self.positions)}
        grid = Grid("steer", labels | {"strength": [f"{strength:g}" for strength in self.strengths]}, facts)
        examples = gather(self.binding, x, None, metric, bos=bos)
        return run_grid(self.binding, examples, grid, lambda trials: trials.each(lambda _: cells), **options)


def _one_each(vector: Any, present: Mapping[int, Site], binding: Binding) -> list[Tensor]:
    """One vector for all layers, or a row for each. Never a row for each position, which would look the same."""
    width = binding.shape.widths[next(iter(present.values()))]
    try:
        found = (
            torch.stack([torch.as_tensor(x).cpu() for x in vector])
            if isinstance(vector, list | tuple)
            else torch.as_tensor(vector)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"The vector must be a tensor, or one for each layer, not {vector!r:.80}.") from error
    if found.shape not in (width, (len(present), *width)):
        raise ArgumentError(
            f"The vector has shape {list(found.shape)}. Give {list(width)}, or {[len(present), *width]} for each layer."
        )
    return list(found.expand(len(present), *width))


def listed_strengths(given: Any) -> list[float]:
    """One number or several, in a list or a tensor."""
    given = given.tolist() if hasattr(given, "tolist") else given
    given = bounded(given, "strengths", most=MOST_STEPS) if isinstance(given, Iterable) else [given]
    found = [finite_number(each, "A strength") for each in given]
    if not found:
        raise ArgumentError(option_name("strengths") + " is empty. Give at least one.")
    return found


@register_method(
    "steer",
    title="Steering",
    question="How does the answer move along the difference between two texts?",
    returns="`mean_effect` [layer, strength] with its interval, and each example's `effect`.",
    group="Causal",
    path="causal.steer",
    needs="text",
)
class SteerOptions(MethodOptions):
    """Add a vector to a site.

    Example:
        >>> vector = p.steering_vector("I love it", "I hate it", layers=[6])
        >>> p.causal.steer(vector, strengths=[0, 1, 2]).run("The Eiffel Tower is in", rk.LogProb(" Paris"))["effect"]
    """

    vector: Annotated[Any, OptionUse.LIBRARY]
    """One tensor, one for each layer, or what `p.steering_vector` gives."""
    layers: IndicesOption = None
    """By default those that the vector is of. From two texts, it is of the middle one."""
    strengths: NumbersOption = (-2, -1, 0, 1, 2)
    """Multiples of the vector."""
    _: KW_ONLY
    site: Annotated[str, OptionUse.LIBRARY] = "resid_post"
    """Where to add it."""
    positions: Annotated[TokensOption, OptionUse.ADVANCED] = slice(1, None)
    """Only these positions, or this span. By default every one but the first."""
    joint: JointOption = False
    tolerance: ToleranceOption = None
    towards: Annotated[str, OptionUse.REQUEST] = "I love it"
    """A text to steer towards."""
    away: Annotated[str, OptionUse.REQUEST] = "I hate it"
    """A text to steer away from."""

    def build(self, p: Runner) -> Steering:
        return Steering(p.binding, self.vector, self.layers, self.strengths, self.site, self.positions, self.joint)

    def configuring_call(self, path: str) -> Call:
        vector = call("p.steering_vector", self.towards, self.away, self.layers)
        return call(f"p.{path}", vector, **self._given() | {"vector": None, "layers": None})
