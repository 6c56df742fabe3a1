"""How far the stream drifts in each layer, on the same text. Attention sinks and special tokens are left out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError
from rikugan.core.progress import Report
from rikugan.core.results.description import Quantity, ResultDescription
from rikugan.core.results.result import ProbeResult
from rikugan.data.corpus import Corpus
from rikugan.engine.capture import capture, kept_bytes, ordinary
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.layers import stream_site
from rikugan.methods.why.naming.wording import words_of
from rikugan.methods.why.naming.writes import Written
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.views.why_schema import WhyPart

_QUANTITIES = [
    Quantity(name="drift", title="drift of the stream", units="share of its length", scale="positive"),
    Quantity(name="shared", title="share of the drift that is the same at every token", scale="share"),
    Quantity(name="mean_difference", title="mean of tuned − base", scale="signed", role="detail"),
]


def activation_changes(pair: ModelPair, corpus: Corpus, report: Report, cancel: Cancel) -> ProbeResult:
    streams = [stream_site(layer) for layer in range(pair.tuned.shape.n_layers)]
    work, extra = partial(_of_batch, pair, streams, cancel), 2 * kept_bytes(pair.tuned, streams)
    total = sum((sums for _, sums in pair.over_corpus(corpus, work, report, extra)), torch.zeros(()))
    if not (count := total[:, :1]).all():
        raise ArgumentError(f"The corpus ({corpus.description}) has no ordinary token. Give a longer text.")
    if not total.isfinite().all():
        raise NumericalError("One model's stream isn't finite on this corpus. Load both in bfloat16 or float32.")
    means = (total / count).float()
    drift, squares, mean = means[:, 1], means[:, 2], means[:, 3:].contiguous()
    written = [
        Written(part=WhyPart(kind="token", position=0), stream=site, direction=direction, activation=1.0)
        for site, direction in zip(streams, mean, strict=True)
    ]
    words = [reading.words for reading in words_of(pair.base, written, report, cancel)]
    facts = {"corpus": corpus.description, "n_tokens": int(count[0]), "words": words, "notices": pair.notices()}
    return ProbeResult(
        {"drift": drift.contiguous(), "shared": mean.square().sum(1) / squares, "mean_difference": mean},
        {"drift": ("layer",), "shared": ("layer",), "mean_difference": ("layer", "d_model")},
        metadata=pair.metadata("diff_activations") | facts,
        description=ResultDescription(title="How far the stream drifts", quantities=_QUANTITIES),
    )


def _of_batch(pair: ModelPair, streams: Sequence[Site], cancel: Cancel, batch: Sequence[Encoded]) -> Tensor:
    """[layer, 3 + width], summed over tokens: their count, the relative and the squared drift, and the difference."""
    base, tuned = (capture(binding, batch, streams, watch=streams, cancel=cancel) for binding in pair)
    usable = ordinary(pair.tuned, batch, base.sinks() | tuned.sinks())
    index = torch.cat([row[: len(window.ids)] for row, window in zip(usable, batch, strict=True)]).nonzero()[:, 0]
    sums = []
    for site in streams:
        before, after = (x.values[site].index_select(0, index.to(x.values[site].device)).float() for x in (base, tuned))
        change = after - (before := before.to(after.device))
        lengths = change.norm(dim=1)
        own = [torch.ones_like(lengths), lengths / before.norm(dim=1), lengths.square()]
        sums.append(torch.cat([torch.stack(own).sum(1), change.sum(0)]))
    return torch.stack(to_host(sums)).double()
