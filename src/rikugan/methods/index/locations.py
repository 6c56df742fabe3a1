"""Where indexes go by default, and how those of a model are found."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rikugan.core.errors import FileError, RikuganWarning
from rikugan.core.files import PathLike
from rikugan.methods.index.indexfile import INDEX, LABELS, IndexInfo
from rikugan.methods.index.reading import Index
from rikugan.model.shape import ModelShape
from rikugan.store.artifacts import INDEXES, Store


def own_folder(info: IndexInfo) -> Path:
    return Store().path(INDEXES, f"{info.site}-{info.dictionary or 'neurons'}", info.model.fingerprint)


def inherit_labels(folder: Path, info: IndexInfo, shape: ModelShape, *, asked: bool) -> None:
    """An index of format version 1 lies under another name. Unless `asked`, it must be sure to be this model's."""
    sampled = shape.identity and shape.identity.sampled
    older = own_folder(replace(info, model=replace(info.model, fingerprint=sampled or "")))
    if sampled and (older / LABELS).exists() and not (folder / LABELS).exists():
        with suppress(FileError):
            if asked or Index(older).info.model.doubt(shape, "index") is None:
                shutil.copy(older / LABELS, folder / LABELS)


def indexes(shape: ModelShape, elsewhere: Iterable[PathLike] = ()) -> list[Index]:
    """This model's, in the order of their sites. Each of `elsewhere` is an index, or a folder of them."""
    places = [Store().folder(INDEXES), *(Path(place).expanduser() for place in elsewhere)]
    files = (file for place in places for pattern in (INDEX, f"*/{INDEX}") for file in sorted(place.glob(pattern)))
    order, found = [site.name for site in shape.sites], []
    for folder in dict.fromkeys(file.parent.resolve() for file in files):
        try:
            index = Index(folder)
            if (info := index.info).model.matches(shape) and info.site in order:
                info.model.require_same(shape, "index")  # warns where it can't be sure
                found.append((order.index(info.site), index))
        except FileError as error:
            warnings.warn(f"An index was passed over. {error}", RikuganWarning, stacklevel=2)
    return [index for _, index in sorted(found, key=lambda pair: pair[0])]
