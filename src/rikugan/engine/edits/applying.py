"""Carrying out a placed edit on the positions of one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.edit import Edit
from rikugan.core.errors import Advice, EditError, RikuganError
from rikugan.core.positions import Onward, Positions
from rikugan.engine.edits.placing import positions_of, targets
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site

Pick = tuple[int, list[int]]
"""An axis, and indices along it."""


class Applier:
    """One edit at one site. It notes whether it ever changed a visible cell.

    Two of an edit's params speak to it. "float32" keeps the tensors from being rounded to the model's precision, and
    "reads" names an earlier site of the same block, whose values the operation gets as the tensor "read".
    """

    def __init__(self, edit: Edit, site: Site, witness: SourceReader | None = None) -> None:
        self.edit = edit
        self.site = site
        self.positions = positions_of(edit)
        self.fired = False
        self._keys = selection.resolve(edit.keys, 0, {})
        self._operation = edit.operation()
        self._witness = witness
        self._resident: dict[torch.device, dict[str, Tensor]] = {}

    def reaches(self, start: int, stop: int) -> bool:
        if isinstance(self.positions, Onward):
            return self.positions.start < stop
        return any(start <= position < stop for position in self.positions)

    def apply(self, x: Tensor, start: int, visible: Tensor | None = None) -> Tensor:
        """`x` has no batch axis and begins at position `start`. `visible` [query, key] is a pattern's mask."""
        picks: list[Pick] = []
        tensors = self._tensors_for(x)
        for axis, name in enumerate(self.site.axes):
            fixed = {"head": self.edit.heads, "neuron": self.edit.neurons, "expert": self.edit.neurons}.get(name)
            if fixed is not None:
                picks.append((axis, list(fixed)))
            elif name in ("pos", "query", "key"):
                chosen, offset = (self._keys, 0) if name == "key" else (self.positions, start)
                here, rows = _in_pass(chosen, offset, x.shape[axis])
                if not here:
                    return x
                if here != list(range(x.shape[axis])):
                    picks.append((axis, here))
                if visible is not None:
                    visible = visible.index_select(axis - 1, torch.tensor(here, device=visible.device))
                value = tensors.get("value")
                if value is not None and value.ndim and value.shape[axis] > 1:
                    tensors["value"] = value.index_select(axis, torch.tensor(rows, device=x.device))
                if self._witness is not None:
                    tensors["read"] = self._witness.seen[here].to(x.device)
        self.fired = self.fired or visible is None or bool(visible.any())
        return _rewrite(x, picks, lambda selected: self._operate(selected, tensors))

    def _tensors_for(self, x: Tensor) -> dict[str, Tensor]:
        def moved(dtype: torch.dtype) -> dict[str, Tensor]:
            """Autograd can't keep a tensor that was made in inference mode, but can keep its copy."""
            return {name: t.to(x.device, dtype, copy=t.is_inference()) for name, t in self.edit.tensors.items()}

        if not self.edit.params.get("float32"):
            return moved(x.dtype)
        if x.device not in self._resident:
            self._resident[x.device] = moved(torch.float32)
        return dict(self._resident[x.device])

    def _operate(self, selected: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        try:
            result = self._operation(selected, self.edit.params, tensors)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            if self.edit.op == "fn" or isinstance(error, RikuganError | torch.OutOfMemoryError):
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

    def apply(self, x: Tensor, start: int, visible: Tensor | None = None) -> Tensor:
        self.fired, self.seen = True, x.clone()
        return x


def appliers(edits: Iterable[Edit], shape: ModelShape) -> list[Applier]:
    found: list[Applier] = []
    for edit in edits:
        witnesses = [SourceReader(edit, shape.site(edit.params["reads"]))] if "reads" in edit.params else []
        found += [*witnesses, *(Applier(edit, site, *witnesses) for site in targets(edit, shape))]
    return found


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


def _in_pass(chosen: Positions, start: int, length: int) -> tuple[list[int], list[int]]:
    """The chosen positions that lie in this pass: as indices into the pass, and into the choice."""
    if isinstance(chosen, Onward):
        return list(range(max(0, chosen.start - start), length)), []
    rows = [row for row, position in enumerate(chosen) if start <= position < start + length]
    return [chosen[row] - start for row in rows], rows


def _rewrite(x: Tensor, picks: list[Pick], change: Callable[[Tensor], Tensor]) -> Tensor:
    """A new tensor in which the picked cells are changed. Nothing is written in place, so gradients flow."""
    if not picks:
        return change(x)
    (axis, indices), rest = picks[0], picks[1:]
    index = torch.tensor(indices, device=x.device)
    return x.index_copy(axis, index, _rewrite(x.index_select(axis, index), rest, change))
