"""Attention with its pattern held: the model's own kernel forwards, and the pattern's transpose backwards.

The pattern is computed again from Q and K, a piece at a time and once for all seeds. So it is never kept, any kernel
will do, and neither Q nor K gets a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rikugan.engine.edits.attending import Operands
from rikugan.engine.linear.nodes import for_all_seeds
from rikugan.model.attention import widened
from rikugan.model.shape import LayerShape
from rikugan.model.squares import Rewrite, Square


@dataclass(frozen=True, eq=False)
class HeldPattern:
    layer: LayerShape
    operands: Operands
    rewrites: Sequence[Rewrite]
    """The edits of this layer's scores and pattern."""
    whole: bool
    """Whether all of the pattern is known to fit in one piece."""

    def pull(self, gradient: Tensor) -> Tensor:
        """The gradient of the kernel's output [1, query, head, d] -> that of V [1, key head, key, d]."""
        return for_all_seeds(self._of_values, gradient)

    def _of_values(self, gradients: Tensor) -> Tensor:
        n_seeds, (n_groups, n_keys, width) = len(gradients), self.operands.value.shape
        by_head = gradients[:, 0].permute(2, 1, 0, 3).flatten(2)  # [head, query, seed × d]

        def mixed(piece: Square) -> Tensor:
            pattern = piece.stages(self.rewrites).pattern.reshape(n_groups, -1, len(piece.keys))
            rows = widened(by_head.narrow(1, piece.queries[0], len(piece.queries)))
            return pattern.mT @ rows.reshape(n_groups, -1, rows.shape[2])

        square = self.operands.square(self.layer)
        if self.whole:
            total = mixed(square)
        else:
            total = widened(by_head.new_zeros(n_groups, n_keys, n_seeds * width))
            for piece, found in square.pieces(mixed):
                total.narrow(1, piece.keys.start, len(piece.keys)).add_(found)
        return total.to(gradients.dtype).unflatten(2, (n_seeds, width)).permute(2, 0, 1, 3)[:, None]
