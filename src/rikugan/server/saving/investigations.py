"""Investigations on disk: one zip file with a tab's state and its recordings, described in docs/formats.md."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rikugan.core.errors import ArgumentError, FileError, did_you_mean
from rikugan.core.files import PathLike, replacing, require_version
from rikugan.core.limits import parse_json
from rikugan.recording.recording import Recording
from rikugan.server.errors import ForbiddenError, NotFoundError
from rikugan.server.folders import within
from rikugan.server.messages import Investigation, InvestigationEntry

FORMAT_VERSION = 1
_SUFFIX = ".investigation"
_MANIFEST = "investigation.json"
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


def save(path: PathLike, investigation: Investigation, recordings: Mapping[str, Recording]) -> None:
    manifest = {
        "kind": "investigation",
        "format_version": FORMAT_VERSION,
        "recordings": list(recordings),
        "page": investigation.page,
    }
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive, _scratch() as scratch:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for key, recording in recordings.items():
            recording.save(scratch)
            archive.write(scratch, f"{key}.rikugan")


def load(path: Path, folders: Sequence[Path]) -> tuple[Investigation, dict[str, Recording]]:
    if not path.is_file():
        names = [entry.name for entry in listed(folders)]
        raise NotFoundError(
            f"No investigation is called {path.stem!r}.{did_you_mean(path.stem, names)} `open` lists them."
        )
    try:
        with zipfile.ZipFile(path) as archive, _scratch() as scratch:
            manifest = parse_json(archive.read(_MANIFEST))
            require_version(manifest["format_version"], FORMAT_VERSION, path.name)
            investigation, recordings = Investigation(recordings=manifest["recordings"], page=manifest["page"]), {}
            for key in investigation.recordings:
                with archive.open(f"{key}.rikugan") as packed, scratch.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                recordings[key] = Recording.load(scratch)
    except (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"{path.name} is truncated or damaged ({error}). Restore it from a copy.") from error
    return investigation, recordings


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rikugan-") as folder:
        yield Path(folder) / "recording.rikugan"
