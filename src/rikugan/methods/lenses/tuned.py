"""The tuned lens (Belrose et al., 2023): the logit lens of h + hWᵀ + b, trained from zero to lower KL(final ‖ lens).

Each prompt is one step of SGD with momentum and a clipped gradient, and costs two unembeddings a layer. A prompt is
scored before it is trained on, so the running KL is on unseen text.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError, finite_number
from rikugan.core.files import PathLike
from rikugan.core.memory import require_memory
from rikugan.core.metrics import divergence
from rikugan.core.progress import Progress, Report, Reporting, reporting, stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.data.corpus import Corpus, Window
from rikugan.engine.capture import capture_ordinary
from rikugan.engine.provenance import provenance
from rikugan.engine.runs import Cancel
from rikugan.jobs.checkpoints import CorpusCursor
from rikugan.jobs.choosing import Cluster
from rikugan.jobs.executor import Executor, Shard, TaskContext
from rikugan.methods.descriptions.lenses import described_divergence
from rikugan.methods.layers import stream_site
from rikugan.methods.lenses.files.lensfile import LensData
from rikugan.methods.lenses.fitted import WINDOW, FittedLens
from rikugan.methods.registry.recording import records_call
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded

LEARNING_RATE = 0.05
_MOMENTUM = 0.8
_HALVED_AFTER = 100
_RECENT = 8


class TunedLens(FittedLens):
    """`matrices` are the residual terms W."""

    kind = "tuned"

    @property
    def biases(self) -> dict[int, Tensor]:
        return {layer: self.data.biases[layer] for layer in self.layers}

    def transport(self, stream: Tensor, layer: int) -> Tensor:
        return stream + stream @ self.matrix_on(layer, stream).T + self.data.biases[layer].to(stream)

    def pull_back(self, direction: Tensor, layer: int) -> Tensor:
        direction = direction.to(self.prober.binding.device)
        return direction + direction @ self.matrix_on(layer, direction)

    def with_data(self, data: LensData) -> TunedLens:
        """The last layer is the model's own output, so it is always there and needs no translator."""
        last, width = self.prober.shape.n_layers - 1, self.prober.shape.d_model
        if data.kind == self.kind and last not in data.matrices:
            matrices, biases = (
                data.matrices | {last: torch.zeros(width, width)},
                data.biases | {last: torch.zeros(width)},
            )
            data = replace(data, matrices=matrices, biases=biases)
        return super().with_data(data)

    @property
    def convergence(self) -> str:
        recent = self.data.fit.get("recent_kl")
        return (
            f"KL on the last {len(recent)} prompts, before training on them: {sum(recent) / len(recent):.3f}"
            if recent
            else ""
        )

    @records_call
    def fit(
        self,
        corpus: Any = None,
        *,
        lr: float = LEARNING_RATE,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> Self:
        """Fit the lens on a corpus: at its `layers`, or by default at all but the last.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. With none, the
                model samples its own.
            lr: The learning rate. Each prompt is one step of SGD with momentum.
            checkpoint: A lens file that is written after each prompt, and that the same call resumes from.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            This lens, ready for use.

        Raises:
            FileError: `checkpoint` holds another fit.

        Example:
            >>> lens = p.lens.tuned(layers=[10]).fit(corpus[:1])
        """
        for _ in self._fitting(corpus, {"lr": lr}, checkpoint, progress, cancel, cluster):
            pass
        return self

    def fitting(
        self,
        corpus: Any = None,
        *,
        lr: float = LEARNING_RATE,
        checkpoint: PathLike | None = None,
        progress: Reporting = True,
        cancel: Cancel = None,
        cluster: Cluster = None,
    ) -> Iterator[Self]:
        """`fit`, prompt by prompt. Until this ends or is closed, nothing else may write `checkpoint`.

        Args:
            corpus: A `Corpus`, or anything that makes one, such as a file's name or a list of texts. With none, the
                model samples its own.
            lr: The learning rate. Each prompt is one step of SGD with momentum.
            checkpoint: A lens file that is written after each prompt, and that the same call resumes from.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.
            cluster: A Dask scheduler's address, or a client, whose workers do the work.

        Returns:
            An iterator that gives this lens after each prompt, ready for use.

        Example:
            >>> for lens in p.lens.tuned(layers=[10]).fitting(corpus[:1]):
            ...     print(lens.n_prompts)
        """
        return self._fitting(corpus, {"lr": lr}, checkpoint, progress, cancel, cluster)

    @records_call
    def evaluate(self, corpus: Any, *, progress: Reporting = True, cancel: Cancel = None) -> ProbeResult:
        """Measure how far the lens is from the model's own prediction, beside the logit lens.

        Args:
            corpus: Text that the lens wasn't fitted on: a `Corpus`, or anything that makes one.
            progress: False hides the progress bar. A function gets each report instead.
            cancel: A `threading.Event` that stops the work once it is set.

        Returns:
            The mean KL(final ‖ lens) in nats a token: `kl` [layer] of this lens, and `logit_kl` [layer].

        Example:
            >>> p.lens.tuned(layers=[10]).fit(corpus[:1]).evaluate(corpus[1:])["kl"]
        """
        self.require_current()
        binding, layers = self.prober.binding, self.layers
        corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
        totals, n_tokens, total = torch.zeros(2, len(layers)), 0, corpus.count(binding, WINDOW, least=2)
        with reporting(progress, "Evaluating the lens") as report:
            for done, window in enumerate(_windows(binding, corpus), 1):
                stop_if_cancelled(cancel)
                found, target = _with_target(binding, _streams(binding, window, layers))
                for index, layer in enumerate(layers):
                    for row, stream in enumerate((self.transport(found[layer], layer), found[layer])):
                        totals[row, index] += float(_kl(target, binding.decode(stream))) * len(target)
                n_tokens += len(target)
                report(Progress(done, total))
        result = ProbeResult(
            {"kl": totals[0] / n_tokens, "logit_kl": totals[1] / n_tokens},
            {"kl": ("layer",), "logit_kl": ("layer",)},
            {"layer": list(map(str, layers))},
            provenance(binding, "lens_kl", []) | self.facts() | {"corpus": corpus.description, "n_tokens": n_tokens},
        )
        return described_divergence(result)

    def _blank(self, layers: tuple[int, ...], settings: Mapping[str, Any]) -> LensData:
        if (rate := finite_number(settings["lr"], "lr")) <= 0:
            raise ArgumentError(f"lr is {rate}, but it must be above 0.")
        shape = self.prober.shape
        width, layers = shape.d_model, tuple({*layers, shape.n_layers - 1})
        require_memory(24 * len(layers) * width**2, "This lens", "Fit fewer layers.")
        return self._empty(
            {layer: torch.zeros(width, width) for layer in layers},
            {"learning_rate": rate, "attention_sinks": "left out"},
            biases={layer: torch.zeros(width) for layer in layers},
        )

    def _fit_steps(
        self, corpus: Corpus, start: LensData, cursor: CorpusCursor, report: Report, executor: Executor
    ) -> Iterator[tuple[LensData, CorpusCursor]]:
        binding, total = self.prober.binding, corpus.count(self.prober.binding, WINDOW, least=2)
        layers = [layer for layer in sorted(start.matrices) if layer < binding.shape.n_layers - 1]
        if not layers:
            raise ArgumentError("The last layer is the model's own output, so there is nothing to tune. Add another.")

        windows, work = _windows(binding, corpus), partial(_of_one_prompt, layers)
        for data, reached in executor.map_reduce(windows, work, partial(_step, binding, layers), start, cursor):
            yield data, reached
            report(Progress(reached.shards, total, self.convergence))


def _windows(binding: Binding, corpus: Corpus) -> Iterator[Window]:
    """A window of one token holds only the attention sink."""
    usable = (window for window in corpus.windows(binding, WINDOW) if len(window) > 1)
    if (first := next(usable, None)) is None:
        raise ArgumentError("Every text of this corpus is a single token, which is only an attention sink.")
    return chain([first], usable)


def _of_one_prompt(layers: Sequence[int], worker: TaskContext, shard: Shard) -> dict[int, Tensor]:
    """A step needs the one before it, so a worker can only run the model."""
    return {layer: x.cpu() for layer, x in _streams(worker.binding, shard.windows[0], layers).items()}


def _streams(binding: Binding, ids: Sequence[int], layers: Sequence[int]) -> dict[int, Tensor]:
    """[token, d_model], at these layers and the last, without the attention sinks."""
    wanted = {layer: stream_site(layer) for layer in (*layers, binding.shape.n_layers - 1)}
    found, _ = capture_ordinary(binding, [Encoded(tuple(ids))], wanted.values(), watch={*wanted.values()}, special=True)
    return {layer: found[site] for layer, site in wanted.items()}


def _with_target(binding: Binding, streams: dict[int, Tensor]) -> tuple[dict[int, Tensor], Tensor]:
    """The streams on the model's device, and its own log-probabilities [pos, vocab]."""
    target = binding.decode(streams[binding.shape.n_layers - 1]).log_softmax(-1)
    return {layer: stream.to(binding.device, torch.float32) for layer, stream in streams.items()}, target


def _kl(target: Tensor, logits: Tensor) -> Tensor:
    return divergence(target, logits.log_softmax(-1)).mean()


def _step(binding: Binding, layers: Sequence[int], data: LensData, streams: dict[int, Tensor]) -> LensData:
    """b is stepped as if it were one more column of W, on an input as long as the stream, so one rate suits both."""
    count, (found, target) = data.n_prompts or 0, _with_target(binding, streams)
    rate = data.fit["settings"]["learning_rate"] / (1 + count / _HALVED_AFTER)
    matrices, biases, carried, losses = dict(data.matrices), dict(data.biases), {}, []
    for layer, stream in ((layer, found[layer]) for layer in layers):
        with binding.using(grad=True):
            moved = (stream + stream @ matrices[layer].to(stream).T + biases[layer].to(stream)).requires_grad_()
            loss = _kl(target, binding.decode(moved, grad=True))
            (error,) = torch.autograd.grad(loss, moved)
        length = stream.norm(dim=-1).median()
        gradient = (error.T @ torch.cat([stream, length.expand(len(stream), 1)], 1)).cpu()
        if not gradient.isfinite().all():
            raise NumericalError(f"Layer {layer}'s gradient is not finite in {binding.shape.dtype}. Fit in float32.")
        velocity = _MOMENTUM * data.carried.get(str(layer), 0) + gradient / gradient.norm().clamp(min=1)
        matrices[layer] = matrices[layer] - rate * velocity[:, :-1]
        biases[layer] = biases[layer] - rate * velocity[:, -1] * length.cpu()
        carried[str(layer)] = velocity
        losses.append(float(loss.detach()))
    recent = [*data.fit.get("recent_kl", []), sum(losses) / len(losses)][-_RECENT:]
    fit = data.fit | {"recent_kl": recent}
    return replace(data, matrices=matrices, biases=biases, n_prompts=count + 1, carried=carried, fit=fit)
