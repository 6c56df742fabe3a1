"""Opening the page in a browser. Every user can read a command line, so the address goes by way of a private file."""

from __future__ import annotations

import atexit
import html
import os
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rikugan.server.errors import log

_KEPT_SECONDS = 120
_REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={url}">
<title>Rikugan</title>
<a href="{url}">Open Rikugan</a>
"""


@contextmanager
def opened_in_browser(url: str) -> Iterator[None]:
    """The file goes when the browser has had time to read it, or when the block or the process ends."""
    try:
        file = _write_redirect(url)
    except (OSError, RuntimeError) as error:
        log.warning("The browser wasn't opened (%s). Open the address yourself.", error)
        yield
        return

    def remove() -> None:
        file.unlink(missing_ok=True)

    timer = threading.Timer(_KEPT_SECONDS, remove)
    timer.daemon = True
    timer.start()
    atexit.register(remove)
    threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
    try:
        yield
    finally:
        timer.cancel()
        atexit.unregister(remove)
        remove()


def _write_redirect(url: str) -> Path:
    # In the home folder, since a sandboxed browser, such as Ubuntu's, can read neither /tmp nor hidden folders.
    descriptor, name = tempfile.mkstemp(".html", "open-rikugan-", Path.home())
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(_REDIRECT.format(url=html.escape(url)))
    return Path(name)
