"""The tuned lens (Belrose et al., 2023): the logit lens of h + hWᵀ + b, trained from zero to lower KL(final ‖ lens).

Each prompt is one step of SGD with momentum and a clipped gradient, and costs two unembeddings a layer. A prompt is
scored before it is trained on, so the running KL is on unseen text.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from rikugan.core.errors import ArgumentError, NumericalError, finite_number
from rikugan.core.files import PathLike
from rikugan.core.memory import free_memory, halving, require_memory, rows_at_once, slices
from rikugan.core.metrics import divergence
from rikugan.core.progress import Progress, Report, Reporting, reporting, stop_if_cancelled
from rikugan.core.results.result import ProbeResult
from rikugan.data.corpus import Corpus, Window, as_corpus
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

T = TypeVar("T")

LEARNING_RATE = 0.05
_MOMENTUM = 0.8
_HALVED_AFTER = 100
_RECENT = 8


class TunedLens(FittedLens):
    """`matrices` are the residual terms W."""

    kind = "tuned"

    @property
    def biases(self) -> dict[int, Tensor]:
        return {layer: self.data.biases[layer].cpu() for layer in self.layers}

    def transport(self, stream: Tensor, layer: int) -> Tensor:
        return stream + stream @ self.matrix_on(layer, stream).T + self.data.biases[layer].to(stream)

    def pull_back(self, direction: Tensor, layer: int) -> Tensor:
        direction = direction.to(self.prober.binding.device)
        return direction + direction @ self.matrix_on(layer, direction)

    def with_data(self, data: LensData) -> TunedLens:
        """The last layer is the model's own output, so it is always there and needs no translator."""
        last, width = self.prober.shape.n_layers - 1, self.prober.shape.d_stream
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
        corpus = as_corpus(corpus)
        totals, n_tokens, total = torch.zeros(2, len(layers)), 0, corpus.count(binding, WINDOW, least=2)
        with reporting(progress, "Evaluating the lens") as report:
            for done, window in enumerate(_windows(binding, corpus), 1):
                stop_if_cancelled(cancel)
                found = _streams(binding, window, layers)
                plain, last = [found[layer].float() for layer in layers], found[binding.shape.n_layers - 1]
                totals += _summed_kl(binding, [*map(self.transport, plain, layers), *plain], last).view(2, -1)
                n_tokens += len(last)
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
        width, layers = shape.d_stream, tuple({*layers, shape.n_layers - 1})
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
        step = partial(_step, binding, _homes(binding, layers))
        for data, reached in executor.map_reduce(windows, work, step, start, cursor):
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


def _in_pieces(binding: Binding, last: Tensor, work: Callable[[slice, Tensor], T]) -> list[T]:
    """`work` on runs of positions whose logits fit, each with the model's own log-probabilities [pos, vocab]."""

    def with_target(positions: range) -> T:
        chosen = slice(positions.start, positions.stop)
        return work(chosen, binding.decode(last[chosen]).log_softmax(-1))

    size = rows_at_once(binding.shape.vocab_size, binding.layer_device(binding.shape.n_layers - 1), bytes_per_cell=32)
    return list(halving(with_target, slices(range(len(last)), size)))


def _kl(target: Tensor, logits: Tensor) -> Tensor:
    """Summed over positions."""
    return divergence(target, logits.log_softmax(-1)).sum()


def _summed_kl(binding: Binding, streams: Sequence[Tensor], last: Tensor) -> Tensor:
    """[stream], on the CPU."""

    def work(chosen: slice, target: Tensor) -> Tensor:
        return torch.stack([_kl(target, binding.decode(stream[chosen])) for stream in streams])

    return torch.stack(_in_pieces(binding, last, work)).sum(0).cpu()


def _errors(binding: Binding, streams: Sequence[Tensor], last: Tensor) -> tuple[list[Tensor], float]:
    """The gradient of each stream's mean KL, and the mean of those KLs."""

    def work(chosen: slice, target: Tensor) -> tuple[list[Tensor], Tensor]:
        errors, losses = list[Tensor](), []
        with binding.using(grad=True):
            for stream in streams:
                piece = stream[chosen].clone().requires_grad_()
                loss = _kl(target, binding.decode(piece, grad=True)) / len(last)
                errors += torch.autograd.grad(loss, piece)
                losses.append(loss.detach())
        return errors, torch.stack(losses).mean()

    errors, losses = zip(*_in_pieces(binding, last, work), strict=True)
    return [torch.cat(pieces) for pieces in zip(*errors, strict=True)], float(torch.stack(losses).sum())


def _homes(binding: Binding, layers: Sequence[int]) -> dict[int, torch.device]:
    """Where each layer's W and momentum stay between steps: on its device, or on the host if they would crowd that."""
    devices = {layer: binding.layer_device(layer) for layer in layers}
    each = 16 * binding.shape.d_stream**2  # both, before and after a step
    roomy = {device for device, n in Counter(devices.values()).items() if 2 * n * each <= free_memory(device)}
    return {layer: device if device in roomy else torch.device("cpu") for layer, device in devices.items()}


def _step(binding: Binding, homes: Mapping[int, torch.device], data: LensData, given: dict[int, Tensor]) -> LensData:
    """b is stepped as if it were one more column of W, on an input as long as the stream, so one rate suits both."""
    count = data.n_prompts or 0
    rate = data.fit["settings"]["learning_rate"] / (1 + count / _HALVED_AFTER)
    matrices, biases, carried, norms = dict(data.matrices), dict(data.biases), {}, []
    streams = {layer: given[layer].to(binding.layer_device(layer)).float() for layer in homes}
    moved = [x + x @ matrices[layer].to(x).T + biases[layer].to(x) for layer, x in streams.items()]
    errors, loss = _errors(binding, moved, given[binding.shape.n_layers - 1])
    for (layer, x), error in zip(streams.items(), errors, strict=True):
        length = x.norm(dim=-1).median()
        gradient = error.T @ torch.cat([x, length.expand(len(x), 1)], 1)
        norms.append(gradient.norm())
        velocity = gradient / norms[-1].clamp(min=1)
        if (before := data.carried.get(str(layer))) is not None:
            velocity += _MOMENTUM * before.to(x)
        matrices[layer] = (matrices[layer].to(x) - rate * velocity[:, :-1]).to(homes[layer])
        biases[layer] = (biases[layer].to(x) - rate * velocity[:, -1] * length).to(homes[layer])
        carried[str(layer)] = velocity.to(homes[layer])
    for layer, norm in zip(homes, torch.stack([norm.to(binding.device) for norm in norms]).tolist(), strict=True):
        if not math.isfinite(norm):
            raise NumericalError(f"Layer {layer}'s gradient is not finite in {binding.shape.dtype}. Fit in float32.")
    fit = data.fit | {"recent_kl": [*data.fit.get("recent_kl", []), loss][-_RECENT:]}
    return replace(data, matrices=matrices, biases=biases, n_prompts=count + 1, carried=carried, fit=fit)
