"""Text files that were uploaded, by the digest of their bytes and their name. They are never evicted."""

from __future__ import annotations

import hashlib
from pathlib import Path

from rikugan.core.errors import FileError
from rikugan.core.files import make_folder, replacing, size_text
from rikugan.store.artifacts import CORPORA, Store

MOST_CORPUS_BYTES = 1_000_000_000


def uploaded_corpora(store: Store) -> list[Path]:
    files = (file for folder in store.paths(CORPORA) for file in folder.glob("[!.]*"))
    return sorted(files, key=lambda file: file.name)


def put_corpus(store: Store, data: bytes, name: str) -> Path:
    """Every server of this user shares the allowance."""
    target = store.path(CORPORA, hashlib.sha256(data).hexdigest()[:16]) / name
    with store.lock(CORPORA):
        held = sum(file.stat().st_size for file in uploaded_corpora(store))
        if not target.exists() and held + len(data) > MOST_CORPUS_BYTES:
            raise FileError(f"Uploaded corpora may take {size_text(MOST_CORPUS_BYTES)} in all. Remove one first.")
        make_folder(target.parent)
        with replacing(target) as temporary:
            temporary.write_bytes(data)
    return target


def remove_corpus(store: Store, file: Path) -> None:
    with store.lock(CORPORA):
        file.unlink(missing_ok=True)
        if not any(file.parent.glob("*")):
            store.remove(CORPORA, file.parent.name)
