"""Baking edits in: each is folded into weights, and the result is proved against the model under the edits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, ArgumentError, EditError, UnsupportedModelError
from rikugan.core.limits import bounded
from rikugan.core.progress import Progress, Report, stop_if_cancelled
from rikugan.engine.edits.placing import USUAL_POSITIONS, place_all, targets
from rikugan.engine.runs import Cancel
from rikugan.methods.repair import keeping
from rikugan.methods.repair.changes import hooked
from rikugan.methods.repair.examples import Predictor, with_reply
from rikugan.methods.repair.folding import AffineMap, FoldError, Folding, Placement, affine_of, change_of, stream_points
from rikugan.methods.repair.proving import prove
from rikugan.methods.repair.report import BakedEdit, RepairReport
from rikugan.methods.repair.saving import RepairParts, witnesses_of
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site

_MOST_NAMED = 6
_BY_POSITION = "its value differs from token to token, and weights can't tell where they are"
_OF_A_TWIN = "it sets each token to what another run gave there, as a swap of two words does, and weights see one run"


def projection(binding: Binding, direction: Any, names: str | Iterable[str] | None) -> list[Edit]:
    chosen = stream_points(binding) if names is None else binding.shape.matching(names)
    unit = Edit.add(sites.EMBED, direction).tensors["value"].float()
    for site in chosen:
        if unit.shape != (width := binding.shape.dims(site)[1:]) or unit.ndim != 1:
            raise ArgumentError(f"The direction has shape {list(unit.shape)}, and {site.name} has {list(width)}.")
    if not (unit.isfinite().all() and unit.any()):
        raise ArgumentError("The direction is all zeros, or not finite.")
    tensors = {"value": 0.0, "direction": unit / unit.norm(), "reader": unit / unit.norm()}
    return [Edit(site.name, "clamp", params={"float32": True}, tensors=tensors) for site in chosen]


def bake(
    binding: Binding,
    edits: Any,
    keep: Any,
    prompts: Sequence[Encoded],
    everywhere: bool,
    report: Report,
    cancel: Cancel,
) -> RepairParts:
    given = bounded(edits, "edits", EditError) if isinstance(edits, Iterable) else [edits]
    if not given or not all(isinstance(edit, Edit) for edit in given):
        raise EditError(
            f"There is nothing to bake in {edits!r:.80}. Give an rk.Edit or a list of them, such as why.edits."
        )
    wide, placements = _folded(binding, given)
    if (partial := [edit for edit in given if _has_positions(edit)]) and not everywhere:
        raise EditError(
            f"{partial[0]} is for some positions, and weights act at all of them, in every text. "
            + Advice("Pass everywhere=True to bake it so; the report then says what that does to other text.")
        )
    by_path = defaultdict[str, list[Placement]](list)
    for _, placement in placements:
        by_path[placement.part.path].append(placement)
    changes = {}
    for done, (path, own) in enumerate(by_path.items()):
        stop_if_cancelled(cancel)
        report(Progress(done, len(by_path) + 1))
        with binding.using():
            changes[path] = change_of(binding, own)
    before, after = Predictor(binding, cancel), Predictor(binding, cancel, edits=list(wide.values()))
    text, read = keeping.read_keep(before, keep, fill=False), [with_reply(x, ()) for x in prompts]
    kept = keeping.KeptText([], [window.prompt for window in text.windows], text.marked)
    witnesses = witnesses_of([*read, kept.reported[0]])
    try:
        prove(binding, after.logits, binding.model, witnesses, "The result", inside=hooked(binding, changes))
    except UnsupportedModelError as error:
        raise EditError(f"These edits don't fold into this family's weights. {error}") from error
    into = [list(dict.fromkeys(x.part.path for n, x in placements if given[n].site == own.site)) for own in given]
    baked = [BakedEdit(edit=repr(x), weights=into[n], widened=_has_positions(x)) for n, x in enumerate(given)]
    cases = keeping.first_choices([before, after], read, len(read))
    found = RepairReport(kind="bake", baked=baked, cases=cases, notices=text.notices, **kept.measured(before, after))
    return RepairParts(binding, changes, found, witnesses)


def _has_positions(edit: Edit) -> bool:
    return edit.positions not in (None, "all", slice(None), slice(0, None))


def _folded(binding: Binding, given: Sequence[Edit]) -> tuple[dict[int, Edit], list[tuple[int, Placement]]]:
    """By their numbers, the edits at all positions, and where they go. Every one that doesn't fold is named."""
    shape, causes, wide = binding.shape, dict[int, str](), dict[int, Edit]()
    maps = defaultdict[Site, list[tuple[int, AffineMap]]](list)
    for number, edit in enumerate(given):
        try:
            own = _widened(binding, edit)
            found = {site: _map_of(binding, own, site) for site in targets(own, shape)}
            if not any(_repeats(given, number, each, maps[site]) for site, each in found.items()):
                wide[number] = own
                for site, each in found.items():
                    maps[site].append((number, each))
        except FoldError as cause:
            causes[number] = str(cause)
    folding, placements = Folding(binding), []
    for site in shape.in_order(maps):
        for number, each in maps[site]:
            try:
                placements += [(number, placement) for placement in folding.placements(site, each)]
            except FoldError as cause:
                causes.setdefault(number, str(cause))
    if causes:
        lines = [f"  {given[n]}: {causes[n]}." for n in sorted(causes)[:_MOST_NAMED]]
        more = [f"  … and {len(causes) - _MOST_NAMED} more."] if len(causes) > _MOST_NAMED else []
        first = f"{len(causes)} of the {len(given)} edits can't be folded into weights, so none was baked in."
        raise EditError("\n".join([first, *lines, *more]))
    return wide, placements


def _widened(binding: Binding, edit: Edit) -> Edit:
    if sites.in_tower(edit.site):
        raise FoldError("it lies in the vision tower, which a repair doesn't change")
    site = targets(edit, binding.shape)[0]
    if site.kind in sites.SQUARE:
        raise FoldError("attention is computed anew for each input, and no weight holds it")
    if edit.op == "skip" and not binding.shape.layers[site.layer or 0].additive:
        raise FoldError("that layer changes the stream even with nothing added. To remove it, use p.prune")
    value = edit.tensors.get("value")
    if value is not None and value.ndim >= len(site.axes) and value.shape[-len(site.axes)] > 1:
        raise FoldError(_OF_A_TWIN if edit.op == "clamp" else _BY_POSITION)
    params = {name: x for name, x in edit.params.items() if name != USUAL_POSITIONS}
    return place_all(edit.replace(positions=None, params=params), binding.shape, Encoded((0,)), 1)[0]


def _map_of(binding: Binding, edit: Edit, site: Site) -> AffineMap:
    return affine_of(edit, tuple(n or 1 for n in binding.shape.dims(site)[1:]))


def _repeats(given: Sequence[Edit], number: int, own: AffineMap, earlier: Sequence[tuple[int, AffineMap]]) -> bool:
    """Whether an earlier edit does the same at other positions, so that once is right."""
    edit = given[number]
    for other, theirs in ((given[n], each) for n, each in earlier):
        if other.positions == edit.positions or not (own.touched & theirs.touched).any():
            continue
        if _apart(other, edit) and other.replace(positions=None) == edit.replace(positions=None):
            return True
        if {other.op, edit.op} - {"zero", "skip"} and _has_positions(other) and _has_positions(edit):
            raise FoldError(f"{other} does something else to the same values at other positions")
    return False


def _apart(one: Edit, other: Edit) -> bool:
    return (
        isinstance(one.positions, tuple)
        and isinstance(other.positions, tuple)
        and not {*one.positions} & {*other.positions}
    )
