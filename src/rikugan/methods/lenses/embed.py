"""The embedding lens: the cosine of the stream with every input embedding. It needs no readout, so it suits the
tokens of an image, which predict nothing. Several streams each begin as the embedding, so their sum is read."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import rows_at_once, slices
from rikugan.methods.lenses.base import Lens
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.labels import Vocabulary


class EmbedLens(Lens):
    """Made by `p.lens.embed`. It reads a stream as the nearest input embeddings."""

    kind = "embed"
    quantity = "cosines"
    predicts = False

    @classmethod
    def unavailable(cls, binding: Binding) -> str | None:
        if binding.stacks is not None and binding.stacks.embeds_apart:
            return "its encoder and its decoder each have embeddings of their own, and this lens reads one table"
        return None if binding.traits.reads_text and binding.parts.embed else "it has no embeddings of words"

    @property
    def _words(self) -> tuple[Vocabulary, int]:
        return self.prober.binding.vocabulary.tokens, self.prober.shape.n_tokens

    def scores(self, stream: Tensor, layers: Sequence[int]) -> Tensor:
        binding, shape, embed = self.prober.binding, self.prober.shape, self.prober.binding.parts.embed
        assert embed is not None
        summed = stream.to(binding.device).float().unflatten(-1, (shape.n_streams, -1)).sum(-2)
        units, cosines = normalize(summed, dim=-1), []
        for ids in slices(torch.arange(shape.n_tokens, device=units.device), rows_at_once(shape.d_model, units.device)):
            table = binding.call(embed, ids)
            if table.shape[1] != shape.d_model:
                raise UnsupportedModelError(
                    f"{shape.name}'s embeddings are narrower than its stream. Use the logit lens."
                )
            cosines.append(units @ normalize(table.float(), dim=-1).T)
        return torch.cat(cosines, -1)
