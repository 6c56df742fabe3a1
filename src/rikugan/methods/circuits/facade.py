"""The part of `p.causal` that finds circuits."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rikugan.prober import Prober


class CircuitMethods:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
