"""The one type that every method returns: tensors with named axes, and how they were made."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.call import Call
from rikugan.core.errors import SiteError, at_least, did_you_mean
from rikugan.core.files import PathLike, make_folder
from rikugan.core.results import tables
from rikugan.core.results.defaults import completed
from rikugan.core.results.description import ResultDescription
from rikugan.core.results.slicing import ExampleChoice, sliced

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2
_FILE = "result.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class ProbeResult:
    """`tensors[name]` has the axes `axes[name]`; `labels[axis]` names the entries of an axis that has names."""

    tensors: dict[str, Tensor]
    axes: dict[str, tuple[str, ...]]
    labels: dict[str, list[str]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    description: ResultDescription = field(default_factory=ResultDescription)
    call: Call | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "description", completed(self))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise SiteError(f"This result has no tensor {name!r}.{did_you_mean(str(name), self.tensors)}")
        return self.tensors[name]

    def plot(self, name: str | None = None, **options: Any) -> Figure:
        """The method's own figure, another of its figures by name, or a heatmap of the tensor so named."""
        from rikugan.plots.figures import figure_of

        return figure_of(self, name, **options)

    def top(self, n: int = 10, name: str | None = None, *, example: ExampleChoice = None) -> list[dict[str, Any]]:
        """The cells of a tensor that are largest in magnitude, with their labels and all tensors of the same axes.

        `example` is as for `to_csv`.
        """
        if example is not None:
            return sliced(self, example).top(n, name)
        name, n = name or self._headline, at_least(n, 1, "n")
        header, *cells = tables.rows(self, name)
        sizes = self[name].flatten().double().abs()
        order = sizes.nan_to_num(-1).argsort(descending=True, stable=True)[: min(n, int((~sizes.isnan()).sum()))]
        return [dict(zip(map(str, header), cells[index], strict=True)) for index in order.tolist()]

    def to_csv(self, path: PathLike, name: str | None = None, *, example: ExampleChoice = None) -> None:
        """A row for each cell of a tensor, with all tensors of the same axes. By default a sweep's means.

        `example` takes one example's values, labelled with its own tokens; or with "mean", every tensor's mean.
        """
        chosen = sliced(self, example)
        tables.write_csv(chosen, name or chosen._headline, path)

    @property
    def _headline(self) -> str:
        scores = (name for name, tensor in self.tensors.items() if tensor.is_floating_point() and tensor.ndim)
        usual = "effect" if "baseline" in self.tensors else next(scores, next(iter(self.tensors)))
        return next(name for name in (self.metadata.get("headline"), "mean_effect", usual) if name in self.tensors)

    def save(self, folder: PathLike) -> None:
        """Write the result into `folder`, which is created if need be."""
        document: dict[str, Any] = {"axes": self.axes, "labels": self.labels, "metadata": self.metadata}
        document["description"] = self.description.model_dump(exclude_defaults=True)
        document["call"] = self.call and self.call.to_json()
        tensorfile.write(make_folder(folder) / _FILE, "result", FORMAT_VERSION, document, self.tensors)

    @classmethod
    def load(cls, folder: PathLike) -> ProbeResult:
        """From the folder, or from its one file."""
        path = Path(folder).expanduser()
        file = path if path.is_file() else path / _FILE
        with tensorfile.reading(file, "result", FORMAT_VERSION) as (document, tensors):
            axes = {name: tuple(names) for name, names in document["axes"].items()}
            described = ResultDescription.model_validate(document.get("description", {}))
            made = document.get("call") and Call.from_json(document["call"])
            held = {name: tensors[name] for name in axes}
            return cls(held, axes, document["labels"], document["metadata"], described, made)

    def __repr__(self) -> str:
        def shape(name: str) -> str:
            return ", ".join(f"{axis}={n}" for axis, n in zip(self.axes[name], self.tensors[name].shape, strict=True))

        return "ProbeResult(" + "; ".join(f"{name} [{shape(name)}]" for name in self.tensors) + ")"
