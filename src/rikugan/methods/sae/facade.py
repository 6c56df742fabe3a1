"""`p.sae`"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from rikugan.core.errors import ArgumentError, SiteError, at_least, did_you_mean, index_in, require_known
from rikugan.core.files import PathLike
from rikugan.core.progress import Progress, Reporting, reporting
from rikugan.engine.runs import Cancel
from rikugan.methods.sae.autoencoder import SparseAutoencoder
from rikugan.methods.sae.learners.abstopk import AbsTopK
from rikugan.methods.sae.learners.base import Learner
from rikugan.methods.sae.learners.batchtopk import BatchTopK
from rikugan.methods.sae.learners.gated import Gated
from rikugan.methods.sae.learners.jumprelu import JumpReLU
from rikugan.methods.sae.learners.matryoshka import Matryoshka
from rikugan.methods.sae.learners.penalized import Penalized
from rikugan.methods.sae.learners.relu import ReLU
from rikugan.methods.sae.learners.topk import TopK
from rikugan.methods.sae.loading import load, require_transcodable
from rikugan.methods.sae.recipe import DictionaryTrainer
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.following import Following

LEARNERS: dict[str, type[Learner]] = {
    learner.kind: learner for learner in (ReLU, Gated, TopK, AbsTopK, BatchTopK, Matryoshka, JumpReLU)
}
_FEATURES, _K = 4096, 32


class Dictionaries:
    """Each kind gives something to `fit`. `k` is how many features are active on a token: exactly, or on average."""

    _binding = Following[Binding]()

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def topk(self, site: str, features: int = _FEATURES, k: int = _K) -> DictionaryTrainer:
        """Each token keeps its k largest features."""
        return self.of_kind("topk", site, features, k)

    def abstopk(self, site: str, features: int = _FEATURES, k: int = _K) -> DictionaryTrainer:
        """Each token keeps its k features of largest magnitude, with their signs."""
        return self.of_kind("abstopk", site, features, k)

    def batchtopk(self, site: str, features: int = _FEATURES, k: int = _K) -> DictionaryTrainer:
        """A batch shares k features a token in training, and one threshold decides afterwards."""
        return self.of_kind("batchtopk", site, features, k)

    def matryoshka(
        self, site: str, features: int = _FEATURES, k: int = _K, prefixes: Iterable[int] | None = None
    ) -> DictionaryTrainer:
        """BatchTopK whose first features also reconstruct alone: by default the first sixteenth and quarter."""
        return self.of_kind("matryoshka", site, features, k, prefixes=prefixes)

    def relu(
        self, site: str, features: int = _FEATURES, k: int = _K, penalty: float | None = None
    ) -> DictionaryTrainer:
        """With an L1 penalty. Unless `penalty` fixes its weight, that is adjusted until k features are active."""
        return self.of_kind("relu", site, features, k, penalty=penalty)

    def gated(
        self, site: str, features: int = _FEATURES, k: int = _K, penalty: float | None = None
    ) -> DictionaryTrainer:
        """With the L1 penalty on a gate, so that magnitudes don't shrink."""
        return self.of_kind("gated", site, features, k, penalty=penalty)

    def jumprelu(
        self, site: str, features: int = _FEATURES, k: int = _K, penalty: float | None = None
    ) -> DictionaryTrainer:
        """With a threshold for each feature, and a penalty on L0."""
        return self.of_kind("jumprelu", site, features, k, penalty=penalty)

    def of_kind(
        self, kind: str, site: str, features: int = _FEATURES, k: int = _K, **options: Any
    ) -> DictionaryTrainer:
        """Any of the above, by name."""
        return DictionaryTrainer(self._binding, _learner(kind, features, k, options), [self._binding.shape.site(site)])

    def transcoder(
        self,
        site: str | int,
        features: int = _FEATURES,
        k: int = _K,
        *,
        kind: str = "topk",
        skip: bool = False,
        target: str | None = None,
        **options: Any,
    ) -> DictionaryTrainer:
        """Any kind, from an MLP's input to its output. `site` is the layer, either end of it, or another input.

        `target` is any later site of the same block, and `skip` adds a linear map beside the features.
        """
        shape = self._binding.shape
        if not isinstance(site, str):
            site = f"blocks.{index_in(site, shape.n_layers, 'layer', negative=True)}.{sites.MLP_IN}"
        source = shape.site(site)
        if source.layer is None:
            raise SiteError(f"A transcoder stands in for a part of one block, and {site} is in none.")
        if source.kind == sites.MLP_OUT and target is None:
            source = shape.site(source.sibling(sites.MLP_IN).name)
        ends = [source, shape.site(target or source.sibling(sites.MLP_OUT).name)]
        require_transcodable(shape, *ends)
        return DictionaryTrainer(self._binding, _learner(kind, features, k, options), ends, skip=bool(skip))

    def load(
        self,
        source: PathLike,
        *,
        site: str | None = None,
        center: bool | None = None,
        scale: float | None = None,
        corpus: Any = None,
        revision: str | None = None,
        other_model: bool = False,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> SparseAutoencoder:
        """A file of ours, or one of SAELens, sparsify, dictionary_learning or Gemma Scope.

        `source` is a path, or "owner/repository/folder" on the hub.
        Its fit is measured, on `corpus` or a built-in sample, and a poor one is warned of. `site`, `center` and `scale`
        say what the file doesn't. `other_model` allows one of ours on other weights, such as a fine-tune's.
        """
        with reporting(progress, "Downloading, MB") as report:

            def arrived(name: str, done: int, total: int) -> None:
                report(Progress(done / 1e6, math.ceil(total / 1e6) or None, name))

            return load(self._binding, source, site, center, scale, corpus, revision, other_model, arrived, cancel)


def _learner(kind: str, features: int, k: int, options: dict[str, Any]) -> Learner:
    if kind not in LEARNERS:
        raise ArgumentError(f"No kind is called {kind!r}.{did_you_mean(str(kind), LEARNERS)} Known: {list(LEARNERS)}.")
    own = ["penalty"] if issubclass(LEARNERS[kind], Penalized) else ["prefixes"] * (kind == "matryoshka")
    require_known(options, ["features", "k", *own], f" The kind is {kind}.")
    features, k = at_least(features, 1, "features"), at_least(k, 1, "k")
    if k > features:
        raise ArgumentError(f"k is {k}, but there are only {features} features. Lower k, or raise features.")
    return LEARNERS[kind](features, k, **options)
