"""That the graph leaves nothing out, shown once for each model on a few tokens.

Forwards, the sources' differences between two runs must sum to the difference of the last stream. Backwards, the
inputs' gradients must sum to the embedding's, which fails if anything else reads the stream.
"""

from __future__ import annotations

from weakref import WeakSet

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.engine.runs import Cancel
from rikugan.methods.circuits.passes import EMBEDDING, FINAL, Differentiating, Tracing, differences
from rikugan.methods.circuits.wiring import Wiring
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.binding.feed import Feed
from rikugan.model.inputs.prompts import Encoded

_TOLERANCE = {"float16": 3e-2, "bfloat16": 2e-1}
_proved: WeakSet[Binding] = WeakSet()


def prove(wiring: Wiring, prompt: Encoded, cancel: Cancel) -> None:
    """A classifier, which reads no tokens, is shown the prompt's image."""
    binding = wiring.binding
    if binding in _proved:
        return
    feed = (
        Feed(torch.tensor([prompt.ids]), media=prompt.media)
        if not binding.traits.reads_text
        else Feed(torch.tensor([[3, 4, 5]]))
    )
    with binding.using():
        plain = Tracing(wiring, cancel).run(feed)
        moved = Differentiating(wiring, cancel, plain[EMBEDDING].roll(1, -1))
        with binding.using(grad=True):
            final = moved.run(feed, grad=True)[FINAL]
            score = (final * torch.linspace(-1, 1, final.shape[-1]).to(final)).sum()
        total = torch.stack([widened(each).sum(0).cpu() for _, each in moved.gradients(score)]).sum(0)
        written = differences(wiring, moved.trace, plain).sum(1)
    for found, expected, claim in (
        (written, widened(final.detach()) - plain[FINAL], "its heads and MLPs are not all that writes to the stream"),
        (total, moved.at_embedding, "its Q, K, V and MLP inputs are not all that reads the stream"),
    ):
        if not (error := _relative_error(found, expected)) <= _TOLERANCE.get(binding.rounding, 1e-3):
            raise UnsupportedModelError(
                f"Circuits can't be found in {binding.shape.name}: {claim} (relative error {error:.2g} in "
                f"{binding.shape.dtype}). Activation patching makes no such assumption."
            )
    _proved.add(binding)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.cpu().double(), expected.cpu().double()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max())
