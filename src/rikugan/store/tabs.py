"""The unsaved work of browser tabs, which the page sends as it changes."""

from __future__ import annotations

import secrets
from contextlib import suppress
from pathlib import Path

import xxhash
from pydantic import ValidationError

from rikugan.store.artifacts import PINS, RECORDINGS, TABS, Store
from rikugan.store.schema import TabEntry, TabUpdate, TabWork

MOST_TABS = 200
MOST_LISTED = 20
_LIVE_SECONDS = 24 * 3600
"""An open page sends its work again every hour."""
_REOPENED_WITHIN_SECONDS = 30 * 24 * 3600


class TabStore:
    """The tabs of servers that have `folder` as their first, so that a server shows no other project's work."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._scope = xxhash.xxh3_64_hexdigest(bytes(folder.resolve()))

    def get(self, key: str) -> TabWork | None:
        with suppress(ValidationError):
            return TabWork.model_validate(self._store.get_json(TABS, key, self._scope))
        return None

    def put(self, key: str, update: TabUpdate) -> TabEntry:
        """Under a new id, if another tab has written under this one."""
        with self._store.lock(TABS):
            present = self.get(key)
            if present is not None and present.revision not in update.over:
                key = secrets.token_hex(6)
            self._store.pin(f"tab-{key}", update.essentials(), _REOPENED_WITHIN_SECONDS)
            self._store.pin(f"live-{key}", [(RECORDINGS, name) for name in update.recordings], _LIVE_SECONDS)
            self._store.put_json(TABS, key, update.model_dump(exclude={"over"}), self._scope)
            for old, _ in self._newest_first()[MOST_TABS:]:
                self._remove(old)
            return TabEntry(id=key, title=update.title, modified=self._modified(key))

    def remove(self, key: str) -> None:
        with self._store.lock(TABS):
            self._remove(key)

    def listed(self) -> list[TabEntry]:
        found = ((key, self.get(key), modified) for key, modified in self._newest_first()[:MOST_LISTED])
        return [TabEntry(id=key, title=work.title, modified=modified) for key, work, modified in found if work]

    def _remove(self, key: str) -> None:
        self._store.remove(TABS, key, self._scope)
        for owner in (f"tab-{key}", f"live-{key}"):
            self._store.remove(PINS, owner)

    def _modified(self, key: str) -> float:
        with suppress(OSError):  # another server has just removed it
            return self._store.path(TABS, key, self._scope).stat().st_mtime
        return 0

    def _newest_first(self) -> list[tuple[str, float]]:
        names = (path.stem.partition("-") for path in self._store.paths(TABS))
        found = [(key, self._modified(key)) for scope, _, key in names if scope == self._scope]
        return sorted(found, key=lambda pair: -pair[1])
