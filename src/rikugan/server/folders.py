"""What a client may reach on disk: the server's `--dir` folders, less what is hidden in them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rikugan.model.loading.catalog import full_id, split_revision
from rikugan.model.loading.loader import is_folder_name
from rikugan.server.errors import ForbiddenError


def within(name: str, folders: Sequence[Path]) -> list[Path]:
    """What a name may mean in each folder, with links followed. Whatever leads out of reach is left out."""
    roots = [folder.resolve() for folder in folders]
    try:
        candidates = [(root / Path(name).expanduser()).resolve() for root in roots]
        for path in candidates:
            path.exists()  # raises for a name that is too long
    except (OSError, ValueError, RuntimeError) as error:
        raise ForbiddenError(f"{name!r:.200} is not a usable name.") from error
    return [path for path in candidates if any(_is_visible(path, root) for root in roots)]


def _is_visible(path: Path, root: Path) -> bool:
    return path.is_relative_to(root) and not any(part.startswith(".") for part in path.relative_to(root).parts)


def new_folder(name: str, root: Path) -> Path:
    found = within(name.strip(), [root])
    if not found or found[0] == root.resolve():
        raise ForbiddenError(
            f"Name a new folder inside {root.resolve()}, not a hidden one. The server may write nowhere else."
        )
    return found[0]


def model_source(name: str, folders: Sequence[Path]) -> str:
    """A client's model name as a hub id, or as a folder inside `folders`."""
    inside = within(name, folders)
    existing = next((path for path in inside if path.is_dir()), None)
    if existing is not None:
        return str(existing)
    # transformers prefers a folder of the same name in the working directory to the hub, for an alias's id too
    if not inside or is_folder_name(name) or is_folder_name(full_id(split_revision(name)[0])):
        raise ForbiddenError(
            f"{name} is not a folder inside those that this server may read, or it is hidden. "
            "Choose one inside them. Whoever starts the server sets them, with --dir."
        )
    return name
