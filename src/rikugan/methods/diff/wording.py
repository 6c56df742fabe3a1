"""The words that a direction of a matrix's change reads and writes, on each side that is the stream or the vocabulary.

It reads the words whose embeddings lie along it, and writes those that it moves at the output. A singular direction has
no sign, so both ends are read, and the one that stands out more is kept. A reading that stands out no more than those
of random directions is empty.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from rikugan.core.memory import rows_at_once
from rikugan.core.progress import Progress, Report
from rikugan.engine.runs import Cancel
from rikugan.methods.layers import stream_site
from rikugan.methods.sae.promotion import in_stream, through_norm
from rikugan.methods.why.naming.transport import lens_matrices, pushed, through_lens
from rikugan.methods.why.naming.words import Worded, word_scale
from rikugan.methods.why.naming.writes import Written
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.norms import freeze
from rikugan.model.placement import execution_device
from rikugan.model.sites import Site
from rikugan.model.specs.parts import Part
from rikugan.views.why_schema import WhyPart

_RANDOM, _STRONGEST, _SHOWN = 96, 3, 6
_READING_SIGMAS, _WORD_SIGMAS = 5, 2
_OVER_CHANCE = 2
"""A token counts if its entry is this many times the largest that a random direction over the vocabulary has."""


class WeightDirection(BaseModel):
    weight: str
    number: int
    share: float
    """Of the matrix's squared change."""
    reads: list[str] | None = None
    """None if that side is neither the stream nor the vocabulary, and empty if it is noise."""
    writes: list[str] | None = None


class DirectionSides(NamedTuple):
    direction: WeightDirection
    path: str
    """Of its layer."""
    reads: Tensor
    writes: Tensor


def add_words(binding: Binding, directions: Sequence[DirectionSides], report: Report, cancel: Cancel) -> None:
    """Fill in each direction's `reads` and `writes`."""
    shape, parts = binding.shape, binding.parts
    norms, outputs, reading, writing = _readers(binding), _writers(binding), [], []
    for direction, path, reads, writes in directions:
        if parts.embed and path == parts.embed.path:
            direction.reads = _tokens(binding, reads)
        elif path in norms and len(reads) == shape.d_stream and parts.embed and not shape.d_embed:
            signs = 1.0 - 2 * (torch.arange(len(reads)) % 2)
            reading.append((direction, freeze(binding, norms[path], signs).pull_back(reads)))
        if path == parts.unembed.path:
            direction.writes = _tokens(binding, writes)
        elif path in outputs and len(writes) == shape.d_model:
            writing.append((direction, _written(binding, *outputs[path], writes)))
    for (direction, _), words in zip(reading, _embedded(binding, [x for _, x in reading], cancel), strict=True):
        direction.reads = words
    for (direction, _), words in zip(writing, _moved(binding, [x for _, x in writing], report, cancel), strict=True):
        direction.writes = words


def _readers(binding: Binding) -> dict[str, Part | None]:
    """By path, the norm through which each projection reads the stream."""
    found: dict[str, Part | None] = {binding.parts.unembed.path: binding.parts.final_norm}
    for block, layer in zip(binding.parts.blocks, binding.shape.layers, strict=True):
        before_mlp = block.mlp_norm or (None if sites.RESID_MID in layer.paths else block.attn_norm)
        found |= {x.path: block.attn_norm for x in (block.q_proj, block.k_proj, block.v_proj, block.qkv_proj) if x}
        found |= {x.path: before_mlp for x in (block.mlp_gate, block.mlp_up, block.mlp_gate_up) if x}
    return found


def _writers(binding: Binding) -> dict[str, tuple[Site, Part | None]]:
    """By path, where each projection's output joins the stream, and through which norm."""
    embed = binding.parts.embed
    found: dict[str, tuple[Site, Part | None]] = {embed.path: (Site(None, sites.EMBED), None)} if embed else {}
    for layer, block in enumerate(binding.parts.blocks):
        if block.o_proj:
            found[block.o_proj.path] = (Site(layer, sites.ATTN_OUT), block.attn_post)
        if block.mlp_down:
            found[block.mlp_down.path] = (Site(layer, sites.MLP_OUT), block.mlp_post)
    return found


def _written(binding: Binding, site: Site, norm: Part | None, output: Tensor) -> Written:
    direction, middle = (
        in_stream(binding, site, through_norm(binding, norm, output[None]))[0],
        site.sibling(sites.RESID_MID),
    )
    stream = Site(0, sites.RESID_PRE) if site.layer is None else stream_site(site.layer)
    stream = middle if site.kind == sites.ATTN_OUT and middle in binding.shape.sites else stream
    return as_written(stream, direction)


def as_written(stream: Site, direction: Tensor) -> Written:
    """A direction that is no part's own, for the readings of `why.naming`."""
    return Written(WhyPart(kind="token", position=0), 1.0, stream, (direction / direction.norm()).nan_to_num(0))


def _moved(binding: Binding, writes: Sequence[Written], report: Report, cancel: Cancel) -> list[list[str]]:
    """By the routes of `why.naming.wording`. Each is linear, so one push serves both ends."""
    if not writes:
        return []
    scale, matrices, found = word_scale(binding, cancel), lens_matrices(binding), [Worded([], -math.inf)] * len(writes)

    def read(changes: dict[int, Tensor]) -> None:
        for sign in (1, -1) if changes else ():
            for n, worded in zip(changes, scale.read(binding, sign * torch.stack([*changes.values()])), strict=True):
                found[n] = max(found[n], worded, key=lambda each: each.standout)

    read({n: each.direction for n, each in enumerate(writes)})
    read(lensed := {n: x for n, each in enumerate(writes) if (x := through_lens(matrices, each)) is not None})
    last = stream_site(binding.shape.n_layers - 1)
    unread = [n for n, each in enumerate(writes) if not found[n].words and n not in lensed and each.stream != last]
    unread.sort(key=lambda n: writes[n].stream.layer or 0)
    changes: dict[int, Tensor] = {}
    for n, change in zip(unread, pushed(binding, [writes[n] for n in unread], cancel) if unread else (), strict=True):
        changes[n] = change
        report(Progress(len(changes), len(unread), "words"))
    read(changes)
    return [each.words for each in found]


def _embedded(binding: Binding, directions: Sequence[Tensor], cancel: Cancel) -> list[list[str]]:
    """Scores are cosines with the words' embeddings, standardised over the words."""
    if not directions or (embed := binding.parts.embed) is None:
        return []
    device, width = execution_device(embed.module), len(directions[0])
    ids = word_scale(binding, cancel).ids.to(device)
    random = torch.randn(_RANDOM, width, generator=torch.Generator().manual_seed(0))
    best = []
    for some in torch.cat([random, torch.stack(list(directions))]).to(device).split(rows_at_once(len(ids), device)):
        rows = (binding.call(embed, own).float() for own in ids.split(rows_at_once(width, device)))
        scores = torch.cat([some @ torch.nn.functional.normalize(each).T for each in rows], 1)
        scores = ((scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True)).nan_to_num(0, 0, 0)
        high, low = (x.topk(min(2 * _SHOWN, len(ids))) for x in (scores, -scores))
        higher = high.values[:, :_STRONGEST].sum(1, keepdim=True) >= low.values[:, :_STRONGEST].sum(1, keepdim=True)
        best.append([ours.where(higher, theirs) for ours, theirs in zip(high, low, strict=True)])
    scores, places = map(torch.cat, zip(*best, strict=True))
    standouts = scores[:, :_STRONGEST].mean(1).cpu()
    mean, spread = float(standouts[:_RANDOM].mean()), float(standouts[:_RANDOM].std())
    found = zip(*(x[_RANDOM:].tolist() for x in (standouts, scores, ids[places])), strict=True)
    return [
        _spelt(binding, [x for score, x in zip(own, tokens, strict=True) if score > mean + _WORD_SIGMAS * spread])
        if standout > mean + _READING_SIGMAS * spread
        else []
        for standout, own, tokens in found
    ]


def _tokens(binding: Binding, entries: Tensor) -> list[str]:
    """Of a direction over the vocabulary, of length 1."""
    sizes, ids = entries.abs().topk(min(_SHOWN, len(entries)))
    chance = (2 * math.log(len(entries)) / len(entries)) ** 0.5
    return _spelt(binding, ids[sizes > _OVER_CHANCE * chance].tolist())


def _spelt(binding: Binding, ids: Sequence[int]) -> list[str]:
    labels = map(binding.vocabulary.label, ids)
    return list(dict.fromkeys(label.strip() or label for label in labels))[:_SHOWN]
