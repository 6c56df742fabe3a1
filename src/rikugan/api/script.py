"""Calls as a Python script that gives the same numbers. Values are written by `repr`, so text stays text."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from rikugan.core.call import VARIABLES, Call, Reference, call, python_of
from rikugan.core.errors import ArgumentError, PromptError
from rikugan.core.results.view import ResultView, plot_arguments, table_arguments
from rikugan.methods.arguments import as_argument
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.images import preview, sample_image
from rikugan.model.inputs.prompts import encode
from rikugan.model.shape import ModelShape
from rikugan.recording.recipe import Recipe
from rikugan.views.schema import Unit

_TITLE = '''"""Repeats work from Rikugan's page with the library."""'''
_REPORT = """

def report(name, rec):
    print(f"{name}: {rec.text!r}")
    for found in rec.predictions():
        print(f"  {found.prob:.6f}  {found.token!r}")
"""
_PRINTED = 5
_IN_MEMORY = "The page ran a model that differs from this one. Make p an rk.Prober of that model."


class ModelName(NamedTuple):
    """What `rk.load` needs."""

    name: str
    revision: str | None
    dtype: str
    others: str = "{}"
    """JSON of its other arguments, such as an adapter's base."""
    altered: str | None = None
    """The fingerprint of a model in memory that `rk.load` may not give. The script stops unless it does."""


class Script:
    """What a call names by a `Reference` is made once, in a variable, before its first use.

    Args:
        made_by: The call that makes a reference which doesn't say so itself, or None.
    """

    def __init__(self, made_by: Callable[[Reference], Call | None] = lambda _: None) -> None:
        self.notes: list[str] = []
        """What the script leaves out."""
        self._made_by = made_by
        self._lines: list[str] = []
        self._files: dict[str, None] = {}
        self._counts = Counter[str]()
        self._variables: dict[tuple[ModelName | None, str, str], str] = {}
        self._assigned: set[str] = set()
        self._loads: dict[ModelName, int] = {}
        """By model, the line that loads it."""
        self._model: ModelName | None = None
        self._has_tensors = self._names_models = False

    def use(self, model: ModelName, making: Callable[[], Call] | None = None) -> None:
        """Make `p` this model. The first time it is loaded, unless `making` writes what it needs and gives its call."""
        if model == self._model:
            return
        if model in self._loads:
            self._model = model
            self.write("", f"p = {self._name_of(model)}")
            return
        loading = call("rk.load", model.name, revision=model.revision, dtype=model.dtype, **json.loads(model.others))
        source = self.source(loading if making is None else making())
        self._model, self._loads[model] = model, len(self._lines) + 1
        self.write("", source)
        if model.altered is not None:
            self.write(f"assert p.shape.fingerprint == {model.altered!r}, {_IN_MEMORY!r}")

    def present_model(self) -> Reference:
        """What `p` is now, for a call that is made while it is another."""
        assert self._model is not None
        self._names_models = True
        return Reference("model", name := self._name_of(self._model), name)

    def _name_of(self, model: ModelName) -> str:
        return f"p{list(self._loads).index(model) + 1}"

    def write(self, *lines: str) -> None:
        self._lines += lines

    def source(self, value: Call | Reference) -> str:
        """Its Python, after the lines that make what it names."""
        return python_of(value, self._variable)

    def assign(self, stem: str, made: Call) -> str:
        """Put what the call returns in a new variable, such as `result2`, and give its name."""
        source = self.source(made)
        self._counts[stem] += 1
        self.write(f"{(name := f'{stem}{self._counts[stem]}')} = {source}")
        return name

    def reassign(self, name: str, made: Call) -> str:
        self.write(f"{name} = {self.source(made)}")
        return name

    def variable(self, name: str) -> Reference:
        """One that `assign` made, for later calls to name."""
        self._assigned.add(name)
        return Reference("value", name, name)

    def record(self, key: str, made: Call) -> str:
        """Make the recording that later calls know by `key`, and print its predictions."""
        self.write("")
        name = self._variables[None, "recording", key] = self.assign("rec", made)
        self.write(f"report({name!r}, {name})")
        return name

    def result(self, made: Call, setup: Sequence[str], view: ResultView | None) -> None:
        """Run a method, after those lines of its `setup` that are new. Print its top cells, and draw any view."""
        self.write(*(line for line in setup if line not in self._lines), "")
        name, chosen = self.assign("result", made), table_arguments(view or ResultView())
        result = Reference("value", "", name)
        top = Call("top", (chosen.get("count") or _PRINTED,), chosen, result)
        self.write(f"print({result!r}, *{top!r}, sep='\\n  ')")
        if view is not None:
            self.write(f"figure{self._counts['result']} = {Call('plot', (), plot_arguments(view), result)!r}")

    def has(self, key: str | None) -> bool:
        """Whether the script has made that recording so far."""
        return (None, "recording", key) in self._variables

    def lacks(self, made: Call) -> list[str]:
        """The recordings that a call can't do without, and that the script has not made."""
        needed = Counter(each.id for each in made.references() if each.kind == "recording")
        for held in (each for each in made.references() if each.value is not None and each.made_by is not None):
            needed.subtract(each.id for each in held.made_by.references() if each.kind == "recording")  # type: ignore[union-attr]
        return [key for key in +needed if not self.has(key)]

    def leave_out(self, why: str) -> None:
        self.notes.append(why)
        self.write("", f"print({why!r})")

    def read(self, name: str, unit: Unit, at: int) -> str:
        """The line that prints what the inspector shows of a unit, in the recording of this variable."""

        def site(kind: str) -> str:
            return f"{name}[{sites.Site(unit.layer, kind).name!r}]"

        layer, index = unit.layer, unit.index
        row = f"{name}.read({sites.Site(layer, sites.PATTERN).name!r}, [{at}], heads=[{index}])"
        label, value = {
            "layer": (f"layer {layer}", f"({site(sites.RESID_POST)} - {site(sites.RESID_PRE)})[{at}].norm()"),
            "head": (f"head {layer}.{index}", f"{name}.head_norms({layer})[{at}, {index}]"),
            "neuron": (f"neuron {layer} {index}", f"{site(sites.MLP_POST)}[{at}, {index}]"),
            "expert": (f"expert {layer} {index}", f"{site(sites.ROUTER)}[{at}, {index}]"),
            "edge": (f"edge {layer}.{index} {unit.key}", f"{row}[0, 0, {unit.key}]"),
        }[unit.kind]
        return f"print({f'  {label} at token {at}:'!r}, {value}.item())"

    def __str__(self) -> str:
        lines = list(self._lines)
        for number, line in enumerate(self._loads.values(), 1):
            lines[line] = f"p = {f'p{number} = ' if len(self._loads) > 1 or self._names_models else ''}{lines[line]}"
        head = [_TITLE, "", *(["import torch", ""] if self._has_tensors else []), "import rikugan as rk"]
        if self._files:
            head += ["", f"# Run it in a folder that holds {', '.join(map(repr, self._files))}."]
        return "\n".join([*head, *([_REPORT] if self._counts["rec"] else []), *lines, ""])

    def _variable(self, reference: Reference) -> str | None:
        if reference.kind == "model" or (reference.kind == "value" and reference.id in self._assigned):
            return reference.name
        key = (None if reference.kind == "recording" else self._model, reference.kind, reference.id)
        if key in self._variables:
            return self._variables[key]
        made = reference.made_by or self._made_by(reference)
        if made is not None and (reference.value is None or not self.lacks(made)):
            self._variables[key] = self.assign(reference.kind, made)
        elif isinstance(tensor := reference.value, torch.Tensor):
            self._has_tensors, self._variables[key] = True, reference.name
            self.write(f"{reference.name} = torch.tensor({python_of(tensor.tolist())}, dtype={tensor.dtype})")
        elif reference.kind in VARIABLES:
            raise ArgumentError(f"Nothing says how the {reference.kind} {reference.name} was made.")
        elif reference.kind != "folder":
            self._files[reference.name] = None
        return self._variables.get(key)


def run_of(shape: ModelShape, recipe: Recipe, binding: Binding | None) -> Call | None:
    """One run over a recipe's tokens, which has the same value at every position as its recording.

    None if it needs an image or an edit that a script can't spell. With the model's `binding`, the prompt may be text.
    """
    edits = as_argument(list(recipe.edits)) or None
    if not all(edit.repeatable for edit in recipe.edits):
        return None
    if recipe.media is None:
        return call("p.run", text_or_ids(binding, list(recipe.token_ids[: recipe.n_positions])), edits=edits)
    if not shape.traits.reads_text and recipe.media.layout.preview == preview(sample_image()):
        return call("p.run", call("rk.sample_image"), edits=edits)
    return None


def text_or_ids(binding: Binding | None, ids: Any) -> Any:
    """Text reads better than ids, where it gives exactly those ids."""
    if binding is not None:
        with suppress(PromptError):
            text = binding.vocabulary.text(encode(binding, ids).ids)
            return text if list(encode(binding, text).ids) == ids else ids
    return ids
