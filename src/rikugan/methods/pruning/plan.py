"""Which layers to drop, how the cuts are repaired, and how that was decided. Its file is described in
docs/formats.md."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from rikugan.core import tensorfile
from rikugan.core.edit import Edit, register_operation
from rikugan.core.errors import ArgumentError, at_least, index_in
from rikugan.core.files import PathLike
from rikugan.core.limits import bounded, require_shallow
from rikugan.model import sites
from rikugan.model.shape import ModelShape
from rikugan.model.sites import Site
from rikugan.model.stamp import ModelStamp

FORMAT_VERSION = 2

register_operation("mix", lambda x, params, tensors: x + x @ tensors["matrix"])


@dataclass(frozen=True, eq=False, init=False, repr=False)
class PrunePlan:
    """Which layers to drop, and how the cuts are repaired.

    Args:
        drop: The layers' numbers.
        corrections: What `p.prune.heal` fitted.
        model: The model that it is for. By default any.
        history: The steps that made it.

    Example:
        >>> p.generate("The Eiffel Tower is in", 4, edits=rk.PrunePlan([3, 4]).edits).text
    """

    drop: tuple[int, ...]
    corrections: Mapping[int, Tensor]
    """By kept layer, D [d_model, d_model]: that MLP's output y becomes y + y D."""
    model: ModelStamp | None
    """The model that it was searched or healed on. A plan that only lists layers fits any."""
    history: tuple[dict[str, Any], ...]
    """Each step that made it, with its corpus and findings."""

    def __init__(
        self,
        drop: Iterable[int],
        corrections: Mapping[int, Tensor] | None = None,
        model: ModelStamp | None = None,
        history: Sequence[dict[str, Any]] = (),
    ) -> None:
        listed = drop.tolist() if hasattr(drop, "tolist") else drop
        if not isinstance(listed, Iterable) or isinstance(listed, str):
            raise ArgumentError(f"A plan takes a list of layers, such as [3, 4], not {drop!r:.80}.")
        layers = sorted(at_least(layer, 0, "A layer") for layer in bounded(listed, "layers"))
        require_shallow(history, "A plan's history")
        if len(set(layers)) < len(layers):
            raise ArgumentError(f"The layers {layers} name one twice. List each once.")
        self.__dict__.update(drop=tuple(layers), corrections=dict(corrections or {}), model=model, history=(*history,))

    def kept(self, shape: ModelShape) -> list[int]:
        """Refuses a model that the plan doesn't fit."""
        if self.model is not None:
            self.model.require_same(shape, "plan")
        for layer in self.drop:
            index_in(layer, shape.n_layers, "layer")
        if len(self.drop) == shape.n_layers:
            raise ArgumentError(f"This would drop all {shape.n_layers} layers of {shape.name}. Keep at least one.")
        if shape.stacks is not None and (reason := shape.stacks.why_not_without(self.drop, shape.n_layers)):
            raise ArgumentError(reason)
        return [layer for layer in range(shape.n_layers) if layer not in self.drop]

    @property
    def edits(self) -> list[Edit]:
        """The plan as a preview, for `run` and `generate` on the whole model."""
        mixes = [Edit(Site(n, sites.MLP_OUT).name, "mix", tensors={"matrix": d}) for n, d in self.corrections.items()]
        return [*map(Edit.skip, self.drop), *mixes]

    @property
    def windows_read(self) -> set[str]:
        """The digests of the windows that it was made on. A plan of format version 1 knows only its first."""
        return {digest for step in self.history for digest in step.get("windows", [step.get("first_window")])}

    def digest(self, shape: ModelShape) -> str:
        """Of all that decides the pruned model."""
        total = hashlib.sha256(f"{shape.fingerprint} {self.drop} {sorted(self.corrections)}".encode())
        for _, matrix in sorted(self.corrections.items()):
            total.update(matrix.detach().cpu().float().contiguous().numpy().data)
        return total.hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        """Turn the plan into plain JSON, without its matrices.

        Returns:
            "drop", the layers that are "healed", "model" and "history".

        Example:
            >>> rk.PrunePlan([3, 4]).describe()
        """
        model = None if self.model is None else asdict(self.model)
        return {
            "drop": list(self.drop),
            "healed": sorted(self.corrections),
            "model": model,
            "history": list(self.history),
        }

    def save(self, path: PathLike) -> None:
        """Write the plan, with its corrections, to one file.

        Args:
            path: The file to write.

        Example:
            >>> rk.PrunePlan([3, 4]).save("mine.plan")
        """
        tensors = {f"correction/{layer}": matrix for layer, matrix in self.corrections.items()}
        tensorfile.write(path, "plan", FORMAT_VERSION, self.describe(), tensors)

    @classmethod
    def load(cls, path: PathLike) -> PrunePlan:
        """Read a plan that `save` wrote.

        Args:
            path: The file.

        Returns:
            The plan.

        Raises:
            FileError: The file is missing, damaged or of another kind.

        Example:
            >>> rk.PrunePlan.load("a.plan").drop
        """
        with tensorfile.reading(path, "plan", FORMAT_VERSION) as (document, tensors):
            corrections = {layer: tensors[f"correction/{layer}"] for layer in document["healed"]}
            model = None if document["model"] is None else ModelStamp(**document["model"])
            return cls(document["drop"], corrections, model, document["history"])

    def __repr__(self) -> str:
        return (
            f"<PrunePlan: drop {list(self.drop)}"
            + f", healed at {sorted(self.corrections)}" * bool(self.corrections)
            + ">"
        )
