"""What a model does to its logits after the unembedding: perhaps a factor, perhaps a soft cap.

A config can name a cap that the model never applies, so the settings only suggest candidates. The one that is kept
reproduces the model's own output on a probe that is large enough for a cap to bite.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError


@dataclass(frozen=True)
class Readout:
    times: float = 1.0
    over: float = 1.0
    cap: float | None = None
    divides_first: bool = False
    """Whether the model divides the unembedding's input by `over`, which is the same but for rounding."""

    def __call__(self, raw: Tensor) -> Tensor:
        logits = self.uncapped(raw)
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def through(self, unembed: Callable[[Tensor], Tensor], normalized: Tensor) -> Tensor:
        """The logits, rounded as the model rounds them."""
        if self.divides_first:
            return replace(self, over=1.0)(unembed(normalized / self.over))
        return self(unembed(normalized))

    def uncapped(self, raw: Tensor) -> Tensor:
        return raw if self.times == self.over == 1 else raw * self.times / self.over


def probe_like(raw: Tensor) -> Tensor:
    return torch.linspace(-60, 60, raw.shape[-1]).to(raw).expand_as(raw).clone()


def with_divisor(readout: Readout, config: Any, normalized: Tensor, given: Tensor) -> Readout:
    """`given` is what an unembedding with no bias received when the final norm gave `normalized`."""
    normalized, given = (x.reshape(-1, x.shape[-1])[-1].to(given) for x in (normalized, given))
    if readout.over != 1 or torch.equal(normalized, given):
        return readout
    numbers = (value for value in config.to_dict().values() if type(value) in (int, float) and value > 0)
    divisor = next((number for number in numbers if torch.equal(normalized / number, given)), None)
    if divisor is None and type(named := getattr(config, "logits_scaling", None)) is float:  # which may be computed
        divisor = named if torch.equal(normalized / named, given) else None
    return readout if divisor is None else replace(readout, over=divisor, divides_first=True)


def find_readout(config: Any, probe: Tensor, logits: Tensor) -> Readout:
    """`logits` is what the model returned when its unembedding gave `probe`."""
    settings = {name: value for name, value in config.to_dict().items() if type(value) in (int, float) and value > 0}
    caps = [value for name, value in settings.items() if re.search("soft_?cap", name)]
    factors = [value for name, value in settings.items() if re.search("logit|lm_head|output_mult", name)]
    scalings = [(1.0, 1.0), *((factor, 1.0) for factor in factors), *((1.0, factor) for factor in factors)]
    for (times, over), cap in product(scalings, [None, *caps]):
        found = Readout(times, over, cap)(probe).flatten().float().cpu()
        slack = 4 * torch.finfo(probe.dtype).eps
        if found.numel() == logits.numel() and torch.allclose(found, logits.flatten().float().cpu(), slack, slack):
            return Readout(times, over, cap)
    raise UnsupportedModelError(
        "The model changes its logits after the unembedding in a way that Rikugan can't repeat."
    )
