"""Which model something was made on."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rikugan.core.errors import OtherModelError, RikuganWarning
from rikugan.model.identity.fingerprint import Identity

if TYPE_CHECKING:
    from rikugan.model.shape import ModelShape


@dataclass(frozen=True)
class ModelStamp:
    name: str
    revision: str | None
    fingerprint: str
    dtype: str
    identity: Identity | None = None
    """None in a file of format version 1, whose fingerprint only samples the weights."""
    outputs: list[float] | None = field(default=None, compare=False)
    """For work that can be resumed: see `jobs/resuming.py`."""

    def __post_init__(self) -> None:
        if isinstance(self.identity, Mapping):
            self.__dict__["identity"] = Identity.from_dict(self.identity)

    @classmethod
    def of(cls, shape: ModelShape) -> ModelStamp:
        return cls(shape.name, shape.revision, shape.fingerprint, shape.dtype, shape.identity)

    def difference(self, shape: ModelShape) -> str | None:
        """What that model has that is different, or None. One checkpoint is the same model in any precision."""
        if self.identity is not None and shape.identity is not None:
            return self.identity.difference(shape.identity, (self.dtype, shape.dtype))
        ours = self.identity.sampled if self.identity else self.fingerprint
        theirs = shape.identity.sampled if shape.identity else shape.fingerprint
        return None if ours == theirs or (self.dtype != shape.dtype and self._has_commit_of(shape)) else "other weights"

    def matches(self, shape: ModelShape) -> bool:
        return self.difference(shape) is None

    def doubt(self, shape: ModelShape, what: str) -> str | None:
        """What to tell the user if the match rests only on a sample of the weights."""
        if self.identity is not None or self._has_commit_of(shape):
            return None
        return (
            f"This {what} has format version 1, which knows {self.name} only by a sample of its weights. It is right "
            f"only if that model has not been changed since. To be sure, make the {what} again."
        )

    def require_same(self, shape: ModelShape, what: str = "lens", advice: str = "") -> None:
        if difference := self.difference(shape):
            raise OtherModelError(
                f"This {what} was fitted on {self.name} (revision {self.revision or 'unknown'}), and {shape.name} has "
                f"{difference}: the model has changed since, or is another. "
                + (advice or f"Load that model, or make a new {what}.")
            )
        if doubt := self.doubt(shape, what):
            warnings.warn(doubt, RikuganWarning, stacklevel=3)

    def _has_commit_of(self, shape: ModelShape) -> bool:
        """Whether that model is, unchanged, the hub's commit that this one names."""
        loaded = shape.identity.checkpoint if shape.identity else shape.revision
        return self.revision is not None and self.revision == loaded
