"""A norm with its scale frozen at an observed input, which makes it linear: y = gain ⊙ (x − mean x) / scale.

Gain, centring and scale are measured by calling the module, so LayerNorm, RMSNorm and their variants need no cases.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rikugan.model.binding.binding import Binding
from rikugan.model.specs.parts import Part

_LARGE = 64.0  # makes the norm's epsilon negligible, and is exact in every precision


@dataclass(frozen=True)
class FrozenNorm:
    gain: Tensor
    """Already divided by the observed scale."""
    centres: bool

    def __call__(self, x: Tensor) -> Tensor:
        """What x [..., d_model], as one part of the observed input, adds to the output."""
        return self.gain * (x - x.mean(-1, keepdim=True) if self.centres else x)

    def pull_back(self, direction: Tensor) -> Tensor:
        """The transpose: x · pull_back(d) = self(x) · d."""
        scaled = self.gain * direction
        return scaled - scaled.mean(-1, keepdim=True) if self.centres else scaled


def freeze(binding: Binding, norm: Part | None, observed: Tensor) -> FrozenNorm:
    """`observed` [..., d_model] is the real input, and the gain is kept like it. With no norm, the identity."""
    ones = torch.ones(observed.shape[-1], device=observed.device)
    if norm is None:
        return FrozenNorm(ones, centres=False)
    signs = ones.clone()
    signs[::2] = -1
    probes = torch.cat([torch.stack([ones * 0, ones * _LARGE, signs * _LARGE]), observed.reshape(-1, len(ones))])
    outputs = binding.call(norm, probes.to(binding.dtype)).float()
    (bias, of_ones, of_signs), of_observed = outputs[:3], outputs[3:].view_as(observed)
    centres = bool((of_ones - bias).norm() < 0.01 * (of_signs - bias).norm())
    unscaled = FrozenNorm((of_signs - bias) / (signs - signs.mean() * centres), centres)
    ratio = (of_observed - bias).norm(dim=-1) / unscaled(observed).norm(dim=-1).clamp(min=1e-30)
    return FrozenNorm(unscaled.gain * ratio[..., None], centres)
