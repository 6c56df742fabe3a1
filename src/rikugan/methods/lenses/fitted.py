"""What the tuned and Jacobian lenses share: a matrix for each layer, tied to one model, and a fit that resumes."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from rikugan.core.errors import Advice, ArgumentError, FileError, Remedy, RikuganWarning
from rikugan.core.files import PathLike
from rikugan.core.positions import PositionsLike
from rikugan.core.progress import Report, Reporting, reporting
from rikugan.core.tensorfile import file_kind
from rikugan.data.corpus import Corpus, as_corpus
from rikugan.data.sampled import SampledCorpus
from rikugan.engine.runner import Runner
from rikugan.engine.runs import Cancel
from rikugan.jobs.checkpoints import CorpusCursor, checkpointing
from rikugan.jobs.choosing import Cluster, executor_for
from rikugan.jobs.executor import Executor
from rikugan.jobs.resuming import job_stamp, require_same_outputs
from rikugan.methods.layers import Layers
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.base import at_depths
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.logit import LogitLens
from rikugan.methods.registry.recording import records_call
from rikugan.model.binding.binding import Binding
from rikugan.model.shape import ModelShape

WINDOW = 128
SAMPLED_PROMPTS = 16


class FittedLens(LogitLens):
    def __init__(self, prober: Runner, layers: Layers = None, tokens: PositionsLike = "all", top_k: int = 5) -> None:
        super().__init__(prober, layers, tokens, top_k)
        self._data: LensData | None = None
        self._resident: dict[int, Tensor] = {}

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        if binding.stacks is not None:
            return "it runs the model on plain text, and an encoder-decoder's decoder needs a source too"
        reason = f"it is fitted to predictions of the next token, and {binding.traits.noun} makes none"
        return None if binding.traits.generates else reason

    @property
    def data(self) -> LensData:
        if self._data is None:
            raise ArgumentError(f"This {self.kind} lens has no matrices yet. Call .fit(corpus) or .load(path) first.")
        return self._data

    @property
    def layers(self) -> tuple[int, ...]:
        return self._asked or (super().layers if self._data is None else tuple(sorted(self._data.matrices)))

    @property
    def matrices(self) -> Mapping[int, Tensor]:
        """By layer, [d_model, d_model]. Rows index the output."""
        return {layer: self.data.matrices[layer].cpu() for layer in self.layers}

    @property
    def n_prompts(self) -> int | None:
        """None if it came from a file that doesn't say."""
        return self.data.n_prompts

    @property
    @abstractmethod
    def convergence(self) -> str:
        """How far the fit has come, in a few words."""

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"n_prompts": self.n_prompts, "origin": self.data.origin}

    def with_data(self, data: LensData) -> Self:
        """This lens with other contents, which must be of this kind and this model."""
        if data.kind != self.kind:
            raise FileError(f"This is a {data.kind} lens, not a {self.kind} one. Load it with p.lens.{data.kind}().")
        data.model.require_same(self.prober.shape)
        if missing := [layer for layer in self._asked or () if layer not in data.matrices]:
            raise ArgumentError(f"This lens has no layer {missing[0]}. It has {sorted(data.matrices)}.")
        self._data, self._resident = data, {}
        self._made_by = None  # the call that made the earlier contents didn't make these
        return self

    def require_current(self) -> None:
        super().require_current()
        if self._data is not None and not self._data.model.matches(self.prober.shape):
            self._data.model.require_same(self.prober.shape)

    def matrix_on(self, layer: int, like: Tensor) -> Tensor:
        """Kept where it was last used, so that a GPU gets it once."""
        if layer not in self.data.matrices:
            raise ArgumentError(f"This lens has no layer {layer}. It has {sorted(self.data.matrices)}.")
        self._resident[layer] = self._resident.get(layer, self.data.matrices[layer]).to(like.device)
        return self._resident[layer].to(like.dtype)

    # Files

    @records_call
    def load(self, path: PathLike | None = None, *, download: bool = True) -> Self:
        """Read the lens's matrices from a file of ours, or of the method's authors. No code in it is run.

        Args:
            path: A file, or a folder that holds one lens. By default the model's best lens on this machine.
            download: Whether to fetch the published lens, if there is no `path` and none on this machine.

        Returns:
            This lens, ready for use.

        Raises:
            FileError: There is no such lens, or it is of another kind.
            OtherModelError: It was fitted on another model.

        Example:
            >>> p.lens.jacobian().load("a.lens").run("The Eiffel Tower is in")
        """
        self.prober.binding.latest(read=True)
        if path is None:
            return self.with_data(
                locations.best(self.kind, self.prober.shape) or (self._elsewhere() if download else self._absent())
            )
        return self.with_data(locations.read(Path(path).expanduser(), self.prober.binding))

    def _elsewhere(self) -> LensData:
        return self._absent()

    def _absent(self) -> LensData:
        raise FileError(
            f"There is no {self.kind} lens for {self.prober.shape.name} on this machine. "
            + Advice(
                f"Fit one with .fit(corpus), or with `rikugan lens fit --lens {self.kind}`.",
                page="Fit one, or choose another lens.",
                remedy=Remedy("fit_lens", self.kind),
            )
        )

    def save(self, path: PathLike, *, half: bool = False) -> None:
        """Write the lens to a file.

        Args:
            path: By custom, with the suffix .lens.
            half: Round to float16, which halves the file. A fit can't go on from such a file.

        Example:
            >>> p.lens.jacobian().load("a.lens").save("small.lens", half=True)
        """
        self.data.write(path, half=half)

    # Fitting

    @staticmethod
    def nine_layers(shape: ModelShape) -> tuple[int, ...]:
        """What Chat needs fitted."""
        return at_depths(range(max(1, shape.n_layers - 1)), shape.n_layers)

    @abstractmethod
    def fitting(
        self,
        corpus: Any = None,
        *,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> Iterator[Self]:
        """Fit, and yield this lens after each prompt. Each kind adds options of its own."""

    def _fitting(
        self,
        corpus: Any,
        settings: Mapping[str, Any],
        checkpoint: PathLike | None,
        progress: Reporting,
        cancel: Cancel,
        cluster: Cluster,
    ) -> Iterator[Self]:
        if corpus is None:
            corpus = SampledCorpus(SAMPLED_PROMPTS, cancel=cancel)
            warnings.warn(f"No corpus was given, so this uses {corpus.description}.", RikuganWarning, stacklevel=3)
        corpus = as_corpus(corpus)
        shape = self.prober.binding.latest(read=True).shape
        start = self._blank(self._asked or tuple(range(max(1, shape.n_layers - 1))), settings)
        with checkpointing(checkpoint, file_kind("lens"), seconds=0) as saving:
            if saving.earlier is not None:
                start = _resumed(saving.earlier, start, self)
            if start.n_prompts:
                self.with_data(start)
            cursor = CorpusCursor(**start.fit["ledger"])
            with (
                executor_for(self.prober.binding, cluster, cancel) as executor,
                reporting(progress, f"Fitting the {self.kind} lens") as report,
            ):
                try:
                    for data, reached in self._fit_steps(corpus, start, cursor, report, executor):
                        origin = f"Fitted on {corpus.description}."
                        self.with_data(replace(data, origin=origin, fit=data.fit | {"ledger": asdict(reached)}))
                        saving.reached(self.data.write)
                        yield self
                finally:
                    self._data = self._data and self._data.on_the_host()

    def _empty(self, matrices: dict[int, Tensor], settings: dict[str, Any], **more: Any) -> LensData:
        fit = {"settings": settings, "ledger": asdict(CorpusCursor())}
        return LensData(self.kind, job_stamp(self.prober.binding), matrices, 0, "", fit=fit, **more)

    @abstractmethod
    def _blank(self, layers: tuple[int, ...], settings: Mapping[str, Any]) -> LensData:
        """The lens before its first prompt."""

    @abstractmethod
    def _fit_steps(
        self, corpus: Corpus, start: LensData, cursor: CorpusCursor, report: Report, executor: Executor
    ) -> Iterator[tuple[LensData, CorpusCursor]]: ...

    def __repr__(self) -> str:
        state = "not fitted" if self._data is None else f"{self.n_prompts or 'unknown'} prompts"
        return f"{super().__repr__()[:-1]}, {state}>"


def _resumed(file: Path, blank: LensData, lens: FittedLens) -> LensData:
    saved = LensData.read(file)
    saved.model.require_same(lens.prober.shape)
    theirs, ours = (
        {
            "kind": data.kind,
            "layers": sorted(data.matrices),
            "precision": data.model.dtype,
            **data.fit.get("settings", {}),
        }
        for data in (saved, blank)
    )
    differing = [
        f"{name} {theirs[name]}, not {value}" if name in theirs else "an earlier Rikugan's way of fitting"
        for name, value in ours.items()
        if theirs.get(name) != value and (name in theirs or "ledger" in saved.fit)
    ]
    if differing or "ledger" not in saved.fit:
        why = f"has {differing[0]}" if differing else "was merged, imported or rounded"
        raise FileError(f"{file} holds a lens that {why}, so this fit can't go on from it. Choose another file.")
    require_same_outputs(saved.model, blank.model, lens.prober.binding, "Choose another file.")
    return saved
