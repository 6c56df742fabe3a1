"""Requests to the Hugging Face hub, and its cache. Nothing is retried here: huggingface_hub does that."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    _CACHED_NO_EXIST,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    scan_cache_dir,
    try_to_load_from_cache,
)
from tqdm import tqdm

from rikugan.core.errors import FileError, RikuganError
from rikugan.model.loading.refusals import answer_in, explain

Progress = Callable[[str, int, int], None]
"""(what is being fetched, bytes so far, bytes in all). It may raise to cancel."""

_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_TO_TIDY_UP = 2

# Downloads are all that leaves the machine. No usage data rides along with them, and transformers doesn't ask the hub
# to convert a pickled checkpoint, which it otherwise does even when told to read only local files.
constants.HF_HUB_DISABLE_TELEMETRY = True
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DISABLE_SAFETENSORS_CONVERSION="1")


class NoSuchFileError(FileError):
    """The repository is there, without that file."""


def commit_of(name: str, file: str, revision: str | None, *, patient: bool, repo_type: str | None = None) -> str | None:
    """The commit that a revision stands for now. None if `file` is missing and the hub doesn't tell.

    No network, or a rate limit, is an error at once. A fault of the hub's own is retried if `patient`.
    """
    url = hf_hub_url(name, file, repo_type=repo_type, revision=revision)
    for retrying in (False, True):
        try:
            found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=retrying)
            break
        except errors.RemoteEntryNotFoundError as error:
            return error.response.headers.get("X-Repo-Commit")
        except errors.HfHubHTTPError as error:
            if retrying or not patient or error.response.status_code < 500:
                raise
    if found.commit_hash is None:
        raise errors.FileMetadataError
    return found.commit_hash


def has_file(name: str, file: str, commit: str) -> bool:
    """Nothing is downloaded, so the commit's folder in the cache stays as it is."""
    try:
        url = hf_hub_url(name, file, revision=commit)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
    except Exception as error:
        if not is_absence(error):
            raise
        return False
    return True


def download(name: str, file: str, revision: str | None, label: str, progress: Progress | None) -> Path | None:
    """None if there is no such file. Errors are the library's own, for `explain`."""
    if is_commit(revision) and was_missing(name, file, revision):
        return None
    fetch = partial(hf_hub_download, name, file, revision=revision)
    try:
        return Path(fetch() if progress is None else _watched(fetch, partial(progress, label)))
    except Exception as error:
        if is_absence(error):
            return None
        raise


def is_commit(revision: str | None) -> bool:
    return revision is not None and len(revision) == 40 and set(revision) <= set("0123456789abcdef")


def is_absence(error: BaseException) -> bool:
    """Mirrors answer for a missing file with a bare 404 or 403, where the hub itself gives a code."""
    if (answer := answer_in(error)) is None:
        return False
    if code := answer.headers.get("X-Error-Code"):
        return code == "EntryNotFound"
    bare_refusal = answer.status_code == 403 and "X-Error-Message" not in answer.headers
    return answer.request.method == "HEAD" and (answer.status_code == 404 or bare_refusal)


def fetch_file(repository: str, file: str, revision: str, progress: Progress | None = None) -> Path:
    """One file that is no part of a checkpoint. Once it is in the cache, the hub is not asked again."""
    if (cached := cached_file(repository, file, revision)) is not None:
        return cached
    found = None
    try:
        commit_of(repository, file, revision, patient=True)
        found = download(repository, file, revision, Path(file).name, progress)
    except RikuganError:
        raise
    except Exception as error:  # the HTTP library and Xet have errors of their own
        if not (is_absence(error) or was_missing(repository, file, revision)):
            raise FileError(explain(error, repository, revision, "repository")) from error
    if found is None:
        raise NoSuchFileError(f"The hub has no {file} in {repository}. Check the name.")
    return found


def cached_file(repository: str, file: str, revision: str | None) -> Path | None:
    found = _in_cache(repository, file, revision)
    return Path(found) if isinstance(found, str) else None


def was_missing(repository: str, file: str, revision: str | None) -> bool:
    """Whether the cache remembers the hub saying that there is no such file."""
    return _in_cache(repository, file, revision) is _CACHED_NO_EXIST


def _in_cache(repository: str, file: str, revision: str | None) -> Any:
    try:
        return try_to_load_from_cache(repository, file, revision=revision)
    except (ValueError, OSError):  # a bad name, or a cache that can't be read: the request that follows explains it
        return None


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


def _watched(fetch: Callable[..., Any], report: Callable[[int, int], None]) -> Any:
    """On a thread of its own, so that `report` can cancel while the library sleeps, stalls or waits for a lock."""
    bars: list[Any] = []
    outcome: Future[Any] = Future()
    abandoned = threading.Event()

    def work() -> None:
        try:
            outcome.set_result(fetch(tqdm_class=partial(_Meter, bars, abandoned)))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="rikugan-download", daemon=True).start()
    try:
        while True:
            over = wait([outcome], _SECONDS_BETWEEN_REPORTS).done
            if bars or not over:
                report(max((bar.done for bar in bars), default=0), int(bars[0].total or 0) if bars else 0)
            if over:
                return outcome.result()
    finally:
        if not outcome.done():
            abandoned.set()
            if len(bars) > 1:
                _abort_xet()
            wait([outcome], _SECONDS_TO_TIDY_UP)


def _abort_xet() -> None:
    """Xet ignores an error from its bars. This is what huggingface_hub does on Ctrl+C, and it has no public name."""
    with suppress(ImportError):
        from huggingface_hub.utils._xet import abort_xet_session

        abort_xet_session()


class _Meter(tqdm):  # type: ignore[misc]
    """A bar that shows nothing. Xet makes two for a file: bytes received, and bytes written."""

    def __init__(self, bars: list[Any], abandoned: threading.Event, **settings: Any) -> None:
        super().__init__(**{**settings, "file": io.StringIO(), "disable": False})
        self._abandoned = abandoned
        bars.append(self)

    @property
    def done(self) -> int:
        return int(min(self.n, self.total or self.n))

    def display(self, *args: Any, **kwargs: Any) -> None:
        pass

    def update(self, n: float = 1) -> None:
        if self._abandoned.is_set():
            raise InterruptedError
        super().update(n)
