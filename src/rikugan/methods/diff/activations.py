"""How far the stream drifts in each layer, on the same text. Attention sinks and special tokens are left out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError, OtherModelError
from rikugan.core.progress import Report
from rikugan.core.results.description import Fact, Quantity, ResultDescription
from rikugan.core.text import visible
from rikugan.data.corpus import Corpus
from rikugan.engine.capture import capture, kept_bytes, ordinary
from rikugan.engine.passes.copying import to_host
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.pair import ModelPair
from rikugan.methods.diff.results import DiffReport, summary
from rikugan.methods.diff.wording import as_written
from rikugan.methods.layers import stream_site
from rikugan.methods.lenses.logit import LogitLens
from rikugan.methods.why.naming.wording import words_of
from rikugan.methods.why.naming.words import word_scale
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

_LEAST_DRIFT = 1e-5
"""Less is the rounding of float32, as between two devices, and has no direction to read."""
_QUANTITIES = [
    Quantity(name="drift", title="drift of the stream", units="share of its length", scale="positive"),
    Quantity(name="shared", title="share of the drift that is the same at every token", scale="share"),
    Quantity(name="mean_difference", title="mean of tuned − base", scale="signed", role="detail"),
]


def activation_changes(pair: ModelPair, corpus: Corpus, lens: Any, report: Report, cancel: Cancel) -> DiffReport:
    reader = None if lens is None else _reader_of(pair, lens)
    streams = [stream_site(layer) for layer in range(pair.tuned.shape.n_layers)]
    work, extra = partial(_of_batch, pair, streams, cancel), 2 * kept_bytes(pair.tuned, streams)
    total = sum((sums for _, sums in pair.over_corpus(corpus, work, report, extra)), torch.zeros(()))
    if not (count := total[:, :1]).all():
        raise ArgumentError(f"The corpus ({corpus.description}) has no ordinary token. Give a longer text.")
    if not total.isfinite().all():
        raise NumericalError("One model's stream isn't finite on this corpus. Load both in bfloat16 or float32.")
    means = (total / count).float()
    means = means.where(means[:, 1:2] > _LEAST_DRIFT, 0)
    drift, mean = means[:, 1].contiguous(), means[:, 3:].contiguous()
    shared = (mean.square().sum(1) / means[:, 2]).nan_to_num(0)
    if reader is None:
        written = [as_written(site, direction) for site, direction in zip(streams, mean, strict=True)]
        words = [reading.words for reading in words_of(pair.tuned, written, report, cancel)]
    else:
        words = _through(lens, reader, mean, cancel)
    spelt = [", ".join(map(visible, own)) for own in words]
    facts = {"corpus": corpus.description, "n_tokens": int(count[0]), "words": words, "lens": lens and lens.kind}
    return DiffReport(
        {"drift": drift, "shared": shared, "mean_difference": mean},
        {"drift": ("layer",), "shared": ("layer",), "mean_difference": ("layer", "d_model")},
        metadata=pair.metadata("diff_activations") | facts | _summary(facts, drift, shared, spelt),
        description=ResultDescription(
            title="How far the stream drifts",
            quantities=_QUANTITIES,
            facts=[Fact(title=f"Layer {layer}'s mean reads as", text=text) for layer, text in enumerate(spelt) if text],
        ),
    )


def _reader_of(pair: ModelPair, lens: Any) -> Binding:
    """The model whose lens it is."""
    if not isinstance(lens, LogitLens):
        raise ArgumentError(f"lens= takes a logit, tuned or Jacobian lens, as from d.tuned.lens, not {lens!r:.80}.")
    lens.require_current()
    binding = lens.prober.binding
    if binding.shape.fingerprint not in (each.shape.fingerprint for each in pair):
        raise OtherModelError(f"This lens reads {binding.shape.name}, which is neither of the two models.")
    lens.transport(torch.zeros(binding.shape.d_stream), lens.layers[0])  # one that isn't fitted says so now
    return binding


def _through(lens: LogitLens, binding: Binding, mean: Tensor, cancel: Cancel) -> list[list[str]]:
    """A difference of two streams has no part in a lens's bias. The layers that it lacks get no words."""
    ends = {x: lens.transport(torch.stack([mean[x], 0 * mean[x]]), x) for x in lens.layers if mean[x].any()}
    changes = [moved - bias for moved, bias in ends.values()]
    read = word_scale(binding, cancel).read(binding, torch.stack(changes)) if changes else []
    words = {layer: worded.words for layer, worded in zip(ends, read, strict=True)}
    return [words.get(layer, []) for layer in range(len(mean))]


def _summary(facts: dict[str, Any], drift: Tensor, shared: Tensor, words: Sequence[str]) -> dict[str, object]:
    head = "Over {n_tokens:,} tokens of {corpus}, ".format_map(facts)
    if not drift.any():
        return summary([f"{head}the streams are the same in every layer."], [], ())
    rows = [["Layer", "Drift", "Shared", "The mean reads as"]]
    rows += [[str(n), f"{100 * drift[n]:.3g}%", f"{shared[n]:.0%}", words[n]] for n in range(len(drift))]
    return summary([f"{head}the stream drifts from layer {int(drift.nonzero()[0])} on."], rows, (0, 1, 2))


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
