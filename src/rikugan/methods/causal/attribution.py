"""Attribution patching: effect ≈ (h_source − h) · dS/dh, for every cell from one backward pass.

It is a first-order guess, and fails where the model is far from linear, as in early residuals and saturated attention.
So the cells with the largest guesses are then patched for real.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch

from rikugan.core.errors import ArgumentError, at_least
from rikugan.core.metrics import KL
from rikugan.core.progress import Progress, reporting
from rikugan.core.result import ProbeResult
from rikugan.engine.gradients import slopes
from rikugan.methods.causal.axes import unit_axis
from rikugan.methods.causal.examples import Metrics
from rikugan.methods.causal.grid import Measured, Running, Trial, run_grid
from rikugan.methods.causal.patching import Patching, from_source
from rikugan.methods.causal.replacing import Layout

_EXACT = (
    "score",
    "effect",
    "mean_effect",
    "effect_low",
    "effect_high",
    "normalized",
    "normalized_low",
    "normalized_high",
)


class AttributionPatching(Patching):
    def __init__(self, *arguments: Any, confirm: int, **choice: Any) -> None:
        super().__init__(*arguments, **choice)
        if self.joint:
            raise ArgumentError(
                "A gradient would count an effect again at each of several layers. Use patch(joint=True)."
            )
        self.confirm = at_least(confirm, 0, "confirm")

    def run(
        self, x: Any, source: Any = None, metric: Metrics = None, *, bos: bool | None = None, **options: Unpack[Running]
    ) -> ProbeResult:
        """As patching's result, but estimated. Tensors named `exact_…` hold the confirmed cells, and NaN elsewhere."""
        examples, layout = self.prepare(x, source, metric, bos, "attribution_patch")
        if examples.direction == "noise" and any(isinstance(example.metric, KL) for example in examples):
            raise ArgumentError("The clean run's KL from itself has no gradient. Denoise, or use another metric.")
        n, phases = len(examples), 1 + bool(self.confirm)
        with reporting(options.get("progress", True), "Examples") as report:
            options["progress"] = lambda state: report(state._replace(total=n * phases))
            guessed = run_grid(self.binding, examples, layout.grid, partial(self._estimate, layout), **options)
            guessed.metadata["estimated"] = True
            if not self.confirm:
                return guessed
            size = guessed["mean_effect"].abs().nan_to_num(-1)
            best = size.flatten().topk(min(self.confirm, int((size >= 0).sum()))).indices
            cells = [tuple(int(index) for index in torch.unravel_index(flat, size.shape)) for flat in best]
            options["progress"] = lambda state: report(Progress(n + state.done, 2 * n, "Confirming", lambda: guessed))
            exact = run_grid(
                self.binding, examples, layout.grid, partial(self.experiment, layout, only=set(cells)), **options
            )
        return replace(
            guessed,
            tensors=guessed.tensors | {f"exact_{name}": exact[name] for name in _EXACT},
            axes=guessed.axes | {f"exact_{name}": exact.axes[name] for name in _EXACT},
            metadata=guessed.metadata | {"confirmed": [list(cell) for cell in cells]},
        )

    def _estimate(self, layout: Layout, trial: Trial) -> Measured:
        case, base, wanted = trial.case, trial.base, list(self.layers.present.values())
        found = slopes(
            self.binding, case.base, case.term, wanted, base.edits, reference=trial.reference, cancel=base.cancel
        )
        gains = {}
        for site in wanted:
            gain = (from_source(trial, site) - found.values[site]).nan_to_num(0) * found.gradients[
                site
            ]  # masked scores
            gain = gain.transpose(0, site.position_axis)
            gains[site] = (
                gain.flatten(2).sum(2) if gain.ndim == 3 else gain if unit_axis(site) else gain.sum(1, True)
            ).numpy()
        cells, effects = [], []
        for part in self.parts(trial, layout):
            units = slice(None) if part.units is None else list(part.units)
            cells.append(part.cell)
            effects.append(float(gains[part.sites[0]][:, units][list(part.positions)].sum()))
        yield cells, base.score(case.term, trial.reference) + torch.tensor(effects)
