"""The facade: `load` a model, or wrap one in a `Prober`, and everything else is a method."""

from rikugan.api.diffing import diff
from rikugan.api.facade import Prober
from rikugan.api.loading import estimate, load

__all__ = ["Prober", "diff", "estimate", "load"]
