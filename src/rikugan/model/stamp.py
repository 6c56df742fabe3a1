"""Which model something was fitted on."""

from __future__ import annotations

from dataclasses import dataclass

from rikugan.core.errors import ArgumentError
from rikugan.model.shape import ModelShape


@dataclass(frozen=True)
class ModelStamp:
    name: str
    revision: str | None
    fingerprint: str
    dtype: str

    @classmethod
    def of(cls, shape: ModelShape) -> ModelStamp:
        return cls(shape.name, shape.revision, shape.fingerprint, shape.dtype)

    def matches(self, shape: ModelShape) -> bool:
        """It stands for its checkpoint in any precision. float16 changes the fingerprint, but not the hub's commit."""
        same_commit = self.revision is not None and self.revision == shape.revision
        return self.fingerprint == shape.fingerprint or (same_commit and self.dtype != shape.dtype)

    def require_same(self, shape: ModelShape, what: str = "lens") -> None:
        if not self.matches(shape):
            raise ArgumentError(
                f"This {what} was fitted on {self.name} (revision {self.revision or 'unknown'}), and the weights of "
                f"{shape.name} (revision {shape.revision or 'unknown'}) are others. "
                f"Load that model, or make a new {what}."
            )
