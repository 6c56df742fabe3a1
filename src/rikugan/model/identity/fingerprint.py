"""A model's identity as plain data, which files keep, and the rule for when two are the same model."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import transformers

from rikugan.model.identity.digests import Digests, combined
from rikugan.model.precision import HALVES


@dataclass(frozen=True)
class Identity:
    weights: dict[str, str]
    """One digest of all weights in order: under "exact" as they are, and under each half precision as rounded to it."""
    config: dict[str, str]
    modules: str
    """A digest of the modules' classes and settings."""
    library: str
    """The release of transformers. Another one may add config fields, and rename or reorder a model's parts."""
    checkpoint: str | None
    """The files that `rk.load` read, for as long as the model is unchanged."""
    sampled: str | None
    """The fingerprint that files of format version 1 carry. None if it is known to miss a change to this model."""

    @classmethod
    def of(cls, weights: Sequence[Digests], sampled: str, config: dict[str, str], settings: Sequence[str]) -> Identity:
        forms = {form: combined(getattr(each, form) for each in weights) for form in ("exact", *HALVES)}
        return cls(forms, config, combined(map(str.encode, settings)), transformers.__version__, None, sampled)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | None) -> Identity | None:
        return None if data is None else cls(**data)

    @cached_property
    def fingerprint(self) -> str:
        """A short name for exactly this model in this precision."""
        return combined([json.dumps([self.weights["exact"], self.config, self.modules], sort_keys=True).encode()])[:16]

    def difference(self, other: Identity, precisions: tuple[str, str]) -> str | None:
        """What the other model has that is different, or None if both are one checkpoint in any precision."""
        same_precision, same_library = precisions[0] == precisions[1], self.library == other.library
        if (
            self.checkpoint is not None
            and self.checkpoint == other.checkpoint
            and not (same_precision and same_library)
        ):
            return None
        if not self._has_weights_of(other, precisions):
            return "other weights"
        names = self.config.keys() | other.config.keys() if same_library else self.config.keys() & other.config.keys()
        if differing := sorted(name for name in names if self.config.get(name) != other.config.get(name)):
            return f"another {differing[0]} in its config"
        return "other modules or adapters" if same_library and self.modules != other.modules else None

    def _has_weights_of(self, other: Identity, precisions: tuple[str, str]) -> bool:
        agree = {form for form, digest in self.weights.items() if other.weights[form] == digest}
        if precisions[0] == precisions[1]:
            return "exact" in agree
        halves = set(precisions) & set(HALVES)
        return bool(halves & agree) if halves else set(HALVES) <= agree


def sampled_fingerprint(samples: Sequence[bytes]) -> str:
    """As format version 1 defines it: blind to the weights' order, to the values between samples, and to the config."""
    return hashlib.sha256(b"".join(sorted({hashlib.sha256(sample).digest() for sample in samples}))).hexdigest()[:16]
