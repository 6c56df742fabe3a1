"""The dictionaries that a model's latest why used. Loading one measures its fit, so the next request reuses it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rikugan.api import Prober
from rikugan.engine.runs import Cancel
from rikugan.server.features.discovery import dictionary_at


def written_at(path: Path) -> tuple[int, ...]:
    """When a dictionary's file, or its folder and each file in it, last changed."""
    return tuple(each.stat().st_mtime_ns for each in (path, *sorted(path.glob("*"))))


class LoadedDictionaries:
    def __init__(self, prober: Prober, folders: Sequence[Path]) -> None:
        self._prober, self._folders = prober, folders
        self._kept: dict[str, tuple[object, Any]] = {}

    def get(self, name: str, cancel: Cancel = None) -> Any:
        path = dictionary_at(name, self._folders)
        state, found = (path, written_at(path)), self._kept.get(name)
        if found is None or found[0] != state:
            self._kept[name] = found = (state, self._prober.sae.load(path, progress=False, cancel=cancel))
        return found[1]

    def keep_only(self, names: Sequence[str]) -> None:
        """A why with no dictionaries lets go of none, since its run may be under edits of their features."""
        if names:
            self._kept = {name: found for name, found in list(self._kept.items()) if name in names}
