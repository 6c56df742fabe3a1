"""How far the pruned model is from the whole one: in its predictions, and in its stream after each trained block.

The KL is what matters, but a token's gradient of it points in few directions. The streams' difference says something
about every direction at every layer, so with it the first tokens teach more.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.core.memory import slices
from rikugan.core.metrics import divergence
from rikugan.engine import planning
from rikugan.engine.passes.differentiable import forward
from rikugan.engine.runs import Cancel
from rikugan.methods.layers import stream_site
from rikugan.methods.pruning.distilling.reading import Windows
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.low_rank import LowRank

_EVERYWHERE = slice(0, None)
_LEAST_VARIANCE = 0.1
"""Of a dimension, as a share of the mean."""


@dataclass(frozen=True)
class Imitation:
    whole: Binding
    pruned: Binding
    change: LowRank
    matched: dict[int, int]
    """For each trained block of the pruned model, the block of the whole one whose output it should give."""
    cancel: Cancel

    def losses(self, windows: Windows, stream_weight: float = 0) -> Iterator[Tensor]:
        """A term for each batch. It is summed over tokens, since a mean's gradients would vanish in float16."""
        for batch in self._batches(windows):
            wanted, found, streams = self._both(batch, self.matched if stream_weight else {})
            errors = [_stream_error(*pair).to(found.device) for pair in streams]
            yield divergence(wanted, found).sum() + stream_weight * sum(errors) / max(1, len(errors))

    def measure(self, windows: Windows) -> dict[str, float]:
        """The mean KL from the whole model, and both models' perplexities, over every next token."""
        sums = []
        for batch in self._batches(windows):
            wanted, found, _ = self._both(batch, {})
            following = torch.tensor([token for window in batch for token in (*window[1:], -1)], device=found.device)
            losses = (-x.gather(1, following.clamp_min(0)[:, None])[:, 0] for x in (found, wanted))
            sums.append((torch.stack([divergence(wanted, found), *losses]) * (following >= 0)).sum(1))
        kl, after, before = (torch.stack(sums).sum(0).cpu().double() / sum(len(x) - 1 for x in windows)).unbind()
        return {"kl": float(kl), "perplexity": float(after.exp()), "original_perplexity": float(before.exp())}

    def _batches(self, windows: Windows) -> Iterator[Windows]:
        """The whole model's logits and streams are held beside the pruned model's graph."""
        streams = planning.site_bytes(self.pruned, map(stream_site, self.matched))
        extra = {device: 8 * size for device, size in streams.items()}
        rows = planning.rows_per_pass(self.pruned, max(map(len, windows)), graph=True, logits=2, extra=extra)
        return slices(windows, math.ceil(len(windows) / math.ceil(len(windows) / rows)))

    def _both(self, batch: Windows, layers: dict[int, int]) -> tuple[Tensor, Tensor, Sequence[tuple[Tensor, Tensor]]]:
        """Log-probabilities [token, vocab] and pairs of streams [token, width], the whole model's first."""
        prompts = [Encoded(tuple(window)) for window in batch]
        ours, theirs = [*map(stream_site, layers)], [*map(stream_site, layers.values())]
        with torch.no_grad():
            whole = forward(self.whole, prompts, None, theirs, _EVERYWHERE, None, self.cancel)
        pruned = forward(self.pruned, prompts, None, ours, _EVERYWHERE, self.change, self.cancel)
        tokens = whole.mask.flatten().nonzero()[:, 0]

        def unpadded(stream: Tensor) -> Tensor:
            return stream.flatten(0, 1).flatten(1).index_select(0, tokens.to(stream.device)).float()

        streams = [(unpadded(whole[a.name]), unpadded(pruned[b.name])) for a, b in zip(theirs, ours, strict=True)]
        return whole.logits.log_softmax(-1), pruned.logits.log_softmax(-1), streams


def _stream_error(wanted: Tensor, found: Tensor) -> Tensor:
    """The squared error, summed over tokens. Each token and dimension counts alike, so a sink doesn't sway it."""
    wanted = wanted.to(found.device)
    size = wanted.square().mean(-1, keepdim=True).sqrt() + 1e-12
    variance = (wanted / size).var(0, correction=0)
    return (((found - wanted) / size).square() / (variance + _LEAST_VARIANCE * variance.mean() + 1e-3)).mean(-1).sum()
