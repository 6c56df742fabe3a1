"""Files are written under a temporary name and renamed, so a failure never leaves half of one."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from rikugan.core.errors import FileError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike) -> None:
    """Refuse a hopeless path before the work whose result would go there."""
    target = Path(path).expanduser()
    if not os.path.isdir(target.parent):  # noqa: PTH112 (never raises)
        raise FileError(f"Can't write {target}: the folder {target.parent} doesn't exist. Create it first.")
    if os.path.isdir(target):  # noqa: PTH112
        raise FileError(f"Can't write {target}: it is a folder. Give a file name.")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move it into place if the block succeeds."""
    target = Path(path).expanduser()
    temporary = target.parent / f".rikugan-{secrets.token_hex(6)}.tmp"
    require_writable(target)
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
