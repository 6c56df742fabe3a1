"""`rikugan site`"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from rikugan.cli.common import say, show
from rikugan.core.errors import ArgumentError


def site(
    folder: Annotated[Path, typer.Argument(help="Where to write it. Replays already there are kept.")],
    recordings: Annotated[list[Path] | None, typer.Argument(help=".rikugan files to publish as replays.")] = None,
    max_mb: Annotated[float, typer.Option(min=0.01, max=500, help="The size budget of each replay.")] = 15,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite replays of the same names.")] = False,
) -> None:
    """Write the page as static files for any web host. It plays replays, and can connect to a server."""
    files: dict[str, Path] = {}
    for file in recordings or []:
        name = re.sub(r"[^\w.-]+", "-", file.stem)
        if files.setdefault(name, file) != file:
            raise ArgumentError(f"{files[name]} and {file} would both be published as {name}. Rename one.")
    from rikugan.recording.recording import Recording
    from rikugan.views.export.html import write_site

    loaded = {name: Recording.load(file) for name, file in files.items()}
    for name, notes in write_site(folder, loaded, max_mb, replace=replace).items():
        say(f"{name}: {' '.join(notes)}")
    show(f"Wrote {folder}. To look at it: python -m http.server --bind 127.0.0.1 --directory {folder}")
