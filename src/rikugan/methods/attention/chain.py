"""Rows of a product of one length × length matrix a layer, found without that product or any of its factors.

A row of M_l ⋯ M_0 is a vector that starts at layer l and is multiplied by each earlier layer's matrix in turn, some
rows of it at a time. The maps up to every layer go through together. Only `matrix` takes a vector for each token.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from rikugan.core.errors import ArgumentError
from rikugan.core.memory import require_memory
from rikugan.methods.attention.base import Named, Question, lacking
from rikugan.methods.registry.options import OptionUse
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.indexing import IndexList, add_at, as_tensor, compact, take

LONGEST_MATRIX = 2048
"""For a longer input, a result has `matrix` only if that is asked for."""
FullOption = Annotated[
    bool, OptionUse.ADVANCED, Field(description=f"Keep `matrix` even for more than {LONGEST_MATRIX:,} tokens.")
]
Block = tuple[IndexList, IndexList, Tensor]
"""Some queries, some keys, and a layer's matrix there. It is zero at those queries' other keys."""


def broken_chain(binding: Binding, layers: Sequence[int]) -> str | None:
    """Why patterns can't be multiplied from the input up through `layers`."""
    if missing := lacking(binding.shape, range(max(layers) + 1), sites.PATTERN):
        first, reason = next(iter(missing.items()))
        advice = f"Stop before it with the layers 0 to {int(first) - 1}, or use" if first != "0" else "Use"
        advice += " grad_cam or attribution, which read one layer at a time."
        if not any(sites.PATTERN in layer.paths for layer in binding.shape.layers):
            advice = "Use Why, or patching."
        return (
            f"It multiplies the patterns of all layers from the first, and can't cross layer {first}. {reason} {advice}"
        )
    if beside := [layer for layer in range(max(layers) + 1) if binding.parts.blocks[layer].mixes_otherwise]:
        return (
            f"It takes the patterns for the only way between tokens, and layer {beside[0]} adds more than its "
            "attention. Use grad_cam or attribution, which read one layer at a time."
        )
    if len(layers) <= max(layers):
        raise ArgumentError(
            f"The layers {list(layers)} leave out layers that the tokens pass through on the way. "
            f"Give a prefix, such as all from 0 to {max(layers)}."
        )
    return None


def keeps_matrix(asked: Sequence[Question], full: bool, more_squares: int = 0) -> bool:
    """Whether results have `matrix`. They are refused if they wouldn't fit, with `more_squares` as large in each."""
    longest = max(len(question.prompt.ids) for question in asked)
    kept = full or longest <= LONGEST_MATRIX
    advice = "Use fewer tokens or inputs" + (", or turn the option full off." if full else ".")
    require_memory(8 * (kept + more_squares) * len(asked) * longest**2, "These maps", advice)
    return kept


class Chain:
    """With `residual`, each factor is I plus the matrix that is given, and the product is less I."""

    def __init__(self, n_layers: int, size: int, read: Sequence[int], n_rows: int, *, residual: bool) -> None:
        """A map is the sum of the rows `read`. The product's first `n_rows` rows are found too."""
        self._n_layers, self._waiting, self._read, self._residual = n_layers, n_layers, compact(read), residual
        self._size = (n_layers + n_rows, size)
        self._rows = self._gained = torch.empty(0)

    def step(self, blocks: Iterable[Block], device: torch.device) -> None:
        """Multiply by one layer's matrix. The last layer comes first."""
        if self._waiting == self._n_layers:
            self._rows = torch.zeros(self._size, device=device)
            self._rows[self._n_layers :].diagonal().fill_(1)
            self._gained = torch.zeros(self._size if self._residual else (), device=device)
        self._waiting -= 1
        rows, gained = self._rows.to(device), self._gained.to(device)
        rows[self._waiting].index_fill_(0, as_tensor(self._read, device), 1)
        given, product = (rows + gained)[self._waiting :], torch.zeros_like(rows)
        for queries, keys, block in blocks:
            add_at(product[self._waiting :], 1, keys, take(given, 1, queries) @ block.float())
        if self._residual:  # I is kept apart, so that small entries aren't rounded away
            self._rows, self._gained = rows, product.add_(gained)
        else:
            self._rows, self._gained = product, gained

    def maps(self, length: int) -> Named:
        """Over the first `length` keys, on the CPU."""
        rows = (self._gained if self._residual else self._rows)[:, :length].cpu()
        by_layer, matrix = rows[: self._n_layers], rows[self._n_layers :]
        named: Named = {"map": (by_layer[-1], ("key",)), "by_layer": (by_layer, ("layer", "key"))}
        return named | ({"matrix": (matrix, ("query", "key"))} if len(matrix) else {})
