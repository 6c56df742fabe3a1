"""Transcoders for all of a model's layers, together with that model and with how well they fit it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rikugan.core.edit import Edit, Indices
from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.positions import PositionsLike
from rikugan.engine import capture, planning
from rikugan.engine.runs import Cancel
from rikugan.methods.registry.recording import records_call
from rikugan.methods.sae import coder, quality
from rikugan.methods.sae.autoencoder import SparseAutoencoder
from rikugan.methods.sae.editing import AFTER_FIRST, Values, feature_edits
from rikugan.methods.sae.quality import DictionaryQuality
from rikugan.methods.sae.sets.stored import StoredLayer
from rikugan.methods.sae.stream import require_finite
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.stamp import ModelStamp


class TranscoderSet:
    """One transcoder for each layer, or a cross-layer one. `p.sae.load` gives it, and `p.why` takes it."""

    def __init__(
        self, binding: Binding, coders: Sequence[StoredLayer], fits: Sequence[DictionaryQuality], origin: str
    ) -> None:
        self._binding, self.coders = binding, tuple(coders)
        self.model = ModelStamp.of(binding.shape)
        self.origin = origin
        self.layer_quality = list(fits)
        """Each layer's `explained_variance` and `l0`, as measured when it was loaded."""
        self.quality = _mean(fits, self.coders[0].site)
        """Their means, and a `warning` if the fit is poor."""

    @property
    def cross_layer(self) -> bool:
        """Whether a feature also writes to the MLP outputs of all later layers."""
        return len(self.coders[0].writes) > 1

    @property
    def kind(self) -> str:
        return self.coders[0].kind

    @property
    def n_features(self) -> int:
        """In all layers together."""
        return sum(each.n_features for each in self.coders)

    @records_call
    def layer(self, layer: int) -> SparseAutoencoder:
        """Read one layer of a per-layer set into memory, to run, profile, index or save it.

        Args:
            layer: Its number.

        Returns:
            A transcoder like any other.

        Raises:
            ArgumentError: The set is cross-layer.

        Example:
            >>> p.sae.load("owner/transcoders").layer(6).run("The Eiffel Tower is in")  # doctest: +SKIP
        """
        if self.cross_layer:
            raise ArgumentError(NOT_ALONE)
        layer = self._number(layer)
        fit = self.layer_quality[layer]
        whole = self.coders[layer].whole({"origin": self.origin, "quality": fit.to_dict()})
        return SparseAutoencoder(self._own_binding(), whole.moved(model=self.model), fit)

    def encode(self, layer: int, acts: Any) -> Tensor:
        """Turn the activations that one layer's features read into codes.

        Args:
            layer: Its number.
            acts: [..., width], from the site `coders[layer].site`.

        Returns:
            Codes [..., feature], in float32 on the same device.

        Example:
            >>> p.sae.load("owner/transcoders").encode(6, rec["blocks.6.mlp.hook_in"])  # doctest: +SKIP
        """
        own, x = self.coders[self._number(layer)], torch.as_tensor(acts)
        if x.shape[-1:] != (own.d_in,):
            raise ArgumentError(f"The activations have shape {list(x.shape)}, but {own.site} has {own.d_in} values.")
        found = coder.sparse_codes(own, rows := x.reshape(-1, own.d_in))
        z = found.values.new_zeros(len(rows), own.n_features).index_put_(found[:2], found.values)
        return z.view(*x.shape[:-1], -1)

    def edit(
        self,
        layer: int,
        ablate: Indices = None,
        *,
        clamp: Values = None,
        steer: Values = None,
        positions: PositionsLike = AFTER_FIRST,
    ) -> list[Edit]:
        """Make edits of some features of one layer. The reconstruction errors stay as they were.

        Args:
            layer: The layer that the features read.
            ablate: Features to set to zero.
            clamp: By feature, the value to hold it at.
            steer: By feature, what to add to it.
            positions: Where. By default everywhere but at position 0.

        Returns:
            An edit for each layer that they write to.

        Example:
            >>> p.run("Hello", edits=p.sae.load("owner/transcoders").edit(6, ablate=[12]))  # doctest: +SKIP
        """
        self._own_binding()
        return feature_edits(self.coders[self._number(layer)], ablate, clamp, steer, positions)

    def _number(self, layer: int) -> int:
        return index_in(layer, len(self.coders), "layer", negative=True)

    def _own_binding(self) -> Binding:
        binding = self._binding.latest(read=True)
        self.model.require_same(binding.shape, "transcoder set")
        return binding

    def __repr__(self) -> str:
        what = "cross-layer transcoder" if self.cross_layer else "transcoder set"
        return f"<{self.kind} {what} of {self.n_features:,} features in {len(self.coders)} layers: {self.quality}>"


NOT_ALONE = (
    "The features of a cross-layer transcoder write to every later layer, so one layer is no transcoder by itself. "
    "Use the whole set, with p.why(dictionaries=) or its own edit."
)


def layer_fits(
    binding: Binding, coders: Sequence[StoredLayer], prompts: Iterable[Encoded], sample: str, cancel: Cancel
) -> list[DictionaryQuality]:
    """The sample is small, and is taken whole so that each matrix is read once."""
    wanted = {binding.shape.site(name) for each in coders for name in (each.site, each.writes[0])}

    def work(batch: Sequence[Encoded]) -> dict[str, Tensor]:
        found = capture.capture_ordinary(binding, batch, wanted, cancel)[0]
        return {site.name: require_finite(binding, site, x) for site, x in found.items()}

    batches = list(planning.prompts_in_batches(binding, prompts, work, extra=capture.kept_bytes(binding, wanted)))
    values = {site.name: torch.cat([batch[site.name] for batch in batches]) for site in wanted} if batches else {}
    outputs = [values[each.writes[0]].float() for each in coders] if batches else []
    spreads = [float((y - y.mean(0)).square().sum()) for y in outputs]
    if not spreads or not all(spreads):
        raise ArgumentError(f"There are too few different tokens in {sample} to measure a fit. Give more text.")
    active, count = [coder.sparse_codes(each, values[each.site]) for each in coders], len(outputs[0])
    return [
        DictionaryQuality(1 - float(error.square().sum()) / spread, len(found.values) / count, count, sample)
        for error, spread, found in zip(coder.errors(coders, values, active), spreads, active, strict=True)
    ]


def _mean(fits: Sequence[DictionaryQuality], site: str) -> DictionaryQuality:
    explained, l0 = fmean(fit.explained_variance for fit in fits), fmean(fit.l0 for fit in fits)
    mean = replace(fits[0], explained_variance=explained, l0=l0)
    if explained >= quality.POOR:
        return mean
    return replace(
        mean,
        warning=f"These transcoders fit poorly: in the mean layer they explain {explained:.1%} of the variance, with "
        f"L0 {l0:.1f} ({mean.sample}). They may be for another model, for another input than {site.split('.', 2)[2]}, "
        "or for other text: load them with a corpus like their own.",
    )
