"""Several of a model's modules that do the job of one part. A chain is no module of the model, which never calls it.

So a hook on a part's input goes on its `first` module, and one on its output on its `last`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from rikugan.model.adapted.effective import innermost, widths
from rikugan.model.weights import parameter

Link = tuple[str, nn.Module]
"""A module with its path."""


class ModuleChain(nn.Module):
    def __init__(self, first: Link, last: Link) -> None:
        super().__init__()
        self.links = (first, last)
        self.first, self.last = first[1], last[1]


def first_of(module: nn.Module) -> nn.Module:
    return module.first if isinstance(module, ModuleChain) else module


def last_of(module: nn.Module) -> nn.Module:
    return module.last if isinstance(module, ModuleChain) else module


class Mixed(NamedTuple):
    """What a hyper-connection makes of the streams."""

    read: Tensor
    """[..., d_model]: their blend, for the sublayer."""
    shares: Tensor | None
    """[..., stream]: the factor with which each stream gets the sublayer's output."""
    exchange: Tensor | None
    """[..., from, to]: how the streams pass into each other. None if each just goes on."""


class StreamBlend(ModuleChain):
    """A hyper-connection and any norm after it, in a norm's place: [batch, pos, streams × d_model] -> d_model."""

    def __init__(self, mixer: Link, norm: Link | None, n_streams: int, *, stacked: bool) -> None:
        """`stacked` says that the model gives its streams an axis of their own."""
        super().__init__(mixer, mixer if norm is None else norm)
        self.n_streams, self._stacked = n_streams, stacked

    def mixed(self, streams: Tensor) -> Mixed:
        """Families order a hyper-connection's outputs differently, so they are told apart by their shapes."""
        n, given = self.n_streams, streams.contiguous()
        found: Any = self.first(given.unflatten(-1, (n, -1)) if self._stacked else given)
        by_shape = {tuple(x.shape[2:]): x for x in (found if isinstance(found, tuple) else (found,))}
        return Mixed(by_shape[streams.shape[-1] // n,], by_shape.get((n,)), by_shape.get((n, n)))

    def forward(self, streams: Tensor) -> Tensor:
        read = self.mixed(streams).read
        return read if self.last is self.first else self.last(read)


class CellGain(ModuleChain):
    """A block's own vector that multiplies a sublayer's output, in the place of a norm on that output.

    The product goes through `last`, and so does the other sublayer's: it is this one's if `first` has just run.
    """

    def __init__(self, sublayer: Link, into: Link, block: nn.Module, name: str) -> None:
        super().__init__(sublayer, into)
        vars(self)["_block"], self._name = block, name

    def forward(self, output: Tensor) -> Tensor:
        return output * parameter(vars(self)["_block"], self._name).to(output)


class AveragedHeads(ModuleChain):
    """Two classifiers, each of one half of the input, and the mean of their logits."""

    def __init__(self, first: Link, last: Link) -> None:
        super().__init__(first, last)
        each, self.out_features = widths(self.first) or (0, 0)
        self.in_features = 2 * each

    def forward(self, both: Tensor) -> Tensor:
        one, other = both.chunk(2, -1)
        found: Tensor = (self.first(one) + self.last(other).to(both.device)) / 2
        return found


class GroupedOutput(ModuleChain):
    """Attention's output in two steps: each group of heads to a few dimensions, and all of those to the stream."""

    def __init__(self, groups: Link, projection: Link) -> None:
        super().__init__(groups, projection)
        first: Any = innermost(self.first)
        self._n_groups = first.n_groups
        self.in_features, self.out_features = first.n_groups * first.in_features, innermost(self.last).out_features

    def forward(self, z: Tensor) -> Tensor:
        found: Tensor = self.last(self.first(z.unflatten(-1, (self._n_groups, -1))).flatten(-2))
        return found
