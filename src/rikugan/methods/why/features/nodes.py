"""Features and errors as a graph's nodes, as in circuit-tracer.

A direct path ends at a site that a dictionary reconstructs, except that it follows a skip matrix. A feature's inputs
are those of its pre-activation, and an error has none.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from rikugan.engine.linear.reading import Detours, Stops
from rikugan.methods.sae import codes
from rikugan.methods.sae.coder import Coder, SparseCodes, written
from rikugan.methods.why.features.activity import ActiveFeatures
from rikugan.methods.why.features.coders import coder_of, coder_sites, part_at
from rikugan.methods.why.features.scoring import feature_scores, scored_features
from rikugan.methods.why.graph.kinds import Inflow, NodeTarget
from rikugan.methods.why.graph.trace import GraphTrace, Seed
from rikugan.model.sites import Site
from rikugan.views.why_schema import ScoredPart, WhyPart

_Writes = list[tuple[Site, Tensor]]
"""What a part adds at its token, [width] at each site."""


class FeatureNodes:
    """A `NodeKind`, for one trace."""

    names = ("feature", "error")

    def __init__(self, coders: Sequence[Coder]) -> None:
        self._coders, self.sites = coders, coder_sites(coders)
        self._read = [coder.site for coder in coders]
        self._active: dict[Coder, ActiveFeatures] = {}
        self._writes: dict[WhyPart, _Writes] = {}

    def can_hold(self, part: WhyPart) -> bool:
        return part.kind in self.names

    def candidates(self, trace: GraphTrace, count: int) -> list[ScoredPart]:
        read, active = self._read, list(self._all(trace).values())
        found = feature_scores(active, trace.run.values, trace.gradients, trace.subject.first_blamed)
        errors = found["error"].flatten()
        strongest = errors.abs().topk(min(count, len(errors))).indices.tolist()
        places = [(divmod(at, found["error"].shape[1]), float(errors[at])) for at in strongest]
        return scored_features(found, read, slice(count)) + [
            ScoredPart(part=part_at(read, read[number], position, None), score=score)
            for (number, position), score in places
            if score
        ]

    def target(self, trace: GraphTrace, part: WhyPart) -> NodeTarget:
        """An error's activation is its length."""
        own, at = self._own(trace, part), part.position
        score = sum(
            (trace.gradients[site][at].flatten().float() @ vector).to(own.x.device)
            for site, vector in self._written(trace, part)
        )
        if part.index is None:
            activation, seed = self._written(trace, part)[0][1].norm().to(own.x.device), None
        else:
            direction = own.direction(at, part.index).view(trace.run.values[own.site].shape[1:])
            activation, seed = own.code(at, part.index), Seed(own.site, (at,), direction)
        return NodeTarget(seed, activation, (score / activation).nan_to_num(0, 0, 0))

    def stops(self, trace: GraphTrace, parts: Sequence[WhyPart]) -> Stops:
        return dict.fromkeys(own.writes[0] for own in self._all(trace).values())

    def detours(self, trace: GraphTrace) -> Detours:
        """Through a skip matrix, and through the mean of a token that a dictionary centres."""
        found = {}
        for coder, own in self._all(trace).items():
            skip, shape = coder.offsets(own.x.device).get("W_skip"), trace.run.values[own.site].shape
            if skip is not None or coder.normalize in codes.CENTRING:
                found[own.writes[0]] = (own.site, partial(_around, own, skip, shape))
        return found

    def read(self, trace: GraphTrace, parts: Sequence[WhyPart], gradients: Mapping[Site, Tensor]) -> Inflow:
        slopes, rest, constants, edges = {}, {}, [], []
        for coder, own in self._all(trace).items():
            site = own.writes[0]
            slopes[site] = gradients[site].flatten(2).float()
            device = slopes[site].device
            rest[site] = (slopes[site] * (trace.run.values[site].flatten(1).float() - own.offset.to(device))).sum(-1)
            constants.append((slopes[site] * (coder.offsets(device)["b_dec"] * own.scale.to(device))).sum((1, 2)))
        for part in parts:
            shares = [(site, slopes[site][:, part.position] @ vector) for site, vector in self._written(trace, part)]
            for site, share in shares:
                rest[site][:, part.position].sub_(share)
            edges.append(torch.stack([share.to(shares[0][1].device) for _, share in shares]).sum(0))
        return Inflow(edges, list(rest.values()), constants)

    def _all(self, trace: GraphTrace) -> dict[Coder, ActiveFeatures]:
        if not self._active:
            self._active = {coder: ActiveFeatures(trace.subject, coder, trace.run.values) for coder in self._coders}
        return self._active

    def _own(self, trace: GraphTrace, part: WhyPart) -> ActiveFeatures:
        return self._all(trace)[coder_of(self._coders, part)]

    def _written(self, trace: GraphTrace, part: WhyPart) -> _Writes:
        if part not in self._writes:
            own, at = self._own(trace, part), part.position
            if part.index is None:
                self._note_errors(trace, at)
            else:
                rows = own.coder.decoder([part.index])[0].to(own.x.device) * own.code(at, part.index) * own.scale[at]
                devices = [trace.run.values[site].device for site in own.writes]
                self._writes[part] = list(zip(own.writes, map(Tensor.to, rows, devices), strict=True))
        return self._writes[part]

    def _note_errors(self, trace: GraphTrace, at: int) -> None:
        """All at one token, since a cross-layer transcoder's depend on the features of every earlier layer."""
        left = {}
        for own in self._all(trace).values():
            value = trace.run.values[own.writes[0]][at].flatten().float()
            left[own.writes[0]] = value - own.offset[at].to(value.device)
        for coder, own in self._all(trace).items():
            rows, features, values = (each[own.cells.rows == at] for each in own.cells)
            added = written(coder, SparseCodes(rows - at, features, values), 1)[0] * own.scale[at]
            for site, vector in zip(own.writes, added, strict=True):
                left[site] -= vector.to(left[site].device)
        for coder, own in self._all(trace).items():
            self._writes[part_at(self._read, coder.site, at, None)] = [(own.writes[0], left[own.writes[0]])]


def _around(own: ActiveFeatures, skip: Tensor | None, shape: torch.Size, gradient: Tensor) -> Tensor:
    """From the gradient [1, pos, ...] at what it reconstructs, to that at what it reads, leaving out the features."""
    slope, how = gradient.flatten(2).to(own.x.device).float(), own.coder.normalize
    found = torch.zeros_like(own.x) if skip is None else codes.pulled_back(slope * own.scale @ skip.T, own.scale, how)
    if how in codes.CENTRING:
        found = found + slope.sum(-1, keepdim=True) / own.x.shape[1]
    return found.reshape(1, *shape)
