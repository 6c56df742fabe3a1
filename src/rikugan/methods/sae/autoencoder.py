"""A dictionary together with its model, and with how well it fits there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from rikugan.core.edit import Edit, Indices
from rikugan.core.errors import at_least, index_in
from rikugan.core.files import PathLike
from rikugan.core.positions import PositionsLike, indices
from rikugan.core.progress import Reporting, reporting
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Cancel, Edits
from rikugan.methods.sae import quality, reading
from rikugan.methods.sae.dictionary import Dictionary
from rikugan.methods.sae.editing import AFTER_FIRST, Values
from rikugan.methods.sae.formats.card import model_card
from rikugan.methods.sae.formats.export import write_saelens
from rikugan.methods.sae.inputs import inputs_of
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import encode, is_many
from rikugan.model.stamp import ModelStamp


class SparseAutoencoder:
    def __init__(self, binding: Binding, dictionary: Dictionary, measured: quality.DictionaryQuality) -> None:
        self._binding = binding
        self.dictionary = dictionary
        self.quality = measured
        """As measured when it was loaded or trained."""

    @property
    def site(self) -> str:
        return self.dictionary.site

    @property
    def output_site(self) -> str:
        """Its site, or what a transcoder predicts."""
        return self.dictionary.output_site

    @property
    def kind(self) -> str:
        return self.dictionary.kind

    @property
    def n_features(self) -> int:
        return self.dictionary.n_features

    @property
    def digest(self) -> str:
        return self.dictionary.digest

    @property
    def card(self) -> str:
        """The model card, in Markdown."""
        return model_card(self.dictionary)

    def encode(self, acts: Any) -> Tensor:
        """Activations [..., width] -> codes [..., feature], in float32 on the same device."""
        return self.dictionary.encode(acts)

    def decode(self, codes: Any, acts: Any = None) -> Tensor:
        """Codes [..., feature] -> [..., width]. One that normalises or has a skip matrix needs its input too."""
        return self.dictionary.decode(codes, acts)

    def direction(self, feature: int) -> Tensor:
        """[width]: what one unit of the feature adds at `output_site`."""
        return self.dictionary.direction(feature)

    def edit(
        self,
        ablate: Indices = None,
        *,
        clamp: Values = None,
        steer: Values = None,
        positions: PositionsLike = AFTER_FIRST,
    ) -> Edit:
        """Set features to zero, hold them at values, or add to them. By default at every position after the first."""
        self._own_binding()
        return self.dictionary.edit(ablate, clamp=clamp, steer=steer, positions=positions)

    def run(
        self, x: Any, top_k: int = 10, *, edits: Edits = None, bos: bool | None = None, cancel: Cancel = None
    ) -> Any:
        """`codes` [pos, feature], and the strongest of them at each position. For a list of inputs, a result each."""
        top_k, edits = at_least(top_k, 1, "top_k"), list(edits) if isinstance(edits, Iterator) else edits
        binding = self._own_binding()
        prompts = [encode(binding, one, bos) for one in (x if is_many(x) else [x])]
        found = [reading.per_token(binding, self.dictionary, one, top_k, edits, cancel) for one in prompts]
        return list(map(self._with_quality, found)) if is_many(x) else self._with_quality(found[0])

    def profile(
        self,
        corpus: Any,
        features: Indices = None,
        top_k: int = 10,
        *,
        progress: Reporting = True,
        cancel: Cancel = None,
    ) -> ProbeResult:
        """Each feature's `density`, `mean` when active and `max` over a corpus, and the tokens that it promotes."""
        asked = range(self.n_features) if features is None else indices(features, "features")
        chosen, top_k = [index_in(n, self.n_features, "feature") for n in asked], at_least(top_k, 0, "top_k")
        inputs = inputs_of(binding := self._own_binding(), corpus)
        with reporting(progress, "Profiling features") as report:
            found = reading.profile(binding, self.dictionary, inputs, chosen, top_k, report, cancel)
        return self._with_quality(found)

    def measure(self, corpus: Any, *, progress: Reporting = True, cancel: Cancel = None) -> quality.DictionaryQuality:
        """Its explained variance, L0 and spliced loss on all of a corpus."""
        inputs = inputs_of(binding := self._own_binding(), corpus)
        with reporting(progress, "Measuring the fit") as report:
            prompts = inputs.reported(report)
            return quality.measure(binding, self.dictionary, prompts, inputs.description, cancel=cancel)

    def save(self, path: PathLike) -> None:
        """One file, by custom with the suffix .sae."""
        self.dictionary.write(path)

    def export(self, folder: PathLike) -> None:
        """A new folder that SAELens loads with `SAE.load_from_disk`."""
        write_saelens(self.dictionary, self._binding.shape, folder)

    def _own_binding(self) -> Binding:
        """The model as it is now, which must still be the one that this was trained or loaded for."""
        binding = self._binding.latest(read=True)
        ModelStamp.of(self._binding.shape).require_same(binding.shape, "dictionary")
        return binding

    def _with_quality(self, result: ProbeResult) -> ProbeResult:
        return replace(result, metadata=result.metadata | {"quality": self.quality.to_dict()})

    def __repr__(self) -> str:
        return f"{repr(self.dictionary)[:-1]}: {self.quality}>"
