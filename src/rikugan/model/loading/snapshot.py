"""A checkpoint's files in the hub's cache, all of one commit.

They are fetched here and not by transformers, which takes a failed request for an optional file (the tokenizer's
settings, the chat template) to mean that there is none, and sets no time limit on its listings.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import errors

from rikugan.core.errors import ModelLoadError, RikuganError
from rikugan.model.loading import hub, sentences
from rikugan.model.loading.processors import IMAGE_FILES, TOKENIZER_FILES, has_processor
from rikugan.model.loading.refusals import explain
from rikugan.model.specs.tasks import TASKS, Task

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TEXT_FILES = (*TOKENIZER_FILES, "generation_config.json")


def find(name: str, revision: str | None) -> tuple[Path, bool]:
    """The folder that holds the config, and whether the hub answers. If it doesn't, the cache must hold the rest."""
    cached = hub.cached_file(name, CONFIG, revision) or hub.cached_file(name, ADAPTER_CONFIG, revision)
    with _explained(name, revision):
        usable = cached is not None and _is_whole(name, cached.parent)
        try:
            commit = _commit_of(name, revision, patient=not usable)
        except Exception as error:
            if cached is None or not usable or isinstance(error, errors.RevisionNotFoundError):
                raise
            return cached.parent, False
        config = commit and hub.download(name, CONFIG, commit, "config", _unheard)
        if commit and (not config or _holds_only_an_adapter(name, config.parent)):
            config = hub.download(name, ADAPTER_CONFIG, commit, "config", _unheard)
    if not config:
        raise ModelLoadError(
            f"{name} is on the hub, but has no {CONFIG}, so it is neither a transformers checkpoint nor an adapter. "
            "For a GGUF file, name the model that it was made from."
        )
    return config.parent, True


def _commit_of(name: str, revision: str | None, *, patient: bool) -> str | None:
    try:
        commit = hub.commit_of(name, CONFIG, revision, patient=patient)
    except Exception as error:  # a mirror doesn't tell the commit when a file is missing
        if not hub.is_absence(error):
            raise
        commit = None
    return commit or hub.commit_of(name, ADAPTER_CONFIG, revision, patient=patient)


def _holds_only_an_adapter(name: str, folder: Path) -> bool:
    """Some trainers save the base's config beside an adapter, and some leave an adapter beside merged weights."""
    if is_adapter(folder) or _weights_in(folder):
        return is_adapter(folder)
    there = partial(hub.has_file, name, commit=folder.name)
    return there(ADAPTER_CONFIG) and not any(map(there, _WEIGHTS))


def is_adapter(folder: Path) -> bool:
    there = os.path.isfile  # it never raises
    return there(folder / ADAPTER_CONFIG) and not any(there(folder / file) for file in _WEIGHTS)


def fetch_beside(name: str, revision: str | None, folder: Path, files: list[str]) -> None:
    """Small files of the config's commit. The hub need not have them."""
    with _explained(name, revision):
        for file in files:
            hub.download(name, file, folder.name, file, _unheard)


def _small_files(task: Task, folder: Path) -> list[str]:
    traits = TASKS[task]
    files = [
        *(_TEXT_FILES if traits.reads_text or traits.output == "embedding" else ()),
        *(IMAGE_FILES if traits.reads_images else ()),
    ]
    return files + (sentences.files_of(folder) if task == "embed" else [])


def complete(name: str, revision: str | None, folder: Path, task: Task, progress: hub.Progress | None) -> None:
    """The weights come last, so a cache that has them has the rest."""
    commit, config = folder.name, ADAPTER_CONFIG if is_adapter(folder) else CONFIG

    def fetch(file: str, label: str) -> Path | None:
        return hub.download(name, file, commit, label, progress)

    with _explained(name, revision):
        for file in _small_files(task, folder):
            hub.download(name, file, commit, file, progress or _unheard)
        weights = next(filter(None, (fetch(file, "weights") for file in _weights_names(folder))), None)
        if weights is None:
            raise ModelLoadError(f"{name} has no weights in safetensors or PyTorch's format. Name a model that has.")
        for number, shard in enumerate(shards := _shards(weights), 1):
            if fetch(shard, f"weights, part {number} of {len(shards)}") is None:
                raise ModelLoadError(f"{name} lists {shard} among its weights, but the hub has no such file.")
        if hub.cached_file(name, config, revision) != folder / config:
            # Only now does the cache's branch move on, so an update that breaks off leaves the older copy usable.
            hub.download(name, config, revision, "config", _unheard)


def _weights_in(folder: Path) -> Path | None:
    """The file that transformers would read: the weights, or the list of their parts."""
    return next((folder / file for file in _weights_names(folder) if (folder / file).is_file()), None)


def _weights_names(folder: Path) -> tuple[str, ...]:
    if is_adapter(folder):
        return ADAPTER_WEIGHTS
    own = json.loads((folder / CONFIG).read_bytes()).get("transformers_weights")
    return (own,) if isinstance(own, str) else _WEIGHTS


def _shards(weights: Path) -> list[str]:
    return sorted(set(json.loads(weights.read_bytes())["weight_map"].values())) if weights.suffix == ".json" else []


def _is_whole(name: str, folder: Path) -> bool:
    weights = _weights_in(folder)
    reads = is_adapter(folder) or has_processor(folder) or hub.was_missing(name, "tokenizer_config.json", folder.name)
    return reads and weights is not None and all((folder / shard).is_file() for shard in _shards(weights))


def _unheard(*report: object) -> None:
    pass


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except RikuganError:
        raise
    except Exception as error:  # the HTTP library and Xet have errors of their own
        raise ModelLoadError(explain(error, name, revision)) from error
