"""`p.causal`"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from rikugan.core.positions import PositionsLike
from rikugan.methods.causal.ablation import Ablation, Mode
from rikugan.methods.causal.attribution import AttributionPatching
from rikugan.methods.causal.images import Regions
from rikugan.methods.causal.inputs.alignment import Align, Uneven
from rikugan.methods.causal.inputs.examples import Direction
from rikugan.methods.causal.knockout import AttentionEdit
from rikugan.methods.causal.patching import Pairing, Patching
from rikugan.methods.causal.path import PathPatching, Receiver
from rikugan.methods.causal.steering import Steering
from rikugan.methods.causal.sweep.replacing import Over
from rikugan.methods.causal.visual_steering import VisualSteering
from rikugan.methods.circuits.facade import CircuitMethods
from rikugan.methods.layers import Layers


class Causal(CircuitMethods):
    """`**choice` is `positions`, and `heads`, `neurons` or `experts`; and `joint=True`, for all layers at once."""

    def patch(
        self,
        site: str = "resid_pre",
        over: Over = "auto",
        layers: Layers = None,
        *,
        direction: Direction = "denoise",
        align: Align = "auto",
        uneven: Uneven = "end",
        **choice: Any,
    ) -> Patching:
        """Take one part of a site at a time from another prompt's run."""
        return Patching(self._prober.binding, site, over, layers, Pairing(direction, align, uneven), **choice)

    def attribution_patch(
        self,
        site: str = "z",
        over: Over = "auto",
        layers: Layers = None,
        *,
        confirm: int = 10,
        direction: Direction = "denoise",
        align: Align = "auto",
        uneven: Uneven = "end",
        **choice: Any,
    ) -> AttributionPatching:
        """Estimate every patch from one gradient, and run the `confirm` largest for real."""
        pairing = Pairing(direction, align, uneven)
        return AttributionPatching(self._prober.binding, site, over, layers, pairing, confirm=confirm, **choice)

    def ablate(
        self,
        site: str = "z",
        over: Over = "auto",
        layers: Layers = None,
        *,
        mode: Mode = "zero",
        seed: int = 0,
        **choice: Any,
    ) -> Ablation:
        """Replace one part of a site at a time by zeros, its mean, or its value in another prompt."""
        return Ablation(self._prober.binding, site, over, layers, mode, seed, **choice)

    def path(
        self,
        to: Receiver | Iterable[Receiver] | None = None,
        *,
        positions: PositionsLike = None,
        direction: Direction = "noise",
        align: Align = "auto",
        uneven: Uneven = "end",
    ) -> PathPatching:
        """Patch what heads send to the final residual, or `to` inputs such as "9.9.q", and to nothing else."""
        return PathPatching(self._prober.binding, to, positions, Pairing(direction, align, uneven))

    def steer(
        self,
        vector: Any,
        layers: Layers = None,
        strengths: float | Iterable[float] = (-2, -1, 0, 1, 2),
        *,
        site: str = "resid_post",
        positions: PositionsLike = slice(1, None),
        joint: bool = False,
    ) -> Steering:
        """Add a vector: one tensor, one for each layer, or `p.steering_vector`'s."""
        return Steering(self._prober.binding, vector, layers, strengths, site, positions, joint)

    def knockout(
        self, keys: PositionsLike = None, queries: PositionsLike = None, layers: Layers = None, **choice: Any
    ) -> AttentionEdit:
        """Stop `queries` from attending to `keys`. It takes `heads`, `joint`, and `over` "layer", "head" or "key"."""
        return AttentionEdit(self._prober, "knockout", 0.0, keys, queries, layers, **choice)

    def visual_steering(self, strength: float = 0.03, layers: Layers = None) -> VisualSteering:
        """Push the answer towards what the image adds to the prompt."""
        return VisualSteering(self._prober, strength, layers)

    def regions(self, across: int = 4, by: Literal["knockout", "mean"] = "mean") -> Regions:
        """Rank the parts of an image by what taking each away does to the answer."""
        return Regions(self._prober.binding, across, by)
