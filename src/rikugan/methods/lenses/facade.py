"""`p.lens`"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rikugan.core.positions import PositionsLike
from rikugan.methods.layers import Layers
from rikugan.methods.lenses.embed import EmbedLens
from rikugan.methods.lenses.jacobian import JacobianLens
from rikugan.methods.lenses.logit import LogitLens
from rikugan.methods.lenses.patchscope import IDENTITY, Patchscope
from rikugan.methods.lenses.tuned import TunedLens
from rikugan.model.inputs.prompts import Input

if TYPE_CHECKING:
    from rikugan.api import Prober


class Lenses:
    """Row L of every lens reads block L's `resid_post`. `tokens` chooses positions, as `Recording.read` does."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober

    def logit(self, layers: Layers = None, tokens: PositionsLike = "all", top_k: int = 5) -> LogitLens:
        """The stream through the model's own final norm and unembedding."""
        return LogitLens(self._prober, layers, tokens, top_k)

    def tuned(self, layers: Layers = None, tokens: PositionsLike = "all", top_k: int = 5) -> TunedLens:
        """The logit lens after an affine map that was trained to predict the model's output. `fit` or `load` it."""
        return TunedLens(self._prober, layers, tokens, top_k)

    def jacobian(self, layers: Layers = None, tokens: PositionsLike = "all", top_k: int = 5) -> JacobianLens:
        """The logit lens after the layer's mean Jacobian to the last block. `fit` or `load` it."""
        return JacobianLens(self._prober, layers, tokens, top_k)

    def embed(self, layers: Layers = None, tokens: PositionsLike = "all", top_k: int = 5) -> EmbedLens:
        """The nearest input embeddings, by cosine."""
        return EmbedLens(self._prober, layers, tokens, top_k)

    def patchscope(
        self,
        layers: Layers = None,
        tokens: PositionsLike = "last",
        top_k: int = 5,
        *,
        target: Input = IDENTITY,
        at: int | str = -1,
        target_layer: int | None = None,
    ) -> Patchscope:
        """What the model says next when the stream is put at the position or span `at` of another prompt."""
        return Patchscope(self._prober, layers, tokens, top_k, target, at, target_layer)
