"""Where a server's investigations lie: in its `--dir` folders, by name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from rikugan.core.errors import ArgumentError, did_you_mean
from rikugan.server.errors import ForbiddenError, NotFoundError
from rikugan.server.folders import within
from rikugan.server.messages import InvestigationEntry

_SUFFIX = ".investigation"
_NAME = re.compile(r"\w(?:[\w .-]{0,58}\w)?")


def listed(folders: Sequence[Path]) -> list[InvestigationEntry]:
    files = (file for folder in folders for file in sorted(folder.glob(f"*{_SUFFIX}")) if file.is_file())
    return [entry_of(file) for file in files if _NAME.fullmatch(file.stem)]


def entry_of(file: Path) -> InvestigationEntry:
    return InvestigationEntry(name=file.stem, size_bytes=file.stat().st_size, modified=file.stat().st_mtime)


def path_of(name: str, folders: Sequence[Path]) -> Path:
    """Where it is, or else where it would go: in the first folder."""
    if not _NAME.fullmatch(name):
        raise ArgumentError(
            f"{name!r:.80} can't name an investigation. Use up to 60 letters, digits, spaces, dots and dashes."
        )
    candidates = [folder / f"{name}{_SUFFIX}" for folder in folders]
    path = next((file for file in candidates if file.exists()), candidates[0])
    if not within(str(path.absolute()), folders):
        raise ForbiddenError(f"{path.name} is a link to somewhere hidden, or outside the server's folders.")
    return path


def existing(name: str, folders: Sequence[Path]) -> Path:
    if not (path := path_of(name, folders)).is_file():
        guess = did_you_mean(name, [entry.name for entry in listed(folders)])
        raise NotFoundError(f"No investigation is called {name!r}.{guess} The File menu lists them.")
    return path
