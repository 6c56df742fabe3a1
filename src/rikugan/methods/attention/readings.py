"""The part of `p.attention` that only observes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rikugan.core.errors import ArgumentError, did_you_mean
from rikugan.core.positions import PositionsLike
from rikugan.methods.attention.attribution import Attribution
from rikugan.methods.attention.base import AttentionMethod
from rikugan.methods.attention.direct import DirectLogits
from rikugan.methods.attention.dtd import DeepTaylor
from rikugan.methods.attention.grad_cam import GradCam
from rikugan.methods.attention.heads import HeadScores
from rikugan.methods.attention.profile import Profile
from rikugan.methods.attention.relevance import Relevance
from rikugan.methods.attention.rollout import Rollout
from rikugan.methods.layers import Layers
from rikugan.model.binding.binding import Binding

if TYPE_CHECKING:
    from rikugan.api import Prober

READINGS: tuple[type[AttentionMethod], ...] = (
    Profile,
    HeadScores,
    DirectLogits,
    Rollout,
    Relevance,
    DeepTaylor,
    GradCam,
    Attribution,
)


def obstacles(binding: Binding) -> dict[str, str | None]:
    """For each method, why it can't work on this model with its default settings, or None. No forward pass."""
    return {reading.kind: reading.obstacle(binding, range(binding.shape.n_layers)) for reading in READINGS}


class AttentionReadings:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober

    def profile(
        self, layers: Layers = None, queries: PositionsLike = "all", groups: Mapping[str, PositionsLike] | None = None
    ) -> Profile:
        """Each head's entropy, concentration, distance and weight on groups of keys, averaged over `queries`."""
        return Profile(self._prober.binding, layers, queries, groups)

    def head_scores(self, layers: Layers = None, length: int | None = None, seed: int = 0) -> HeadScores:
        """Induction, previous-token and duplicate-token scores. `length` and `seed` shape the default input."""
        return HeadScores(self._prober.binding, layers, length, seed)

    def direct_logits(self, neurons: bool = False) -> DirectLogits:
        """What each head, MLP and perhaps neuron adds to a logit directly."""
        return DirectLogits(self._prober.binding, neurons)

    def rollout(self, layers: Layers = None, position: int | None = None) -> Rollout:
        """Patterns multiplied through a prefix of the layers. `position` is by default the last, or the class token."""
        return Rollout(self._prober.binding, layers, position)

    def relevance(self, layers: Layers = None) -> Relevance:
        """Attention × gradient, propagated through a prefix of the layers."""
        return Relevance(self._prober.binding, layers)

    def dtd(self, layers: Layers = None) -> DeepTaylor:
        """Relevance by deep Taylor decomposition, for one class of a ViT."""
        return DeepTaylor(self._prober.binding, layers)

    def grad_cam(self, layers: Layers = None) -> GradCam:
        """Heads weighted by their mean gradient; by default in the last layer that has a pattern."""
        return GradCam(self._prober.binding, layers)

    def attribution(self, layers: Layers = None, steps: int = 16, full: bool = False) -> Attribution:
        """Integrated gradients of each layer's pattern. `full` keeps every cell of every head."""
        return Attribution(self._prober.binding, layers, steps, full)

    def why_not(self, method: str) -> str | None:
        """Why a method can't work on this model with its default settings; None if it can."""
        known = obstacles(self._prober.binding)
        if method not in known:
            raise ArgumentError(f"No method is called {method!r}.{did_you_mean(str(method), known)} Known: {[*known]}.")
        return known[method]
