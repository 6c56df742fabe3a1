"""The embedding lens: the cosine of the stream with every input embedding. It needs no readout, so it suits the
tokens of an image, which predict nothing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import require_memory
from rikugan.methods.lenses.base import Lens


class EmbedLens(Lens):
    """Made by `p.lens.embed`. It reads a stream as the nearest input embeddings."""

    kind = "embed"
    quantity = "cosines"

    def scores(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        if (table := self._from_weights) is None:
            table = self._from_weights = self._table()
        return normalize(stream.float(), dim=-1) @ table.T

    def _table(self) -> Tensor:
        binding, shape = self.prober.binding, self.prober.shape
        if binding.classifies or binding.parts.embed is None:
            raise UnsupportedModelError(f"{shape.name} has no embeddings of words. Use the logit lens.")
        require_memory(8 * shape.vocab_size * shape.d_model, "A copy of the embeddings", "Use the logit lens.")
        table = binding.call(binding.parts.embed, torch.arange(shape.vocab_size))
        if table.shape[1] != shape.d_model:
            raise UnsupportedModelError(f"{shape.name}'s embeddings are narrower than its stream. Use the logit lens.")
        return normalize(table.float(), dim=-1)
