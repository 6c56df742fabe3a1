"""Images that were attached to a prompt, by the digest of their bytes. They are never evicted."""

from __future__ import annotations

import hashlib
from contextlib import suppress

from rikugan.store.artifacts import IMAGES, Store


def put_image(store: Store, data: bytes) -> str:
    key = hashlib.sha256(data).hexdigest()[:24]
    if get_image(store, key) != data:
        store.put_bytes(IMAGES, key, data)
    return key


def get_image(store: Store, key: str) -> bytes | None:
    with suppress(OSError):
        return None if (path := store.find(IMAGES, key)) is None else path.read_bytes()
    return None
