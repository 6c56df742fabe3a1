"""Carrying out a placed edit on the positions of one forward pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, EditError, RikuganError
from rikugan.core.memory import raise_if_out_of_memory
from rikugan.engine.edits.functions import MixingDevices
from rikugan.engine.edits.placing import positions_of, targets, without_prefix
from rikugan.model import sites
from rikugan.model.indexing import EVERY, IndexList, compact, overlap, rewritten, take
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.model.squares import Rewrite

_MOST_RESIDENT = 2**20
"""The cells of a value for a pattern that stay on the device. A larger one is sent a piece at a time."""
_HUGE = 1e9


class Applier:
    """One edit at one site. It notes whether it ever changed a visible cell.

    Two of an edit's params speak to it. "float32" keeps the tensors from being rounded to the model's precision, and
    "reads" names an earlier site, whose values the operation gets as the tensor "read".

    Its tensors go to a device once. After that, a pass neither copies anything there nor waits for it.
    """

    def __init__(self, edit: Edit, site: Site, witness: SourceReader | None = None) -> None:
        self.edit = edit
        self.site = site
        self.positions = positions_of(edit)
        self._fired = False
        self._masks: list[tuple[Tensor, IndexList, IndexList]] = []
        units = {"head": edit.heads, "neuron": edit.neurons, "expert": edit.neurons}
        by_name = units | {"pos": self.positions, "query": self.positions, "key": selection.resolve(edit.keys, 0, {})}
        self._chosen = [compact(by_name.get(name)) for name in site.axes]
        self._end = max(self.positions) + 1 if isinstance(self.positions, tuple) else EVERY.stop
        self._operation = edit.operation()
        self._witness = witness
        self._resident: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}

    @property
    def fired(self) -> bool:
        while self._masks and not self._fired:
            key_range, rows, keys = self._masks.pop()
            first, stop = take(key_range.cpu().long(), 0, rows).T.contiguous()
            ordered = torch.tensor(sorted(keys))
            self._fired = bool((torch.searchsorted(ordered, first) < torch.searchsorted(ordered, stop)).any())
        return self._fired

    @fired.setter
    def fired(self, fired: bool) -> None:
        self._fired, self._masks = fired, []

    def note_mask(self, key_range: Tensor, rows: IndexList, keys: IndexList) -> None:
        """It selected these rows and keys of a pass's scores or pattern. Whether any were visible is found later."""
        self._fired = self._fired or self._chosen[-1] == EVERY
        if not self._fired:
            self._masks.append((key_range, rows, keys))

    def reaches(self, start: int, stop: int) -> bool:
        chosen = self._chosen[self.site.position_axis]
        return start < self._end and bool(overlap(chosen, range(start, stop))[0])

    def apply(self, x: Tensor, start: int) -> Tensor:
        """`x` has no batch axis and begins at position `start`. Scores and patterns go through `attending.py`."""
        present = [range(start, start + len(x)), *map(range, x.shape[1:])]
        picks = [(axis, overlap(*pair)[0]) for axis, pair in enumerate(zip(self._chosen, present, strict=True))]
        if not picks[0][1]:
            return x
        self._fired = True
        return rewritten(x, picks, lambda selected: self.change(selected, {0: present[0]}))

    def change(self, selected: Tensor, in_pass: Mapping[int, range]) -> Tensor:
        """The operation, on the selected cells of a pass. `in_pass` has its positions along each axis of tokens."""
        tensors = dict(self._tensors_on(selected.device, selected.dtype))
        for axis, positions in in_pass.items():
            here, rows = overlap(self._chosen[axis], positions)
            if (value := tensors.get("value")) is not None and value.ndim and value.shape[axis] > 1:
                tensors["value"] = take(value, axis, rows)
            if self._witness is not None and axis == self.site.position_axis:
                tensors["read"] = take(self._witness.seen, 0, here).to(selected.device)
        return self._operate(selected, tensors)

    @cached_property
    def rewrite(self) -> Rewrite:
        """An edit of scores or a pattern. Unless it is cellwise, only the selection means anything."""
        heads, queries, keys = self._chosen
        return Rewrite(self.site, self.edit.op, heads, queries, keys, self.edit.tensors.get("value"))

    def rewrite_on(self, device: torch.device, dtype: torch.dtype) -> Rewrite:
        value = self.rewrite.value
        if value is None or value.numel() > _MOST_RESIDENT:
            return self.rewrite
        return replace(self.rewrite, value=self._tensors_on(device, dtype)["value"])

    @cached_property
    def may_mask(self) -> bool:
        """Whether it could take a score down to the lowest there is."""
        value = self.rewrite.value
        return not self.edit.cellwise or (value is not None and max(-value.min(), value.max()).item() > _HUGE)

    def _tensors_on(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        dtype = torch.float32 if self.edit.params.get("float32") else dtype
        if (device, dtype) not in self._resident:
            with torch.inference_mode(False):
                self._resident[device, dtype] = {
                    name: _moved(value, device, dtype) for name, value in self.edit.tensors.items()
                }
        return self._resident[device, dtype]

    def _operate(self, selected: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        foreign = not self.edit.cellwise and not selected.is_cpu
        try:
            with MixingDevices(selected.device) if foreign else nullcontext():
                result = self._operation(selected, self.edit.params, tensors)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            if self.edit.op == "fn" or isinstance(error, RikuganError):
                raise
            raise EditError(f"{self.edit} lacks a tensor or a parameter, or one doesn't fit: {error!r}.") from error
        if not isinstance(result, Tensor) or result.shape != selected.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise EditError(
                f"{self.edit} must return a tensor of the shape it got, {list(selected.shape)}, not {found}."
            )
        return result.to(selected.device, selected.dtype, copy=True).contiguous()


class SourceReader(Applier):
    """Changes nothing, and keeps what it saw for the applier of the same edit."""

    seen: Tensor

    def apply(self, x: Tensor, start: int) -> Tensor:
        self.fired, self.seen = True, x.clone()
        return x


class TowerApplier(Applier):
    """Holds the appliers of a vision tower's edit, which `tower/editing.py` carries out. Itself it changes nothing."""

    def __init__(self, edit: Edit, inner: list[Applier]) -> None:
        super().__init__(Edit.zero(sites.EMBED, [0]), Site(None, sites.EMBED))
        self.edit, self.inner = edit, inner

    def apply(self, x: Tensor, start: int) -> Tensor:
        self.fired = True
        return x


class Bypass(Applier):
    """The end of a skipped block that would scale, normalise or mix the stream even with nothing added to it."""

    def __init__(self, edit: Edit, witness: SourceReader) -> None:
        super().__init__(edit, witness.site.sibling(sites.RESID_POST), witness)
        self._operation = lambda x, params, tensors: tensors["read"]


def appliers(edits: Iterable[Edit], shape: ModelShape) -> list[Applier]:
    """A bypass reads the stream after any edits of it, and hands it on before any edits of the block's output."""
    found: list[Applier] = []
    entries: list[SourceReader] = []
    for edit in edits:
        if sites.in_tower(edit.site):
            found.append(TowerApplier(edit, appliers([without_prefix(edit)], shape.tower)))
            continue
        if edit.op == "skip" and not shape.layers[layer := targets(edit, shape)[0].layer or 0].additive:
            entries.append(SourceReader(edit, Site(layer, sites.RESID_PRE)))
        witnesses = [SourceReader(edit, shape.site(edit.params["reads"]))] if "reads" in edit.params else []
        found += [*witnesses, *(Applier(edit, site, *witnesses) for site in targets(edit, shape))]
    return [*(Bypass(entry.edit, entry) for entry in entries), *found, *entries]


def require_fired(used: Iterable[Applier], n_positions: int) -> None:
    for applier in used:
        if (needed := selection.needs_length(applier.positions)) > n_positions:
            raise EditError(
                Advice(repr(applier.edit), page="An edit")
                + f" never fired at position {needed - 1}: generation ended after {n_positions} positions. "
                + Advice("Pass stop_at_eos=False, or choose", page="Choose")
                + " an earlier position."
            )
        if not applier.fired:
            raise EditError(f"{applier.edit} never fired: the mask hides every key that it selects from its queries.")


def _moved(value: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A number needs no copy to reach a device. Autograd can't keep a tensor of inference mode, but can its copy."""
    if value.ndim == 0 and not value.requires_grad:
        return torch.full((), value.to(dtype).item(), dtype=dtype, device=device)
    return value.to(device, dtype, copy=value.is_inference())
