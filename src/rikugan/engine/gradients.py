"""The gradient of a metric at any sites. One forward and one backward pass; no weight's `.grad` is touched."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.memory import require_memory
from rikugan.core.metrics import Metric, Score
from rikugan.core.result import ProbeResult
from rikugan.engine import storage
from rikugan.engine.applying import appliers, require_fired
from rikugan.engine.forward import Pass, Row
from rikugan.engine.placing import place_all
from rikugan.engine.provenance import provenance
from rikugan.engine.runs import Edits
from rikugan.model.attention import widened
from rikugan.model.binding import Binding
from rikugan.model.prompts import Encoded
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site


def scorer(binding: Binding, metric: Metric | Score) -> Score:
    if isinstance(metric, Metric):
        return metric.bind(lambda answer: binding.vocabulary.token_id(answer, binding.shape.vocab_size))
    if not callable(metric):
        raise ArgumentError(
            f"A metric is rk.LogitDiff, rk.LogProb or a function of logits [pos, vocab], not {metric!r}."
        )
    return metric


def graph_bytes(shape: ModelShape, n_tokens: int) -> int:
    """About what a backward pass through every block keeps."""
    return 3 * n_tokens * storage.bytes_per_position(shape, storage.stored_sites(shape, None))


def gradients(
    binding: Binding, prompt: Encoded, metric: Metric | Score, wanted: Sequence[Site], edits: Edits
) -> ProbeResult:
    shape, length, score_of = binding.shape, len(prompt.ids), scorer(binding, metric)
    placed = place_all(edits, shape, prompt, length)
    graph = graph_bytes(shape, length) + 8 * length * shape.vocab_size
    require_memory(
        graph + 3 * storage.edited_pattern_bytes(shape, wanted, length), "This gradient", "Use fewer tokens."
    )

    row = Row(prompt.ids, appliers(placed, shape), prompt.media)
    forward = Pass(binding, [row], (), differentiate=set(wanted))
    with binding.using(grad=True):
        score = score_of(widened(forward.run(last_only=False)[0]))
        if not isinstance(score, Tensor) or score.numel() != 1 or not score.requires_grad:
            raise ArgumentError(
                f"The metric must return one number as a tensor computed from the logits, but it gave {score!r:.80}. "
                "Leave out .item() and .detach()."
            )
        found = torch.autograd.grad(score.sum(), [forward.probes[site] for site in wanted], materialize_grads=True)
    require_fired(row.appliers, length)

    labels = binding.labels(prompt.ids, prompt.media)
    tensors = {site.name: widened(gradient[0]).cpu() for site, gradient in zip(wanted, found, strict=True)}
    return ProbeResult(
        tensors | {"score": score.detach().reshape(()).cpu()},
        {site.name: site.axes for site in wanted} | {"score": ()},
        {axis: labels for axis in ("pos", "query", "key") if any(axis in site.axes for site in wanted)},
        provenance(binding, "grad", [prompt], placed) | {"metric": getattr(metric, "__name__", repr(metric))},
    )
