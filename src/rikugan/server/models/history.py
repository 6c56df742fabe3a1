"""How each model was loaded. It is kept in the store, so that scripts and reloads give that model after a restart."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import xxhash
from pydantic import BaseModel, ValidationError

from rikugan.api import Prober
from rikugan.core.errors import FileError
from rikugan.model.loading import heads, origin
from rikugan.model.loading.options import LoadOptions
from rikugan.model.shape import ModelShape
from rikugan.server.diff.messages import Derivation
from rikugan.store.artifacts import LOADS, Store


class PastLoad(BaseModel):
    name: str
    revision: str | None
    """The hub's commit."""
    label: str | None
    """The branch or tag that it was asked for by."""
    dtype: str
    arguments: dict[str, Any]
    """The rest of what `rk.load` needs."""
    derived: Derivation | None = None
    """For one that was not loaded, but made from another."""

    def is_of_same_files(self, other: PastLoad | None) -> bool:
        """Whether the two differ in nothing but their zero-shot labels."""
        own, theirs = (
            x and x.model_copy(update={"arguments": x.arguments | {"zero_shot": None}}) for x in (self, other)
        )
        return own == theirs

    @property
    def words(self) -> list[str] | None:
        """Its name and options on a command line. None for a quantisation that only Python can spell."""
        given = dict(self.arguments)
        if not isinstance(quantize := given.pop("quantization_config", None), str | None):
            return None
        return [self.name, *LoadOptions(revision=self.revision, dtype=self.dtype, quantize=quantize, **given).flags]


class LoadHistory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._own: dict[str, PastLoad] = {}
        """By handle, oldest first. It serves also where the store can't be written."""

    def note(self, prober: Prober, label: str | None) -> None:
        shape, source = prober.shape, origin.origin_of(prober.model)
        if source is None or shape.identity is None or shape.identity.checkpoint is None:
            return
        several_heads = len(heads.tasks_of(prober.model.config.model_type)) > 1
        arguments = source.arguments | ({"task": source.task} if several_heads else {})
        if label is None and (before := self.of(shape.fingerprint)) is not None:
            label = before.label
        past = PastLoad(name=shape.name, revision=shape.revision, label=label, dtype=shape.dtype, arguments=arguments)
        self._put(shape.fingerprint, past)

    def note_derived(self, shape: ModelShape, how: Derivation) -> None:
        """Under its name, since its export is the same model with the same handle, and is loaded."""
        past = PastLoad(name=shape.name, revision=None, label=None, dtype=shape.dtype, arguments={}, derived=how)
        self._put(_key_of(shape.name), past)

    def derivation(self, name: str) -> Derivation | None:
        return None if (past := self.of(_key_of(name))) is None else past.derived

    def _put(self, key: str, past: PastLoad) -> None:
        self._own.pop(key, None)
        self._own[key] = past
        with suppress(FileError):
            self._store.put_json(LOADS, key, past.model_dump())

    def of(self, handle: str) -> PastLoad | None:
        with suppress(ValidationError):
            return self._own.get(handle) or PastLoad.model_validate(self._store.get_json(LOADS, handle))
        return None

    def named(self, name: str) -> list[PastLoad]:
        """The newest first."""
        with suppress(OSError):  # another process may evict one meanwhile
            files = sorted(self._store.paths(LOADS), key=lambda file: file.stat().st_mtime_ns)
            stored = [file.stem for file in files if file.stem not in self._own]
            return [past for key in reversed([*stored, *self._own]) if (past := self.of(key)) and past.name == name]
        return []


def _key_of(name: str) -> str:
    return f"derived-{xxhash.xxh3_64_hexdigest(name.encode(errors='replace'))}"
