"""How far each weight moved, and in how many directions. One layer is read at a time.

The effective rank is exp of the entropy of the squared singular values, as shares of their sum. A change along r equal
directions has r. Squares keep the many tiny directions that rounding adds from counting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rikugan.core.errors import ArgumentError, UnsupportedModelError
from rikugan.core.memory import rows_at_once
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.core.results.description import FigureSpec, Quantity, ResultDescription
from rikugan.core.results.result import ProbeResult
from rikugan.engine.runs import Cancel
from rikugan.methods.diff.pair import ModelPair
from rikugan.model.adapted import merging
from rikugan.model.adapted.effective import innermost
from rikugan.model.binding.binding import Binding
from rikugan.model.placement import device_for_sums
from rikugan.model.specs.parts import Part
from rikugan.model.weights import parameter

_QUANTITIES = [
    Quantity(name="size", title="size of the change", units="share of the base's norm", scale="positive"),
    Quantity(name="effective_rank", title="effective rank of the change", scale="positive"),
]


def weight_changes(pair: ModelPair, report: Report, cancel: Cancel) -> ProbeResult:
    ours, theirs = (dict(_layers(binding.model, "")) for binding in pair)
    if missing := sorted(ours.keys() ^ theirs.keys()):
        raise ArgumentError(f"Only one of the two models has {missing[0]}, so their weights can't be compared.")
    found: dict[str, tuple[float, float]] = {}
    for done, path in enumerate(ours):
        stop_if_cancelled(cancel)
        report(Progress(done, len(ours), path))
        before, after = _values(pair.base, Part(path, ours[path])), _values(pair.tuned, Part(path, theirs[path]))
        for name in before | after:
            old, new = before.get(name), after.get(name)
            if old is None or new is None or old.shape != new.shape:
                raise ArgumentError(f"The two models' {path}.{name} differ in shape, so they can't be compared.")
            found[f"{path}.{name}".lstrip(".")] = _measured(old, new, pair.tuned.device)
    sizes, ranks = torch.tensor(list(found.values())).unbind(1)
    figures = [FigureSpec(name="largest", quantities=["size"], form="ranking", count=20)]
    return ProbeResult(
        {"size": sizes.contiguous(), "effective_rank": ranks.contiguous()},
        dict.fromkeys(("size", "effective_rank"), ("weight",)),
        {"weight": list(found)},
        pair.metadata("diff_weights") | {"notices": pair.notices()},
        ResultDescription(title="How far each weight moved", quantities=_QUANTITIES, figures=figures),
    )


def _layers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Each that has weights of its own. An adapted layer is one, under the path of the layer that it wraps."""
    module = merging.in_effect(module)
    whole = merging.needs_merging(module)
    if whole or any(weight is not None for weight in module._parameters.values()):
        yield path, module
    for name, child in () if whole else module.named_children():
        yield from _layers(child, f"{path}.{name}".lstrip("."))


def _values(binding: Binding, part: Part) -> dict[str, Tensor]:
    with binding.using():
        if not merging.needs_merging(part.module):
            return {name: parameter(part.module, name) for name, _ in part.module.named_parameters(recurse=False)}
        if not merging.can_merge(part.module):
            raise UnsupportedModelError(f"{part.path} is adapted or quantised, and is not one matrix that can be read.")
        return merging.merged_weights(part, innermost(part.module), binding.dtype)


def _measured(before: Tensor, after: Tensor, device: torch.device) -> tuple[float, float]:
    """The rank is NaN for no change, and for a weight that is no matrix."""
    is_matrix, device = before.ndim == 2, device_for_sums(device)
    before, after = (torch.atleast_2d(x).flatten(0, -2) for x in (before, after))
    if is_matrix and len(before) < before.shape[1]:
        before, after = before.T, after.T
    width, size = before.shape[1], rows_at_once(before.shape[1], device)
    squares = torch.zeros(2, dtype=torch.float64, device=device)
    gram = squares.new_zeros((width, width) if is_matrix else (0, 0))
    for old, new in zip(before.split(size), after.split(size), strict=True):
        change = new.to(device).float() - (wide := old.to(device).float())
        squares += torch.stack([change.square().sum(), wide.square().sum()])
        if is_matrix and change.any():
            gram += change.T @ change
    moved, whole = squares.sqrt().tolist()
    if not moved:
        return 0.0, math.nan
    shares = torch.linalg.eigvalsh(gram).clamp(min=0) / moved**2
    return moved / whole if whole else math.inf, float(
        torch.special.entr(shares).sum().exp()
    ) if is_matrix else math.nan
