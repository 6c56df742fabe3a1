"""What a backward pass does at each site that it crosses: it reads the gradient, and may stop it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rikugan.model import sites
from rikugan.model.sites import Site

Reduce = Callable[[Site, Tensor, Tensor], Tensor]
"""Is given a site, and its gradient and value [pos, ...] for one seed. It runs under `vmap`."""
Stops = Mapping[Site, Tensor | None]
Detours = Mapping[Site, tuple[Site, Callable[[Tensor], Tensor]]]


@dataclass(frozen=True)
class PullOptions:
    """As `LinearPass.pull` takes them."""

    wanted: Sequence[Site] = ()
    stops: Stops = field(default_factory=dict)
    detours: Detours = field(default_factory=dict)
    reduce: Reduce | None = None
    check: bool = False


class GradientReader:
    """The graph's nodes refer to it, so it must refer to none of them."""

    def __init__(self) -> None:
        self.begin(PullOptions())

    def begin(self, options: PullOptions, scale: Tensor | None = None) -> None:
        """The seeds were multiplied by `scale`."""
        self._options, self._wanted, self._scale = options, {*options.wanted}, scale
        self._joining: dict[Site, list[Tensor]] = {}
        self.found: dict[Site, Tensor] = {}
        self.streams: dict[int, Tensor] = {}
        """For a check: `sum_and_size` of the stream after each block."""

    def crossing(self, site: Site, gradient: Tensor, value: Tensor) -> Tensor | None:
        """Both are [1, pos, ...]. It gives what goes on backwards."""
        options, passing = self._options, gradient
        if site in self._wanted:
            own = self._unscaled(gradient[0])
            self.found[site] = own if options.reduce is None else options.reduce(site, own, value[0])
        if options.check and site.kind == sites.RESID_POST:
            self.streams[site.layer or 0] = sum_and_size(self._unscaled(gradient), value)
        if site in options.detours:
            earlier, through = options.detours[site]
            self._joining.setdefault(earlier, []).append(through(gradient).to(gradient.dtype))
        joining = self.joining(site)
        if site in options.stops:
            if (cells := options.stops[site]) is None:
                return joining
            passing = gradient * ~cells.to(gradient.device)
        return passing if joining is None else passing + joining.to(gradient.device)

    def joining(self, site: Site) -> Tensor | None:
        """What detours bring to this site."""
        brought = self._joining.pop(site, None)
        return None if brought is None else sum(brought[1:], brought[0])

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return gradient if self._scale is None else gradient.float() / self._scale.to(gradient.device)


def sum_and_size(gradient: Tensor, value: Tensor) -> Tensor:
    """Of gradient × value: its sum, and the root of its squares, with which rounding errors grow."""
    product = gradient.float() * value.float()
    return torch.stack([product.sum(), product.norm()])
