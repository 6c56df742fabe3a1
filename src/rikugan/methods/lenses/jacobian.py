"""The Jacobian lens (Anthropic, 2026): the logit lens of J h, where J is the mean linear effect of h on the last block.

For one prompt, J = (1/|V|) Σ_{p∈V} Σ_{q∈V, q≥p} ∂z[q]/∂h[p], with V the positions from 16 to the last but one and z the
last block's output. Prompts count equally. One backward pass gives one row for all layers, so a prompt costs d_model.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError, RikuganWarning, at_least
from rikugan.core.files import PathLike
from rikugan.core.memory import halving, require_memory, slices
from rikugan.core.progress import Progress, Report, Reporting, stop_if_cancelled
from rikugan.data.corpus import Corpus, Window
from rikugan.engine import planning
from rikugan.engine.capture import kept_bytes
from rikugan.engine.forward import Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.jobs.checkpoints import CorpusCursor
from rikugan.jobs.choosing import Cluster
from rikugan.jobs.executor import Executor, Shard, TaskContext
from rikugan.methods.layers import stream_site
from rikugan.methods.lenses import locations
from rikugan.methods.lenses.files import foreign
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.fitted import WINDOW, FittedLens
from rikugan.methods.registry.recording import records_call
from rikugan.model.binding.binding import Binding
from rikugan.model.stamp import ModelStamp

SKIP_FIRST = 16


class JacobianLens(FittedLens):
    """Made by `p.lens.jacobian`. It needs `load` or `fit` before it can read."""

    kind = "jacobian"

    def transport(self, stream: Tensor, layer: int) -> Tensor:
        return stream @ self.matrix_on(layer, stream).T

    def pull_back(self, direction: Tensor, layer: int) -> Tensor:
        direction = direction.to(self.prober.binding.device)
        return direction @ self.matrix_on(layer, direction)

    @property
    def standard_errors(self) -> dict[int, float]:
        """By layer, the standard error of J over prompts, as a share of its norm. Empty where it can't be known."""
        count, scatter = self.n_prompts or 0, self.data.fit.get("scatter")
        if count < 2 or scatter is None:
            return {}
        return {
            layer: math.sqrt(scatter[str(layer)] / (count * (count - 1))) / float(matrix.norm())
            for layer, matrix in self.matrices.items()
        }

    @property
    def convergence(self) -> str:
        if not (errors := self.standard_errors):
            return "its error is known from the second prompt on"
        first, last = min(errors), max(errors)
        return f"standard error {errors[first]:.0%} at layer {first}" + f", {errors[last]:.0%} at {last}" * (
            last > first
        )

    @records_call
    def fit(
        self,
        corpus: Any = None,
        *,
        skip_first: int = SKIP_FIRST,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> Self:
        """Fit the lens on a corpus: at its `layers`, or by default at all but the last.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. With none, the
                model samples its own.
            skip_first: How many positions at the start of each prompt to leave out. Shorter prompts are skipped.
            checkpoint: A lens file that is written after each prompt, and that the same call resumes from.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            This lens, ready for use.

        Raises:
            FileError: `checkpoint` holds another fit.

        Example:
            >>> lens = p.lens.jacobian(layers=[10]).fit(corpus[:1])
        """
        for _ in self._fitting(corpus, {"skip_first": skip_first}, checkpoint, progress, cancel, cluster):
            pass
        return self

    def fitting(
        self,
        corpus: Any = None,
        *,
        skip_first: int = SKIP_FIRST,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> Iterator[Self]:
        """`fit`, prompt by prompt. Until this ends or is closed, nothing else may write `checkpoint`.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. With none, the
                model samples its own.
            skip_first: How many positions at the start of each prompt to leave out. Shorter prompts are skipped.
            checkpoint: A lens file that is written after each prompt, and that the same call resumes from.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            An iterator that gives this lens after each prompt, ready for use.

        Example:
            >>> for lens in p.lens.jacobian(layers=[10]).fitting(corpus[:1]):
            ...     print(lens.n_prompts)
        """
        return self._fitting(corpus, {"skip_first": skip_first}, checkpoint, progress, cancel, cluster)

    @records_call
    def merge(self, *others: JacobianLens) -> JacobianLens:
        """Average lenses, as if one fit had seen the prompts of all.

        Args:
            *others: Jacobian lenses of this model, with the same layers and settings.

        Returns:
            A new lens.

        Raises:
            ArgumentError: They differ in layers or settings, or two were fitted on the same prompts.

        Example:
            >>> both = p.lens.jacobian().load("a.lens").merge(p.lens.jacobian().load("b.lens"))
        """
        total, seen = self.data, {_digest(self.data)}
        for other in others:
            if not isinstance(other, JacobianLens):
                raise ArgumentError(f"A Jacobian lens merges only with others, not with {other!r:.80}.")
            _require_mergeable(total, other.data, self.prober.binding)
            if _digest(other.data) in seen - {None}:
                raise ArgumentError(
                    "Two of these lenses were fitted on the very same prompts, which would count twice."
                )
            seen.add(_digest(other.data))
            total = _averaged(total, other.data)
        fit = {name: value for name, value in total.fit.items() if name != "ledger"}
        origin = " ".join(
            dict.fromkeys([f"Merged from {len(others) + 1} lenses.", *(x.data.origin for x in (self, *others))])
        )
        return JacobianLens(self.prober, self._asked, self.tokens, self.top_k).with_data(
            replace(total, fit=fit, origin=origin)
        )

    def export(self, path: PathLike) -> None:
        """Write the format of Anthropic's jacobian-lens package, which is float16.

        Args:
            path: The file to write.

        Example:
            >>> p.lens.jacobian().load("a.lens").export("lens.pt")
        """
        foreign.write_jacobian(replace(self.data, matrices=dict(self.matrices)), path)

    @records_call
    def fetch(self, model: str | None = None) -> Self:
        """Download this model's published lens.

        Args:
            model: For a local copy, the name on the hub of the model whose weights it has.

        Returns:
            This lens, ready for use.

        Raises:
            FileError: No lens is published for that model.

        Example:
            >>> p.lens.jacobian().fetch("gpt2")  # doctest: +SKIP
        """
        return self.with_data(locations.fetch(model, self.prober.binding.latest(read=True).shape))

    def _elsewhere(self) -> LensData:
        return locations.fetch(None, self.prober.shape)

    def _blank(self, layers: tuple[int, ...], settings: Mapping[str, Any]) -> LensData:
        width = self.prober.shape.d_stream
        require_memory(16 * len(layers) * width**2, "This lens", "Fit fewer layers.")
        zeros = {layer: torch.zeros(width, width) for layer in layers}
        blank = self._empty(zeros, {"skip_first": at_least(settings["skip_first"], 0, "skip_first")})
        return replace(blank, fit=blank.fit | {"scatter": dict.fromkeys(map(str, layers), 0.0)})

    def _fit_steps(
        self, corpus: Corpus, start: LensData, cursor: CorpusCursor, report: Report, executor: Executor
    ) -> Iterator[tuple[LensData, CorpusCursor]]:
        binding, skip, layers = self.prober.binding, start.fit["settings"]["skip_first"], sorted(start.matrices)
        total, done = corpus.count(binding, WINDOW, least=skip + 2), cursor.shards

        def within(share: float) -> None:
            stop_if_cancelled(executor.cancel)
            report(Progress(done + share, total, self.convergence if done else ""))

        windows, work = _long_enough(corpus.windows(binding, WINDOW), skip + 2), partial(_of_one_prompt, layers, skip)
        for data, reached in executor.map_reduce(windows, work, _averaged, start, cursor, within=within):
            done = reached.shards
            yield data, reached
            report(Progress(done, total, self.convergence))


def _of_one_prompt(layers: Sequence[int], skip: int, worker: TaskContext, shard: Shard) -> LensData:
    binding, (ids,) = worker.binding, shard.windows
    matrices = jacobians(binding, ids, layers, skip, worker.within)
    bos = ids[0] == getattr(binding.vocabulary.tokenizer, "bos_token_id", None)
    fit = {"scatter": dict.fromkeys(map(str, layers), 0.0), "with_bos": int(bos)}
    return LensData(JacobianLens.kind, ModelStamp.of(binding.shape), matrices, 1, "", fit=fit)


class _Copies:
    """The graph of a prompt's copies in one batch, each of which carries another row's gradient."""

    def __init__(self, binding: Binding, ids: Sequence[int], layers: Sequence[int], skip: int, count: int) -> None:
        # Nothing outside V is differentiated, so the first tokens go into a cache and the last is left out.
        cached = skip if binding.resumable and binding.stable_length(skip) == binding.stable_length(len(ids)) else 0
        cache = binding.new_cache() if cached else None
        if cached:
            Pass(binding, [Row(ids[:cached])] * count, (), cache=cache).run()
        sources, target = [stream_site(layer) for layer in layers], stream_site(binding.shape.n_layers - 1)
        rows = [Row(ids[cached:-1] if cached else ids)] * count
        forward = Pass(binding, rows, (), start=cached, cache=cache, differentiate={*sources, target})
        forward.run()
        self.count, self._valid = count, slice(skip - cached, len(ids) - 1 - cached)
        self._output, self._probes = forward.live[target], [forward.probes[site] for site in sources]

    def rows(self, chosen: range) -> list[Tensor]:
        """Those rows of each layer's J, on the host."""
        seed = torch.zeros_like(self._output)
        seed[:, self._valid, chosen.start : chosen.stop].diagonal(dim1=0, dim2=2).fill_(1)
        gradients = torch.autograd.grad(self._output, self._probes, seed, retain_graph=True)
        return [gradient[: len(chosen), self._valid].float().mean(1).cpu() for gradient in gradients]


@torch.inference_mode(False)
def jacobians(
    binding: Binding, ids: Sequence[int], layers: Sequence[int], skip: int, within: Callable[[float], None]
) -> dict[int, Tensor]:
    """One prompt's J for each layer."""
    shape, extra = binding.shape, kept_bytes(binding, [stream_site(layer) for layer in layers])
    planning.require_pass(binding, len(ids), "One prompt's gradients", "Use a shorter window.", graph=True, extra=extra)
    kept: list[_Copies] = []

    def work(rows: range) -> tuple[range, list[Tensor]]:
        """The graph serves the next rows too, unless these fail: then it is dropped, and made again smaller."""
        if kept and kept[0].count < len(rows):
            kept.clear()
        graph = kept.pop() if kept else _Copies(binding, ids, layers, skip, len(rows))
        pieces = graph.rows(rows)
        kept.append(graph)
        return rows, pieces

    found = [torch.empty(shape.d_stream, shape.d_stream) for _ in layers]
    count = planning.rows_per_pass(binding, len(ids), graph=True, extra=extra)
    within(0)
    for rows, pieces in halving(work, slices(range(shape.d_stream), count)):
        for matrix, piece in zip(found, pieces, strict=True):
            matrix[rows.start : rows.stop] = piece
        if rows.stop < shape.d_stream:
            within(rows.stop / shape.d_stream)
    if not all(matrix.isfinite().all() for matrix in found):
        raise NumericalError(f"A prompt's Jacobian is not finite in {shape.dtype}. Fit in float32 or bfloat16.")
    return dict(zip(layers, found, strict=True))


def _long_enough(windows: Iterator[Window], least: int) -> Iterator[Window]:
    kept = short = 0
    for window in windows:
        kept, short = kept + (len(window) >= least), short + (len(window) < least)
        if len(window) >= least:
            yield window
    why = f"A Jacobian fit skips the first {least - 2} tokens and the last, so a prompt needs at least {least}."
    if not kept:
        raise ArgumentError(f"All {short} prompts are too short. {why}")
    if short:
        warnings.warn(f"{short} of {short + kept} prompts were too short to use. {why}", RikuganWarning, stacklevel=2)


def _averaged(ours: LensData, theirs: LensData) -> LensData:
    """The weighted mean, with each layer's sum of squared distances from it (Chan's update)."""
    n, m = ours.n_prompts or 0, theirs.n_prompts or 0
    matrices, scatter = {}, {}
    for layer, mean in ours.matrices.items():
        gap = theirs.matrices[layer] - mean
        matrices[layer] = mean + gap * (m / (n + m))
        if all(data.fit.get("scatter") for data in (ours, theirs)):
            apart = float(gap.square().sum()) * n * m / (n + m)
            scatter[str(layer)] = ours.fit["scatter"][str(layer)] + theirs.fit["scatter"][str(layer)] + apart
    with_bos = ours.fit.get("with_bos", 0) + theirs.fit.get("with_bos", 0)
    fit = ours.fit | {"scatter": scatter or None, "with_bos": with_bos}
    return replace(ours, matrices=matrices, n_prompts=n + m, fit=fit)


def _digest(data: LensData) -> str | None:
    return data.fit.get("ledger", {}).get("digest")


def _require_mergeable(ours: LensData, theirs: LensData, binding: Binding) -> None:
    theirs.model.require_same(binding.shape)
    if sorted(ours.matrices) != sorted(theirs.matrices):
        raise ArgumentError(f"One lens has the layers {sorted(ours.matrices)}, and another {sorted(theirs.matrices)}.")
    if not (ours.n_prompts and theirs.n_prompts):
        raise ArgumentError("A lens doesn't say how many prompts fitted it, so it can't be weighed against another.")
    settings = [data.fit["settings"] for data in (ours, theirs) if "settings" in data.fit]
    if settings and settings[0] != settings[-1]:
        raise ArgumentError(f"One lens was fitted with {settings[0]}, and another with {settings[-1]}.")
