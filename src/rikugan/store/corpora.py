"""Text files that were uploaded, by the digest of their bytes and their name. They are never evicted."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections import deque
from pathlib import Path

from rikugan.core.errors import FileError, for_page
from rikugan.core.files import make_folder, replacing, size_text
from rikugan.data.corpus import Corpus
from rikugan.store.artifacts import CORPORA, Store

MOST_CORPUS_BYTES = 1_000_000_000


def uploaded_corpora(store: Store) -> list[Path]:
    files = (file for folder in store.paths(CORPORA) for file in folder.glob("[!.]*"))
    return sorted(files, key=lambda file: file.name)


def put_corpus(store: Store, data: bytes, name: str) -> Path:
    """The name is made safe, and the file is read through first. Every server of this user shares the allowance."""
    name = re.sub(r"[^\w. ()-]", "_", name.replace("\\", "/").rpartition("/")[2])[-60:].lstrip(". ") or "corpus.txt"
    _require_text(data, name)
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


def _require_text(data: bytes, name: str) -> None:
    with tempfile.TemporaryDirectory(prefix="rikugan-") as folder:
        file = Path(folder) / name
        try:
            with replacing(file) as temporary:
                temporary.write_bytes(data)
            found = sum(bool(deque(document.content, maxlen=1)) for document in Corpus(file).documents())
        except FileError as error:
            raise FileError(for_page(error).replace(str(file), name)) from None
    if not found:
        raise FileError(f"{name} holds no text.")
