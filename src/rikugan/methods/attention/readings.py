"""The part of `p.attention` that only observes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rikugan.prober import Prober


class AttentionReadings:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
