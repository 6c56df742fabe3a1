"""`rikugan view` and `rikugan site`, which show recordings with no model."""

from __future__ import annotations

import re
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from rikugan.cli.options.common import Host, NoBrowser, Port, Token, say, show
from rikugan.cli.serve import run_server
from rikugan.core.errors import ArgumentError, FileError
from rikugan.server.settings import Settings
from rikugan.server.transport.address import claim


def view(
    file: Annotated[Path, typer.Argument(help="A .rikugan recording, or an HTML replay.")],
    host: Host = "127.0.0.1",
    port: Port = None,
    no_browser: NoBrowser = False,
    token: Token = None,
) -> None:
    """Open a saved recording in the browser. It needs no model; the page can load one to go on from it."""
    file = file.expanduser()
    if not file.is_file():
        raise FileError(f"There is no file {file}. Check the path.")
    if file.suffix.lower() in (".html", ".htm"):
        return _open_replay(file, no_browser)
    listener, settings = claim(Settings(host=host, port=port, token=token))
    from rikugan.recording.recording import Recording

    recording = Recording.load(file)
    say(f"Showing {file.name}. Press Ctrl+C to stop.")
    return run_server(listener, settings, lambda session: session.models.present(recording), no_browser)


def _open_replay(file: Path, no_browser: bool) -> None:
    """A replay is the whole page already, and needs no server."""
    text = file.read_bytes()
    if b'id="rikugan-replay"' not in text or b"</html>" not in text[-200:]:
        raise FileError(
            f"{file} is not a whole Rikugan replay. Copy it again, or make one with `export recording html`."
        )
    show(f"Rikugan is at {file.resolve().as_uri()}")
    if not no_browser:
        webbrowser.open(file.resolve().as_uri())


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
