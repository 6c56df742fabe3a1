"""Fetching a checkpoint's files, with progress, and saying plainly why a fetch failed."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    scan_cache_dir,
    try_to_load_from_cache,
)
from tqdm import tqdm

from rikugan.core.errors import FileError, ModelLoadError, did_you_mean
from rikugan.model.catalog import ALIASES

Progress = Callable[[str, int, int], None]
"""(what is being fetched, bytes so far, bytes in all). It may raise to cancel."""

# Downloads are all that leaves the machine: no usage data rides along with them.
constants.HF_HUB_DISABLE_TELEMETRY = True


def is_reachable(model_id: str, revision: str | None) -> bool:
    """Asked once, without retries. Otherwise each file would be retried for half a minute when there is no network."""
    try:
        get_hf_file_metadata(hf_hub_url(model_id, "config.json", revision=revision))
    except (errors.HfHubHTTPError, errors.HFValidationError):
        pass  # an answer, which the real request will explain
    except Exception:  # whatever the HTTP library of the day raises, and offline mode
        return False
    return True


def fetch_config(model_id: str, revision: str | None, *, offline: bool) -> Path:
    try:
        return Path(hf_hub_download(model_id, "config.json", revision=revision, local_files_only=offline))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise explain(error, model_id, revision) from error


def fetch_weights(model_id: str, revision: str | None, progress: Progress | None) -> None:
    """Download the safetensors files, if the checkpoint has them."""

    def fetch(file: str, label: str) -> Path | None:
        bar = None if progress is None else _reporting_bar(label, progress)
        try:
            return Path(hf_hub_download(model_id, file, revision=revision, tqdm_class=bar))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):  # some mirrors answer 403 for a missing file
                return None
            raise explain(error, model_id, revision) from error
        except (OSError, ValueError) as error:
            raise explain(error, model_id, revision) from error

    index = None if fetch("model.safetensors", "weights") else fetch("model.safetensors.index.json", "list of weights")
    if index is None:
        return
    shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    for number, shard in enumerate(shards, 1):
        fetch(shard, f"weights, part {number} of {len(shards)}")


def fetch_file(repository: str, file: str, revision: str, progress: Progress | None = None) -> Path:
    """One file that is no part of a checkpoint."""
    if (cached := cached_file(repository, file, revision)) is not None:
        return cached
    failure = f"Can't fetch {file} from {repository}"
    if not is_reachable(repository, revision):
        raise FileError(f"{failure}: the Hugging Face hub can't be reached, or HF_HUB_OFFLINE is set.")
    try:
        bar = None if progress is None else _reporting_bar(Path(file).name, progress)
        return Path(hf_hub_download(repository, file, revision=revision, tqdm_class=bar))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise FileError(f"{failure}: {cause} Download it yourself, and load it by its path.") from error


def cached_file(repository: str, file: str, revision: str) -> Path | None:
    found = try_to_load_from_cache(repository, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def on_disk() -> dict[str, int]:
    """The models in the Hugging Face cache whose weights are there, with their bytes."""
    try:
        repos = scan_cache_dir().repos
    except errors.CacheNotFound:
        return {}
    return {
        repo.repo_id: repo.size_on_disk
        for repo in repos
        if repo.repo_type == "model"
        and any(file.file_name.endswith((".safetensors", ".bin")) for rev in repo.revisions for file in rev.files)
    }


def explain(error: BaseException, model_id: str, revision: str | None) -> ModelLoadError:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    hint = did_you_mean(model_id, {*ALIASES, *ALIASES.values()} - {model_id})
    if caused_by(errors.GatedRepoError):
        return ModelLoadError(
            f"{model_id} is gated. Accept its terms at https://huggingface.co/{model_id}, "
            "then sign in with `hf auth login` or set HF_TOKEN."
        )
    if caused_by(errors.RevisionNotFoundError):
        return ModelLoadError(f"{model_id} has no revision {revision!r}. Give a branch, a tag or a commit of it.")
    if caused_by(errors.HFValidationError):
        return ModelLoadError(f"{model_id!r} is neither a folder nor a hub id like 'openai-community/gpt2'.{hint}")
    if caused_by(errors.RemoteEntryNotFoundError):
        return ModelLoadError(f"{model_id} is on the hub, but it is not a transformers checkpoint: a file is missing.")
    if caused_by(errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
        return ModelLoadError(
            f"The model {model_id!r} was not found: it is no folder here, and the hub doesn't offer it.{hint} "
            "Check the spelling; for a private or gated model, sign in with `hf auth login`."
        )
    if caused_by(errors.LocalEntryNotFoundError):
        why = "HF_HUB_OFFLINE is set" if constants.is_offline_mode() else "the Hugging Face hub can't be reached"
        return ModelLoadError(
            f"{model_id} is not on this machine, and {why}.{hint} Check the network, or load a folder that holds it."
        )
    return ModelLoadError(f"Can't fetch {model_id}: {error}")


def _reporting_bar(label: str, progress: Progress) -> Any:
    class Reporting(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **kwargs: Any) -> None:
            pass

        def update(self, n: float = 1) -> None:
            super().update(n)
            progress(label, int(self.n), int(self.total or 0))

    return Reporting
