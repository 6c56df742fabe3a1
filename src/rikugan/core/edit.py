"""An edit is data: a site, a selection of it, and the name of an operation with its parameters."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rikugan.core import edit_values
from rikugan.core.errors import EditError, did_you_mean, whole_number
from rikugan.core.limits import require_shallow
from rikugan.core.positions import PositionsLike, Selector, indices, selector

Indices = int | Iterable[int] | None
Operation = Callable[[Tensor, Mapping[str, Any], Mapping[str, Tensor]], Tensor]
"""(selected values, JSON parameters, tensors) -> new values. The tensor named "value" arrives cut to the selection."""

OPERATIONS: dict[str, Operation] = {
    "zero": lambda x, params, tensors: torch.zeros_like(x),
    "set": lambda x, params, tensors: tensors["value"].expand_as(x),
    "add": lambda x, params, tensors: x + tensors["value"],
    "scale": lambda x, params, tensors: x * tensors["value"],
}
_SPECIAL = ("skip", "fn")


def register_operation(name: str, operation: Operation) -> None:
    """Add a kind of edit that files can hold, unlike `Edit.fn`. It is made with `Edit(site, name, params=, tensors=)`.

    Args:
        name: A name that no operation has yet.
        operation: A function from (the selected values, the edit's params, its tensors) to the new values. The tensor
            named "value" arrives cut to the selection.

    Raises:
        EditError: The name is taken.

    Example:
        >>> rk.register_operation("at_most", lambda x, params, tensors: x.clamp(max=params["limit"]))
        >>> p.run("Hello", edits=rk.Edit("blocks.6.mlp.hook_post", "at_most", params={"limit": 1.0}))
    """
    if name in OPERATIONS or name in _SPECIAL:
        raise EditError(f"The operation {name!r} is already registered. Choose another name.")
    OPERATIONS[name] = operation


def neurons_or_experts(neurons: Indices, experts: Indices) -> Indices:
    """Experts stand where neurons would."""
    if neurons is not None and experts is not None:
        raise EditError("A site has neurons or experts, never both. Give one of neurons= and experts=.")
    return experts if neurons is None else neurons


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Edit:
    """A change to one site. It is usually built with `zero`, `set`, `add`, `scale`, `skip` or `fn`.

    Args:
        site: A full name, such as "blocks.9.attn.hook_z".
        op: The operation's name: one of those, or one from `register_operation`.
        positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count from
            the end of the prompt.
        heads: Which heads, at a site that has them. By default all.
        neurons: Which neurons, at a site that has them. By default all.
        experts: Which experts, at a router. By default all.
        keys: On scores or a pattern, which tokens are attended to. By default all.
        params: Plain JSON for the operation.
        tensors: Numbers or tensors for the operation, by name. They are copied, but a parameter that needs a
            gradient is read again at each use, and `p.forward` gives it one.
        function: For "fn" only.

    Raises:
        EditError: An argument is malformed. Whether it fits the model shows when it is run.

    Example:
        >>> assert rk.Edit("blocks.9.attn.hook_z", "zero", heads=[9]) == rk.Edit.zero("blocks.9.attn.hook_z", heads=[9])
    """

    site: str
    op: str
    positions: Selector
    heads: tuple[int, ...] | None
    neurons: tuple[int, ...] | None
    keys: Selector
    params: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    function: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self,
        site: str,
        op: str,
        positions: PositionsLike = None,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        keys: PositionsLike = None,
        params: Mapping[str, Any] | None = None,
        tensors: Mapping[str, Any] | None = None,
        function: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if not isinstance(site, str):
            raise EditError(f"An edit's site is a name such as 'blocks.0.hook_resid_post', but it is {site!r}.")
        require_shallow(params, "An edit's params", EditError)
        try:
            params = json.loads(json.dumps(dict(params or {})))
        except (TypeError, ValueError) as error:
            raise EditError(f"An edit's params must be plain JSON ({error}). Pass arrays in tensors=.") from error
        neurons = neurons_or_experts(neurons, experts)
        self.__dict__.update(
            site=site,
            op=op,
            positions=selector(positions, "positions", EditError),
            heads=None if heads is None else indices(heads, "heads", EditError),
            neurons=None if neurons is None else indices(neurons, "neurons", EditError),
            keys=selector(keys, "keys", EditError),
            params=params,
            tensors=self._kept(tensors or {}),
            function=function,
        )

    @classmethod
    def zero(
        cls,
        site: str,
        positions: PositionsLike = None,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        keys: PositionsLike = None,
    ) -> Edit:
        """Set part of a site to zero.

        Args:
            site: A full name, such as "blocks.9.attn.hook_z".
            positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count
                from the end of the prompt.
            heads: Which heads, at a site that has them. By default all.
            neurons: Which neurons, at a site that has them. By default all.
            experts: Which experts, at a router. By default all.
            keys: On scores or a pattern, which tokens are attended to. By default all.

        Returns:
            The edit.

        Example:
            >>> p.run("The Eiffel Tower is in", edits=rk.Edit.zero("blocks.9.attn.hook_z", heads=[9]))
        """
        return cls(site, "zero", positions, heads=heads, neurons=neurons, experts=experts, keys=keys)

    @classmethod
    def set(
        cls,
        site: str,
        value: Any,
        positions: PositionsLike = None,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        keys: PositionsLike = None,
    ) -> Edit:
        """Replace part of a site.

        Args:
            site: A full name, such as "blocks.9.attn.hook_z".
            value: A number, a tensor that broadcasts to the selection, or the whole site from a run of the same length.
            positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count
                from the end of the prompt.
            heads: Which heads, at a site that has them. By default all.
            neurons: Which neurons, at a site that has them. By default all.
            experts: Which experts, at a router. By default all.
            keys: On scores or a pattern, which tokens are attended to. By default all.

        Returns:
            The edit.

        Example:
            >>> site = "blocks.6.hook_resid_post"
            >>> p.run("The Eiffel Tower is in", edits=rk.Edit.set(site, rec[site][-1], positions=[-1]))
        """
        return cls(
            site, "set", positions, tensors={"value": value}, heads=heads, neurons=neurons, experts=experts, keys=keys
        )

    @classmethod
    def add(
        cls,
        site: str,
        value: Any,
        positions: PositionsLike = None,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        keys: PositionsLike = None,
    ) -> Edit:
        """Add to part of a site.

        Args:
            site: A full name, such as "blocks.9.attn.hook_z".
            value: A number, a tensor that broadcasts to the selection, or the whole site from a run of the same length.
            positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count
                from the end of the prompt.
            heads: Which heads, at a site that has them. By default all.
            neurons: Which neurons, at a site that has them. By default all.
            experts: Which experts, at a router. By default all.
            keys: On scores or a pattern, which tokens are attended to. By default all.

        Returns:
            The edit.

        Example:
            >>> direction = p.lens.logit().direction("London", layer=6)
            >>> p.run("The Eiffel Tower is in", edits=rk.Edit.add("blocks.6.hook_resid_post", 20 * direction, [-1]))
        """
        return cls(
            site, "add", positions, tensors={"value": value}, heads=heads, neurons=neurons, experts=experts, keys=keys
        )

    @classmethod
    def scale(
        cls,
        site: str,
        factor: Any,
        positions: PositionsLike = None,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        keys: PositionsLike = None,
    ) -> Edit:
        """Multiply part of a site.

        Args:
            site: A full name, such as "blocks.9.attn.hook_z".
            factor: A number, or a tensor that broadcasts to the selection.
            positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count
                from the end of the prompt.
            heads: Which heads, at a site that has them. By default all.
            neurons: Which neurons, at a site that has them. By default all.
            experts: Which experts, at a router. By default all.
            keys: On scores or a pattern, which tokens are attended to. By default all.

        Returns:
            The edit.

        Example:
            >>> p.run("The Eiffel Tower is in", edits=rk.Edit.scale("blocks.5.mlp.hook_post", 2.0, neurons=[12]))
        """
        return cls(
            site,
            "scale",
            positions,
            tensors={"value": factor},
            heads=heads,
            neurons=neurons,
            experts=experts,
            keys=keys,
        )

    @classmethod
    def skip(cls, layer: int, positions: PositionsLike = None) -> Edit:
        """Let the stream pass a block unchanged: its attention and MLP add zero, and it scales and mixes nothing.

        Args:
            layer: The block's number.
            positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count
                from the end of the prompt.

        Returns:
            The edit.

        Example:
            >>> p.run("The Eiffel Tower is in", edits=rk.Edit.skip(3))
        """
        return cls(f"blocks.{whole_number(layer, 'The layer', EditError)}", "skip", positions)

    @classmethod
    def fn(
        cls,
        site: str,
        function: Callable[[Tensor], Tensor],
        positions: PositionsLike = None,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        keys: PositionsLike = None,
    ) -> Edit:
        """Replace part of a site by a function of it. Files don't keep the function; see `register_operation`.

        Args:
            site: A full name, such as "blocks.9.attn.hook_z".
            function: From the selected values to new ones of the same shape. It is called once for each forward pass,
                with the positions in that pass.
            positions: Which tokens; on a pattern, which queries. By default all, future ones too. Negative ones count
                from the end of the prompt.
            heads: Which heads, at a site that has them. By default all.
            neurons: Which neurons, at a site that has them. By default all.
            experts: Which experts, at a router. By default all.
            keys: On scores or a pattern, which tokens are attended to. By default all.

        Returns:
            The edit.

        Example:
            >>> p.run("The Eiffel Tower is in", edits=rk.Edit.fn("blocks.6.hook_resid_post", lambda x: x.clamp(-9, 9)))
        """
        if not callable(function):
            raise EditError(f"Edit.fn needs a function from tensor to tensor, but got {function!r}.")
        return cls(site, "fn", positions, function=function, heads=heads, neurons=neurons, experts=experts, keys=keys)

    @property
    def repeatable(self) -> bool:
        """False when the edit holds Python code, which no file can."""
        return self.op != "fn"

    @property
    def cellwise(self) -> bool:
        """Whether each value's result is known to depend on that value alone."""
        return self.op in ("zero", "set", "add", "scale", "skip")

    def operation(self) -> Operation:
        """The function that carries the edit out."""
        if self.op == "fn":
            function = self.function
            if function is None:
                raise EditError(
                    f"The edit of {self.site} was a Python function, which files don't keep. "
                    "Run the prompt again with Edit.fn to continue from it."
                )
            return lambda x, params, tensors: function(x.clone())
        name = "zero" if self.op == "skip" else self.op
        if name not in OPERATIONS:
            raise EditError(
                f"No operation is called {name!r}.{did_you_mean(name, OPERATIONS)} Known: {list(OPERATIONS)}."
            )
        if name in ("set", "add", "scale") and "value" not in self.tensors:
            raise EditError(f"The operation {name!r} on {self.site} needs a value.")
        return OPERATIONS[name]

    def replace(self, **changes: Any) -> Edit:
        """A copy with some fields changed."""
        return type(self)(**{**self.__dict__, **changes})

    @staticmethod
    def _kept(given: Mapping[str, Any]) -> Mapping[str, Tensor]:
        return edit_values.kept(given)

    def _in_the_graph(self) -> Edit:
        """For `p.forward`: the same edit, through which gradients reach the tensors that it was given."""
        if not isinstance(self.tensors, edit_values.TrainedValues):
            return self
        return _EditInTheGraph(**{**self.__dict__, "tensors": self.tensors.in_the_graph()})

    def to_dict(self) -> dict[str, Any]:
        """Turn the edit into plain JSON.

        Returns:
            Its fields, with tensors as nested lists.

        Example:
            >>> rk.Edit.skip(3).to_dict()
        """
        return {
            "site": self.site,
            "op": self.op,
            "positions": _selector_to_json(self.positions),
            "heads": _selector_to_json(self.heads),
            "neurons": _selector_to_json(self.neurons),
            "keys": _selector_to_json(self.keys),
            "params": dict(self.params),
            "tensors": {name: tensor.tolist() for name, tensor in self.tensors.items()},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Edit:
        """Make an edit from its JSON.

        Args:
            data: What `to_dict` gave. Only "site" and "op" are needed.

        Returns:
            The edit.

        Raises:
            EditError: It doesn't describe an edit.

        Example:
            >>> assert rk.Edit.from_dict(rk.Edit.skip(3).to_dict()) == rk.Edit.skip(3)
        """
        slices = {
            name: slice(data[name].get("start"), data[name].get("stop"))
            for name in ("positions", "keys")
            if isinstance(data.get(name), Mapping)
        }
        try:
            return cls(**{**data, **slices})
        except TypeError as error:
            raise EditError(f"This is not an edit ({error}). It needs at least 'site' and 'op'.") from error

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Edit) or self.tensors.keys() != other.tensors.keys():
            return False
        same_tensors = all(torch.equal(tensor, other.tensors[name]) for name, tensor in self.tensors.items())
        return same_tensors and {**vars(self), "tensors": None} == {**vars(other), "tensors": None}

    def __hash__(self) -> int:
        return hash((self.site, self.op, self.heads, self.neurons))

    def __repr__(self) -> str:
        parts = [self.site.removeprefix("blocks.") if self.op == "skip" else repr(self.site)]
        parts += [f"{t.item():g}" if t.ndim == 0 else f"<tensor {list(t.shape)}>" for t in self.tensors.values()]
        for name in ("positions", "heads", "neurons", "keys"):
            if (chosen := getattr(self, name)) is not None:
                parts.append(f"{name}={list(chosen) if isinstance(chosen, tuple) else chosen!r}")
        return f"Edit.{self.op}({', '.join(parts)})"


class _EditInTheGraph(Edit):
    """Its tensors are the caller's own, also once it is placed. It never reaches a recording."""

    @staticmethod
    def _kept(given: Mapping[str, Any]) -> Mapping[str, Tensor]:
        return dict(given)


def _selector_to_json(chosen: Selector) -> Any:
    if isinstance(chosen, slice):
        return {"start": chosen.start, "stop": chosen.stop}
    return list(chosen) if isinstance(chosen, tuple) else chosen
