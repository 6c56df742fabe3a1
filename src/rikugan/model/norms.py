"""A norm with its scale frozen at an observed input, which makes it linear: y = gain ⊙ (x − mean x) / scale.

Gain, centring and scale are measured by calling the module, so LayerNorm, RMSNorm and their variants need no cases.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rikugan.model.binding.binding import Binding
from rikugan.model.placement import execution_device
from rikugan.model.specs.parts import Part
from rikugan.model.streams.chains import StreamBlend

_GATES = (torch.sigmoid, torch.Tensor.sigmoid, torch.rsqrt, torch.Tensor.rsqrt)
_LARGE = 64.0  # makes the norm's epsilon negligible, and is exact in every precision


@dataclass(frozen=True)
class FrozenNorm:
    gain: Tensor
    """Already divided by the observed scale."""
    centres: bool
    n_streams: int = 1
    """With several, the gain is as wide as they all are, and their products with it are summed."""

    def __call__(self, x: Tensor) -> Tensor:
        """What x [..., d_model], as one part of the observed input, adds to the output."""
        found = self.gain * (x - x.mean(-1, keepdim=True) if self.centres else x)
        return found if self.n_streams == 1 else found.unflatten(-1, (self.n_streams, -1)).sum(-2)

    def pull_back(self, direction: Tensor) -> Tensor:
        """The transpose: x · pull_back(d) = self(x) · d."""
        scaled = self.gain * (direction if self.n_streams == 1 else direction.tile(self.n_streams))
        return scaled - scaled.mean(-1, keepdim=True) if self.centres else scaled


def freeze(binding: Binding, norm: Part | None, observed: Tensor) -> FrozenNorm:
    """`observed` [..., d_model] is the real input, and the gain is kept like it. With no norm, the identity."""
    ones = torch.ones(observed.shape[-1], device=observed.device)
    if norm is None:
        return FrozenNorm(ones, centres=False)
    if isinstance(norm.module, StreamBlend):
        return _frozen_blend(binding, norm.path, norm.module, observed)
    signs = ones.clone()
    signs[::2] = -1
    probes = torch.cat([torch.stack([ones * 0, ones * _LARGE, signs * _LARGE]), observed.reshape(-1, len(ones))])
    outputs = binding.call(norm, probes.to(binding.dtype)).float()
    (bias, of_ones, of_signs), of_observed = outputs[:3], outputs[3:].view_as(observed)
    centres = bool((of_ones - bias).norm() < 0.01 * (of_signs - bias).norm())
    unscaled = FrozenNorm((of_signs - bias) / (signs - signs.mean() * centres), centres)
    ratio = (of_observed - bias).norm(dim=-1) / unscaled(observed).norm(dim=-1).clamp(min=1e-30)
    return FrozenNorm(unscaled.gain * ratio[..., None], centres)


class _GatesHeld(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **kwargs or {})
        return found.detach() if func in _GATES else found


def _frozen_blend(binding: Binding, path: str, blend: StreamBlend, observed: Tensor) -> FrozenNorm:
    """With its gates held, a hyper-connection takes a multiple of each cell of each stream: that is its gradient."""
    with binding.using(grad=True), _GatesHeld():
        streams = observed.detach().reshape(1, -1, observed.shape[-1]).to(execution_device(blend), binding.dtype)
        streams = streams.clone().requires_grad_()
        read = blend.mixed(streams).read
        gain = torch.autograd.grad(read.sum(), streams)[0].view_as(observed).to(observed)
    if blend.last is not blend.first:
        read = read.detach().reshape(*observed.shape[:-1], -1).to(observed)
        gain = gain * freeze(binding, Part(path, blend.last), read).gain.tile(blend.n_streams)
    return FrozenNorm(gain, centres=False, n_streams=blend.n_streams)
