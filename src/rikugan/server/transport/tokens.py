"""The token of a server that was given none.

On loopback it follows from a secret in the data folder, the machine and the port. So a tab that stays open finds a
restarted server again, and one server's token opens no other. On a network it can be overheard,
so it is new each time.
"""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import sys
from contextlib import suppress

from rikugan.core.errors import FileError
from rikugan.core.files import data_folder, make_folder

_SECRET_BYTES = 32


def random_token() -> str:
    return secrets.token_hex(24)


def lasting_token(port: int) -> str:
    """The same at every start, unless the data folder can't keep a secret."""
    with suppress(OSError, FileError):
        if secret := _secret():
            return hmac.digest(secret, f"{socket.gethostname()}:{port}".encode(), "sha256").hex()[:48]
    return random_token()


def _secret() -> bytes | None:
    file = make_folder(data_folder("access")) / "secret"
    # Two first starts may both append. Both then read the same first bytes.
    with open(file, "ab+", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
        found = os.fstat(opened.fileno())
        if sys.platform != "win32" and (found.st_uid != os.getuid() or found.st_mode & 0o077):
            return None
        if found.st_size < _SECRET_BYTES:
            opened.write(secrets.token_bytes(_SECRET_BYTES))
        opened.seek(0)
        return opened.read(_SECRET_BYTES)
