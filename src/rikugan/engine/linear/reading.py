"""What a backward pass does at each site that it crosses: it reads the gradient, and may stop it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from rikugan.model import sites
from rikugan.model.sites import Site

Reduce = Callable[[Site, Tensor, Tensor], Tensor]
"""Is given a site, and its gradient and value [pos, ...] for one seed. It runs under `vmap`."""
Stops = Mapping[Site, Tensor | None]


class GradientReader:
    """The graph's nodes refer to it, so it must refer to none of them."""

    def __init__(self) -> None:
        self.begin((), {}, None, None, measuring=False)

    def begin(
        self, wanted: Collection[Site], stops: Stops, reduce: Reduce | None, scale: Tensor | None, *, measuring: bool
    ) -> None:
        """The seeds were multiplied by `scale`. With `measuring`, the stream is measured after each block."""
        self._wanted, self._stops, self._reduce, self._scale, self._measuring = wanted, stops, reduce, scale, measuring
        self.found: dict[Site, Tensor] = {}
        self.streams: dict[int, Tensor] = {}

    def crossing(self, site: Site, gradient: Tensor, value: Tensor) -> Tensor | None:
        """Both are [1, pos, ...]. It gives what goes on backwards."""
        if site in self._wanted:
            own = self._unscaled(gradient[0])
            self.found[site] = own if self._reduce is None else self._reduce(site, own, value[0])
        if self._measuring and site.kind == sites.RESID_POST:
            self.streams[site.layer or 0] = sum_and_size(self._unscaled(gradient), value)
        if site not in self._stops:
            return gradient
        return None if (cells := self._stops[site]) is None else gradient * ~cells.to(gradient.device)

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return gradient if self._scale is None else gradient.float() / self._scale.to(gradient.device)


def sum_and_size(gradient: Tensor, value: Tensor) -> Tensor:
    """Of gradient × value: its sum, and the root of its squares, with which rounding errors grow."""
    product = gradient.float() * value.float()
    return torch.stack([product.sum(), product.norm()])
