"""A tower's sites and their gradients for some inputs. A reading ends at its last site, before any text is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import ArgumentError, SiteError, UnsupportedModelError
from rikugan.core.metrics import Metric, Score, as_metric
from rikugan.core.positions import PositionsLike
from rikugan.core.progress import stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.engine import scoring
from rikugan.engine.edits.applying import appliers
from rikugan.engine.edits.placing import as_patches, place_all
from rikugan.engine.forward import FINAL, Pass, Row
from rikugan.engine.provenance import provenance
from rikugan.engine.tower.editing import AllSeen, TowerWatcher, in_the_tower, require_room
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.alone import hooks_muted
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.differentiable import no_gradient
from rikugan.model.binding.feed import Feed
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import TowerSite

if TYPE_CHECKING:
    from rikugan.engine.runs import Cancel, Edits
    from rikugan.recording.recording import Recording


def read(
    binding: Binding,
    prompt: Encoded,
    wanted: Sequence[TowerSite],
    edits: Iterable[Edit] = (),
    rows: Sequence[int] | None = None,
) -> dict[TowerSite, Tensor]:
    """Each site at `rows`, by default all, in the model's precision. `edits` are placed."""
    n_positions = len(binding.shape.patches(prompt.media).labels)
    require_room(binding, wanted, n_positions if rows is None else len(rows), n_positions)
    watcher = TowerWatcher([site.inner for site in wanted], n_positions, rows, ends_the_pass=True)
    riding = [*appliers(edits, binding.shape), watcher]
    with suppress(AllSeen), binding.using(), in_the_tower(binding, riding, prompt.media, grad=False):
        binding.plain_forward(Feed(torch.tensor([prompt.ids]), media=prompt.media))
        raise UnsupportedModelError(f"{binding.shape.name} never computed {wanted[-1].name} for this input.")
    return {site: watcher.whole(site.inner) for site in wanted}


def rows_of(binding: Binding, prompt: Encoded, positions: PositionsLike) -> list[int]:
    seen = as_patches(binding.shape, prompt)
    chosen = selection.resolve(selection.selector(positions, "positions"), len(seen.ids), seen.spans)
    return selection.within(chosen, len(seen.ids))


def read_again(rec: Recording, site: TowerSite, rows: Sequence[int]) -> Tensor:
    """From the recording's pixels, under its edits."""
    recipe = rec.recipe
    edits = [edit for edit in recipe.edits if sites.in_tower(edit.site)]
    if recipe.hooked or not all(edit.repeatable for edit in edits):
        raise SiteError(
            f"{site.name} wasn't recorded, and can't be computed again, since your own "
            f"{'hooks' if recipe.hooked else 'function'} took part. Record it with sites=['default', {site.name!r}]."
        )
    binding = rec.binding(site.name)
    with binding.using(), hooks_muted(binding.model) if binding.hooked else nullcontext():
        prompt = Encoded(recipe.token_ids[: recipe.passes[0]], media=recipe.media)
        return read(binding, prompt, [site], edits, rows)[site]


def collect(
    binding: Binding,
    prompts: Sequence[Encoded],
    wanted: Sequence[TowerSite],
    positions: PositionsLike,
    edits: Edits,
    cancel: Cancel,
) -> ProbeResult:
    """As `capture.collect`, with patches for tokens."""
    edits = list(edits) if isinstance(edits, Iterator) else edits
    chosen, found = [rows_of(binding, prompt, positions) for prompt in prompts], []
    placed = [place_all(edits, binding.shape, prompt, len(prompt.ids)) for prompt in prompts]
    require_room(binding, wanted, sum(map(len, chosen)), len(binding.shape.patches(prompts[0].media).labels))
    for prompt, own, rows in zip(prompts, placed, chosen, strict=True):
        stop_if_cancelled(cancel)
        found.append({site: widened(x).cpu() for site, x in read(binding, prompt, wanted, own, rows).items()})
    return _table(binding, prompts, chosen, found, provenance(binding, "collect", prompts, placed[0]), gradients=False)


def gradients(
    binding: Binding,
    prompts: Sequence[Encoded],
    metrics: Sequence[Metric | Score],
    wanted: Sequence[TowerSite],
    edits: Edits,
    cancel: Cancel,
) -> ProbeResult:
    """As `gradients.gradients`, with patches for tokens."""
    placed = [place_all(edits, binding.shape, prompt, len(prompt.ids)) for prompt in prompts]
    scores, found = zip(
        *(gradient(binding, *own, wanted, cancel) for own in zip(prompts, metrics, placed, strict=True)), strict=True
    )
    named = [repr(as_metric(metric)) for metric in metrics]
    facts = provenance(binding, "grad", prompts, placed[0]) | {"metric": named[0] if len(set(named)) == 1 else named}
    result = _table(binding, prompts, [rows_of(binding, x, None) for x in prompts], found, facts, gradients=True)
    result.tensors["score"], result.axes["score"] = torch.stack(scores), ("input",)
    return result


def gradient(
    binding: Binding,
    prompt: Encoded,
    metric: Metric | Score,
    edits: Sequence[Edit],
    wanted: Sequence[TowerSite],
    cancel: Cancel = None,
) -> tuple[Tensor, dict[TowerSite, Tensor]]:
    """The metric, and its gradient at each site, on the host."""
    n_positions, total, found = (
        len(binding.shape.patches(prompt.media).labels),
        torch.zeros(()),
        dict[TowerSite, Tensor](),
    )
    require_room(binding, wanted, n_positions, n_positions)
    for term in scoring.terms_of(binding, metric, prompt):
        if term.needs_reference:
            raise ArgumentError(
                "A run's KL from itself is at its minimum, so its gradient is zero. Use another metric."
            )
        fed = scoring.extended(binding, prompt, term)
        watcher = TowerWatcher([site.inner for site in wanted], n_positions, differentiate=True)
        row = Row(fed.ids, [*appliers(edits, binding.shape), watcher], fed.media)
        forward = Pass(binding, [row], (), differentiate={FINAL}, cancel=cancel, keep_edited=False)
        with binding.using(grad=True):
            logits = forward.run_for_metric(scoring.rows_of(binding, fed, term))
            runs: Any = [logits[0].clone()] if term.every_row else logits
            if not (score := term.score(runs, None)[0]).requires_grad:
                raise ArgumentError(
                    "The metric's number must be computed from the logits. Leave out .item() and .detach()."
                )
            probes = [probe for site in wanted for probe, *_ in watcher.pieces[site.inner]]
            pieces = iter(torch.autograd.grad(score, probes, allow_unused=True))
        total = total + widened(score.detach()).cpu()
        for site in wanted:
            own = [next(pieces) for _ in watcher.pieces[site.inner]]
            if not own or any(piece is None for piece in own):
                raise no_gradient(f"what follows {site.name}")
            found[site] = found.get(site, 0) + widened(watcher.whole(site.inner, own)).cpu()
    return total, found


def _table(
    binding: Binding,
    prompts: Sequence[Encoded],
    chosen: Sequence[Sequence[int]],
    found: Sequence[dict[TowerSite, Tensor]],
    metadata: dict[str, Any],
    *,
    gradients: bool,
) -> ProbeResult:
    tensors, axes = {}, dict[str, tuple[str, ...]](example=("token",), position=("token",))
    for site in found[0]:
        width, unseen = max(own[site].shape[-1] for own in found), site.inner.kind == sites.SCORES and not gradients
        padded = (
            torch.nn.functional.pad(own[site], (0, width - own[site].shape[-1]), value=-torch.inf if unseen else 0)
            for own in found
        )
        tensors[site.name] = torch.cat(list(padded), site.position_axis)
        axes[site.name] = tuple("token" if axis in ("pos", "query") else axis for axis in site.axes)
    tensors["example"] = torch.tensor([number for number, own in enumerate(chosen) for _ in own])
    tensors["position"] = torch.tensor([position for own in chosen for position in own])
    labelled = zip((binding.shape.patches(prompt.media).labels for prompt in prompts), chosen, strict=True)
    return ProbeResult(tensors, axes, {"token": [labels[at] for labels, own in labelled for at in own]}, metadata)
