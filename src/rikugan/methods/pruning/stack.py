"""One window's run, from which any choice of the blocks can be run again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import halving, rows_at_once, slices
from rikugan.core.metrics import divergence
from rikugan.core.progress import stop_if_cancelled
from rikugan.engine.forward import Pass, Row
from rikugan.engine.planning import require_pass
from rikugan.engine.runs import Cancel
from rikugan.methods.pruning.quiz import Quiz
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.blockcalls import BlockCalls


class Stack:
    def __init__(self, binding: Binding, ids: Sequence[int], cancel: Cancel = None) -> None:
        shape = binding.shape
        what, streams = f"A window of {len(ids):,} tokens", 12 * shape.n_layers * shape.d_stream
        require_pass(binding, len(ids), what, "Use a shorter window.", logits=0.5, extra=streams)
        self._binding, self._ids, self._cancel = binding, torch.tensor(ids), cancel
        self._calls = BlockCalls(binding.parts)
        with binding.using(), self._calls.noting():
            Pass(binding, [Row(ids)], (), cancel=cancel).run()
        self.streams = [self._calls.inputs[layer] for layer in range(shape.n_layers + 1)]
        """[pos, d_model]: what each block receives in the whole model, and then the final norm."""

    def through(self, stream: Tensor, layers: Iterable[int]) -> Tensor:
        if (shape := self._binding.shape).lenders:
            raise UnsupportedModelError(
                f"{shape.name} can't be run without some layers: its last ones attend with earlier ones' K and V."
            )
        with self._binding.using():
            for layer in layers:
                stop_if_cancelled(self._cancel)
                stream = self._calls.call(layer, stream.to(self.streams[layer].device), torch.arange(len(self._ids)))
        return stream

    def log_probs(self, last: Tensor, quiz: Quiz) -> Tensor:
        """[answer, vocab]"""
        return torch.cat(self._in_pieces(last, quiz, lambda _, log_probs: log_probs))

    def losses(self, last: Tensor, quiz: Quiz, original: Tensor | None = None) -> Tensor:
        """Summed over the answers: the loss, and the KL from the `original` log-probabilities, or else 0."""

        def summed(rows: slice, log_probs: Tensor) -> Tensor:
            loss = -log_probs.gather(1, torch.tensor(quiz.answers[rows], device=log_probs.device)[:, None]).sum()
            kl = torch.zeros_like(loss) if original is None else divergence(original[rows], log_probs).sum()
            return torch.stack([loss, kl])

        return torch.stack(self._in_pieces(last, quiz, summed)).sum(0)

    def _in_pieces(self, last: Tensor, quiz: Quiz, reduce: Callable[[slice, Tensor], Tensor]) -> list[Tensor]:
        read = last[quiz.positions.start : quiz.positions.stop : quiz.positions.step]

        def work(positions: range) -> Tensor:
            rows = slice(positions.start, positions.stop)
            return reduce(rows, self._binding.decode(read[rows]).log_softmax(-1))

        step = rows_at_once(self._binding.shape.vocab_size, last.device)
        return list(halving(work, slices(range(len(read)), step)))
