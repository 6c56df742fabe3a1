"""What a client may reach on disk: the server's `--dir` folders, and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rikugan.model.catalog import full_id
from rikugan.model.loading import is_folder_name
from rikugan.server.errors import ForbiddenError


def model_source(name: str, folders: Sequence[Path]) -> str:
    """A client's model name as a hub id, or as a folder inside `folders`."""
    roots = [folder.resolve() for folder in folders]
    try:
        candidates = [(root / Path(name).expanduser()).resolve() for root in roots]
        inside = [path for path in candidates if any(path.is_relative_to(root) for root in roots)]
        existing = next((path for path in inside if path.is_dir()), None)
    except (OSError, ValueError, RuntimeError) as error:
        raise ForbiddenError(f"{name!r:.200} is not a usable model name.") from error
    if existing is not None:
        return str(existing)
    # transformers prefers a folder of the same name in the working directory to the hub, for an alias's id too
    if not inside or is_folder_name(full_id(name)):
        raise ForbiddenError(
            f"{name} is not a folder inside those that this server may read. Start the server with --dir to allow it."
        )
    return name
