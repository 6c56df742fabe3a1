"""The rows of a dataset on the hub, streamed by the `datasets` library. Nothing of it is kept on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants

from rikugan.core.errors import FileError
from rikugan.core.text import first_line
from rikugan.model.loading import hub, refusals

_SETTINGS = {
    "HF_UPDATE_DOWNLOAD_COUNTS": False,  # it would tell a counter at another host, whatever HF_ENDPOINT says
    # Each try is six of huggingface_hub's. The usual twenty would take up to half an hour, which nothing can cancel.
    "STREAMING_READ_MAX_RETRIES": 2,
    "STREAMING_OPEN_MAX_RETRIES": 2,
}


def rows(datasets: Any, name: str, split: str) -> Iterator[Any]:
    """`name` is owner/dataset, or owner/dataset:subset."""
    path, *subset = name.rsplit(":", 1)
    on_the_hub = not os.path.isdir(path)  # noqa: PTH112 (never raises)
    offline = on_the_hub and constants.is_offline_mode()  # the library may still have a copy that it downloaded
    commit = _commit_of(path) if on_the_hub and not offline else None
    try:
        with _set_up(datasets.config):
            remaining = iter(datasets.load_dataset(path, *subset, split=split, revision=commit, streaming=True))
        while True:
            with _set_up(datasets.config):
                row = next(remaining, None)
            if row is None:
                return
            yield row
    except Exception as error:  # the library has no base class for its errors
        if offline and isinstance(error, ConnectionError):
            raise FileError(refusals.offline(path)) from error
        if refusals.is_the_hubs(error):
            raise FileError(refusals.explain(error, path, kind="dataset")) from error
        raise FileError(f"Can't read the dataset {name}: {first_line(error)}.") from error


def _commit_of(path: str) -> str | None:
    """Asked here, since the library drops the causes of its errors. A gated dataset shows its README to anyone."""
    try:
        return hub.commit_of(path, ".gitattributes", None, patient=True, repo_type="dataset")
    except Exception as error:  # the HTTP library has errors of its own
        raise FileError(refusals.explain(error, path, kind="dataset")) from error


@contextmanager
def _set_up(config: Any) -> Iterator[None]:
    before = {name: getattr(config, name) for name in _SETTINGS if hasattr(config, name)}
    vars(config).update({name: _SETTINGS[name] for name in before})
    try:
        yield
    finally:
        vars(config).update(before)
