"""One window's run, from which any choice of the blocks can be run again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rikugan.core.memory import require_memory
from rikugan.core.progress import stop_if_cancelled
from rikugan.engine.forward import Pass, Row
from rikugan.engine.runs import Cancel
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.blockcalls import BlockCalls


class Stack:
    def __init__(self, binding: Binding, ids: Sequence[int], cancel: Cancel = None) -> None:
        shape = binding.shape
        size = len(ids) * (12 * shape.n_layers * shape.d_model + 16 * shape.vocab_size)
        require_memory(size, f"A window of {len(ids):,} tokens", "Use a shorter window.")
        self._binding, self._ids, self._cancel = binding, torch.tensor(ids), cancel
        self._calls = BlockCalls(binding.parts, local=False)
        with binding.using(), self._calls.noting():
            Pass(binding, [Row(ids)], (), cancel=cancel).run()
        self.streams = [self._calls.inputs[layer] for layer in range(shape.n_layers + 1)]
        """[pos, d_model]: what each block receives in the whole model, and then the final norm."""

    def through(self, stream: Tensor, layers: Iterable[int]) -> Tensor:
        with self._binding.using():
            for layer in layers:
                stop_if_cancelled(self._cancel)
                stream = self._calls.call(layer, stream.to(self.streams[layer].device), torch.arange(len(self._ids)))
        return stream

    def log_probs(self, last: Tensor) -> Tensor:
        """[pos − 1, vocab], at each position that has a next token."""
        return self._binding.decode(last[:-1]).log_softmax(-1)

    def loss(self, log_probs: Tensor) -> Tensor:
        """Summed over the next tokens."""
        return -log_probs.gather(1, self._ids[1:, None].to(log_probs.device)).sum()
