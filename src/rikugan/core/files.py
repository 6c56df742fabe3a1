"""Files are written under a temporary name and renamed, so a failure never leaves half of one.

A file has one writer at a time, and is replaced only by another of its kind.
"""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from rikugan.core.errors import FileError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class FileKind:
    """What a save writes, and how it knows an earlier file of that kind."""

    name: str
    recognises: Callable[[Path], bool]


@dataclass(frozen=True)
class Reserved:
    """A path that its holder alone may write. Saving to it checks nothing again."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def starting_with(name: str, mark: bytes, within: int) -> FileKind:
    """The kind of file that has `mark` in its first `within` bytes, even if the rest is damaged."""

    def recognises(file: Path) -> bool:
        with file.open("rb") as opened:
            return mark in opened.read(within)

    return FileKind(name, recognises)


def require_writable(path: PathLike, kind: FileKind | None = None) -> None:
    """Refuse a hopeless path, or a file that is neither empty nor of `kind`, before the work that would go there."""
    target = Path(path).expanduser()
    if not os.path.isdir(target.parent):  # noqa: PTH112 (never raises)
        raise FileError(f"Can't write {target}: the folder {target.parent} doesn't exist. Create it first.")
    if os.path.isdir(target):  # noqa: PTH112
        raise FileError(f"Can't write {target}: it is a folder. Give a file name.")
    if not os.path.exists(target):  # noqa: PTH110
        return
    if not target.is_file():
        raise FileError(f"Can't write {target}: it is a device or a pipe. Give a file name.")
    try:
        if kind is not None and target.stat().st_size and not kind.recognises(target):
            raise FileError(
                f"{target} exists and is not a Rikugan {kind.name}, so it was left as it is. "
                "Choose another name, or delete it first."
            )
    except OSError as error:
        raise FileError(f"Can't write {target}: {error.strerror or error}. Nothing there was changed.") from error


@contextmanager
def locked(path: Path, wait: float = 0) -> Iterator[None]:
    """Keep other writers from a file or a folder, in this process or any other. A kill releases the lock."""
    file = path.parent / f".rikugan-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]}.lock"
    lock = FileLock(file, timeout=wait, thread_local=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise FileError(f"Another job is writing {path}. Wait for it, stop it, or choose another name.") from error
    except OSError as error:
        raise FileError(f"Can't write {path}: {error.strerror or error}. Nothing there was changed.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()  # while it is held: filelock tries again if the file that it locked has gone
        lock.release()


@contextmanager
def reserved(path: PathLike, kind: FileKind | None = None) -> Iterator[Reserved]:
    """The sole right to write `path`, for as long as a job that reads it and writes it again. Others are refused."""
    if isinstance(path, Reserved):
        yield path
        return
    target = Path(path).expanduser()
    require_writable(target)
    with locked(target):
        require_writable(target, kind)
        yield Reserved(target)


@contextmanager
def replacing(path: PathLike, kind: FileKind | None = None) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move it into place if the block succeeds.

    Give a `kind` wherever the user chose the path.
    """
    with reserved(path, kind) as file, _draft_of(file.path) as temporary:
        yield temporary


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    temporary = target.parent / f".rikugan-{secrets.token_hex(6)}.tmp"
    try:
        temporary.touch()
        # A private file stays private. Some writers replace the temporary one, so its mode is set again afterwards.
        mode = (target if target.exists() else temporary).stat().st_mode
        temporary.chmod(0o600)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        raise FileError(f"Can't write {target}: {error.strerror or error}. Nothing there was changed.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def data_folder(name: str) -> Path:
    """Where Rikugan keeps what the user made with it. It may not exist yet."""
    return _home() / name


def _home() -> Path:
    return Path(os.environ.get("RIKUGAN_HOME") or platformdirs.user_data_path("rikugan")).expanduser()


def make_folder(path: PathLike) -> Path:
    folder = Path(path).expanduser()
    try:
        _keep_private(folder)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Can't create the folder {folder}: {error.strerror}.") from error
    return folder


def _keep_private(folder: Path) -> None:
    """The data folder holds the user's text, so other users are kept out of it.

    What exists in a `RIKUGAN_HOME` is left as its owner set it, since a team may share it on purpose.
    """
    home = _home()
    if home in folder.parents:
        home.mkdir(0o700, parents=True, exist_ok=True)
        (home / folder.relative_to(home).parts[0]).mkdir(0o700, exist_ok=True)
        if not os.environ.get("RIKUGAN_HOME"):
            home.chmod(0o700)


def require_version(found: Any, newest: int, what: str) -> None:
    """Refuse a `format_version` that this release can't read."""
    if not isinstance(found, int) or found < 1:
        raise FileError(f"{what} is damaged: its format version reads {found!r}. Save or copy it again.")
    if found > newest:
        raise FileError(f"{what} has format version {found}, and this Rikugan reads up to {newest}. Upgrade Rikugan.")


def size_text(n_bytes: float) -> str:
    """A byte count in decimal units, as download pages give it."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= scale:
            return f"{n_bytes / scale:.1f} {unit}"
    return f"{n_bytes:.0f} bytes"
