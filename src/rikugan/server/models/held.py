"""One model that the server holds, with what belongs to it alone."""

from __future__ import annotations

from dataclasses import dataclass

from rikugan.api import Prober
from rikugan.server.chat.lenses import LensService
from rikugan.server.features.service import Indexes
from rikugan.server.prune.service import Pruner


@dataclass(frozen=True)
class HeldModel:
    handle: str
    """The model's fingerprint, so it is the same after a restart."""
    prober: Prober
    lenses: LensService
    pruner: Pruner
    indexes: Indexes
