"""The gradient of a metric at any sites. One forward and one backward pass a term; no weight's `.grad` is touched."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError
from rikugan.core.memory import require_memory
from rikugan.core.metrics import Metric, Score, Term, as_metric
from rikugan.core.results.result import ProbeResult
from rikugan.engine import scoring, storage
from rikugan.engine.edits.applying import appliers, require_fired
from rikugan.engine.edits.placing import place_all
from rikugan.engine.forward import Pass, Row
from rikugan.engine.provenance import provenance
from rikugan.engine.runs import Cancel, Edits
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.differentiable import no_gradient
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site


class SiteGradients(NamedTuple):
    """In float32 on the CPU, over every position fed."""

    score: Tensor
    gradients: dict[Site, Tensor]
    values: dict[Site, Tensor]


def graph_bytes(shape: ModelShape, n_tokens: int) -> int:
    """About what a backward pass through every block keeps."""
    return 3 * n_tokens * storage.bytes_per_position(shape, storage.stored_sites(shape, None))


def slopes(
    binding: Binding,
    fed: Encoded,
    term: Term,
    wanted: Sequence[Site],
    placed: Sequence[Edit] = (),
    *,
    reference: Tensor | None = None,
    cancel: Cancel = None,
) -> SiteGradients:
    """`fed` is the prompt with the term's suffix."""
    shape, length, rows = binding.shape, len(fed.ids), scoring.rows_of(binding, fed, term)
    if term.needs_reference and reference is None:
        raise ArgumentError("A run's KL from itself is at its minimum, so its gradient is zero. Use another metric.")
    graph = graph_bytes(shape, length) + 8 * length * shape.vocab_size * (len(rows) > 1)
    require_memory(
        graph + 3 * storage.edited_pattern_bytes(shape, wanted, length), "This gradient", "Use fewer tokens."
    )

    row = Row(fed.ids, appliers(placed, shape), fed.media)
    forward = Pass(binding, [row], (), differentiate=set(wanted), cancel=cancel)
    with binding.using(grad=True):
        logits = forward.run_for_metric(rows)
        if not logits.requires_grad:
            raise no_gradient(f"what follows {wanted[-1].name}")
        score = term.score(logits, None if reference is None else reference.clone())[0]
        if not score.requires_grad:
            raise ArgumentError(
                "The metric's number must be computed from the logits. Leave out .item() and .detach()."
            )
        found = torch.autograd.grad(score, [forward.probes[site] for site in wanted], allow_unused=True)
    for site in (site for site, gradient in zip(wanted, found, strict=True) if gradient is None):
        raise no_gradient(f"what follows {site.name}")
    require_fired(row.appliers, length)
    return SiteGradients(
        score.detach().cpu(),
        {site: widened(gradient[0]).cpu() for site, gradient in zip(wanted, found, strict=True)},
        {site: widened(forward.live[site][0].detach()).cpu() for site in wanted},
    )


def within_prompt(site: Site, value: Tensor, length: int) -> Tensor:
    """Without the positions of an answer."""
    return value[tuple(slice(length if axis in ("pos", "query", "key") else None) for axis in site.axes)]


def gradients(
    binding: Binding, prompt: Encoded, metric: Metric | Score, wanted: Sequence[Site], edits: Edits
) -> ProbeResult:
    length = len(prompt.ids)
    placed = place_all(edits, binding.shape, prompt, length)
    terms = scoring.terms_of(binding, metric, prompt)
    found = [slopes(binding, scoring.extended(binding, prompt, term), term, wanted, placed) for term in terms]
    labels = binding.labels(prompt.ids, prompt.media)
    tensors = {
        site.name: torch.stack([within_prompt(site, each.gradients[site], length) for each in found]).sum(0)
        for site in wanted
    }
    return ProbeResult(
        tensors | {"score": torch.stack([each.score for each in found]).sum()},
        {site.name: site.axes for site in wanted} | {"score": ()},
        {axis: labels for axis in ("pos", "query", "key") if any(axis in site.axes for site in wanted)},
        provenance(binding, "grad", [prompt], placed) | {"metric": repr(as_metric(metric))},
    )
