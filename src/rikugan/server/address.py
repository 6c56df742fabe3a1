"""Claiming a port, and the address to open. This module imports no torch, so a port in use is reported at once."""

from __future__ import annotations

import errno
import os
import secrets
import socket
from dataclasses import replace
from urllib.parse import quote, urlsplit

from rikugan.core.errors import ServerError
from rikugan.server.settings import DEFAULT_PORT, Settings, is_loopback

_PORTS_TRIED = 20


def claim(settings: Settings) -> tuple[socket.socket, Settings]:
    """A listening socket, and the settings with its port and any token that the address calls for."""
    token = settings.token or (None if is_loopback(settings.host) else secrets.token_urlsafe(24))
    origins = tuple(_origin(origin) for origin in settings.allowed_origins)
    for folder in settings.folders:
        if not folder.is_dir():
            raise ServerError(f"--dir {folder} is not a folder. Create it, or give another.")
    ports = range(DEFAULT_PORT, DEFAULT_PORT + _PORTS_TRIED) if settings.port is None else [settings.port]
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    for port in ports:
        try:
            listener = socket.create_server((settings.host, port), family=family, backlog=512)
        except (OSError, OverflowError) as error:
            code = getattr(error, "errno", None)
            if code != errno.EADDRINUSE:
                reason = os.strerror(code) if code and code > 0 else error
                raise ServerError(
                    f"Can't listen on {settings.host}, port {port}: {reason}. Check --host and --port."
                ) from error
        else:
            return listener, replace(settings, port=listener.getsockname()[1], token=token, allowed_origins=origins)
    raise ServerError(
        f"Port {ports[0]} is already in use. Stop what holds it, or choose another with --port (0 takes any)."
    )


def url_of(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    query = "" if settings.token is None else f"?token={quote(settings.token, safe='')}"
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}/{query}"


def _origin(given: str) -> str:
    """As a browser sends it. Pages opened from a file send "null"."""
    if given == "null":
        return given
    parts = urlsplit(given.lower())
    if parts.scheme not in ("http", "https") or not parts.netloc or "*" in given:
        raise ServerError(f"--allow-origin {given} is not an origin. Give one like https://example.org.")
    return f"{parts.scheme}://{parts.netloc.removesuffix(':80' if parts.scheme == 'http' else ':443')}"
