"""A why's scores in the layouts of levels 1 to 3. They are signed and raw, and −∞ marks a cell with no score."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, SiteError, index_in
from rikugan.core.results.result import ProbeResult
from rikugan.engine.edits.applying import appliers
from rikugan.model import sites
from rikugan.recording.recording import Recording
from rikugan.views import quantities
from rikugan.views.why_schema import WhyPart, WhyReport

SCORED_VIEWS = ("heat", "heads", "mlp", "neurons", "sources")
STRONGEST = ("strongest_score", "strongest_pos", "strongest_neuron")
"""The tensors [layer, rank] that a why holds in place of "neuron" when that would not fit."""


@dataclass(frozen=True)
class ReportedWhy:
    """A why as a server keeps it and a replay takes it: a plain result, with its report in its metadata."""

    id: str
    result: ProbeResult

    @classmethod
    def of(cls, key: str, why: ProbeResult, report: WhyReport, **notes: Any) -> ReportedWhy:
        """The copy shares the tensors, and doesn't hold the model."""
        metadata = why.metadata | notes | {"report": report.model_dump(mode="json")}
        return cls(key, ProbeResult(why.tensors, why.axes, why.labels, metadata, why.description, why.call))

    @staticmethod
    def is_in(result: object) -> bool:
        return isinstance(result, ProbeResult) and {"question", "report"} <= result.metadata.keys()

    @property
    def report(self) -> WhyReport:
        return WhyReport.model_validate(self.result.metadata["report"])

    def scored(self, rec: Recording) -> range:
        """The positions of a recording that have scores. It may have other edits now, but not other tokens."""
        metadata = self.result.metadata
        pairs = zip(metadata["token_ids"][0], rec.token_ids[: rec.n_positions], strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if rec.shape.fingerprint not in (metadata["fingerprint"], metadata.get("recorded_by")):
            raise ArgumentError("This why is about another model than this recording's. Ask why of this recording.")
        whole = rec.shape.traits.generates or shared == len(metadata["token_ids"][0]) == rec.n_positions
        if shared <= metadata["question"]["position"] or not whole or not self._has_image_of(rec):
            raise ArgumentError("This why is about another input than this recording's. Ask why of this recording.")
        return range(int(rec.shape.traits.causal), shared)

    def require_about(self, rec: Recording) -> None:
        """The same model, tokens and edits, as far as the why reads."""
        stop, edits = self.scored(rec).stop, set(self.result.metadata["edits"])
        reaching = (e for e in rec.edits if any(each.reaches(0, stop) for each in appliers([e], rec.shape)))
        if not set(map(repr, reaching)) <= edits <= set(map(repr, rec.edits)):
            raise ArgumentError("This why was made under other edits than this recording's. Ask why of this recording.")

    def _has_image_of(self, rec: Recording) -> bool:
        image, media = self.result.description.coordinates["pos"].entries.image, rec.recipe.media
        return image is None or (media is not None and media.layout.sheet.preview == image.preview)


def scores(why: ReportedWhy, rec: Recording, view: str, layer: int, at: Sequence[int], head: int | None) -> Tensor:
    """With the axes that the view has without a why."""
    if view not in SCORED_VIEWS:
        raise ArgumentError(f"The view {view!r} has no scores. With a why, choose from {', '.join(SCORED_VIEWS)}.")
    if view == "heat":
        return _heat(why, rec, at)
    if view == "sources":
        return _sources(why, rec, layer, head, at[0])
    shape = rec.shape.layers[layer]
    if view == "heads":
        return _units(why, rec, "head", layer, at, shape.n_heads)
    name, width = ("expert", shape.n_experts) if shape.mlp_units == sites.ROUTER else ("neuron", shape.d_mlp)
    found = _units(why, rec, name, layer, at, width)
    return found if view == "mlp" else torch.cat([quantities.neurons(rec, layer, at[0])[:2], found])


def _at(values: Tensor, scored: range, at: Sequence[int]) -> Tensor:
    """[pos, ...] at these positions."""
    rows = [row for row, position in enumerate(at) if position in scored]
    found = torch.full((len(at), *values.shape[1:]), -torch.inf)
    found[rows] = values[[at[row] for row in rows]].float()
    return found


def _units(why: ReportedWhy, rec: Recording, name: str, layer: int, at: Sequence[int], width: int) -> Tensor:
    if name == "neuron" and STRONGEST[0] in why.result.tensors:
        kept, positions, neurons = (why.result[each][layer] for each in STRONGEST)
        found, scored = torch.full((len(at), width), -torch.inf), why.scored(rec)
        for row, position in enumerate(at):
            here = (positions == position) & (kept != 0) & (position in scored)
            found[row, neurons[here].long()] = kept[here]
        return found
    if name not in why.result.tensors:
        raise SiteError(f"This why has no scores for {name}s.")
    return _at(why.result[name][layer, :, :width], why.scored(rec), at)


def _heat(why: ReportedWhy, rec: Recording, at: Sequence[int]) -> Tensor:
    """[layer, part, pos]"""
    tensors, scored = why.result.tensors, why.scored(rec)
    nothing = torch.zeros(rec.shape.n_layers, len(why.result["token"]))
    attention, mlp = tensors.get("attention", nothing), tensors.get("mlp", nothing)
    parts = [attention + mlp, attention, mlp, tensors.get("stream", nothing - torch.inf)]
    return _at(torch.stack(parts, 1).permute(2, 0, 1), scored, at).permute(1, 2, 0)


def _sources(why: ReportedWhy, rec: Recording, layer: int, head: int | None, position: int) -> Tensor:
    """[part, key]. Only the story of a head in the graph splits its score by key."""
    if head is None:
        raise ArgumentError("The view 'sources' shows one head. Give head.")
    head, scored = index_in(head, rec.shape.layers[layer].n_heads, "head"), why.scored(rec)
    weights = quantities.pattern(rec, layer, [position], head)[0, 0]
    found, diagram = torch.full_like(weights, -torch.inf), why.report.diagram
    part = WhyPart(kind="head", layer=layer, index=head, position=position)
    for node in diagram.nodes if diagram and position in scored else ():
        for read in node.story.read if node.part == part and node.story else ():
            if read.position in scored:
                found[read.position] = read.score
    return torch.stack([weights, found])
