"""Why the hub gave no file, and what to do about it: one wording for models, lenses, dictionaries and datasets."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from typing import Any

from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from rikugan.core.errors import did_you_mean
from rikugan.core.text import first_line
from rikugan.model.loading.catalog import ALIASES

_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The libraries wrap each other's errors."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def answer_in(error: BaseException) -> Any:
    """The hub's response, if it gave one."""
    return next((cause.response for cause in _causes(error) if isinstance(cause, errors.HfHubHTTPError)), None)


def is_the_hubs(error: BaseException) -> bool:
    """Whether a request failed. A file that is merely missing has often been handled, on the way to another error."""
    answer = answer_in(error)
    if answer is not None:
        return answer.headers.get("X-Error-Code") != "EntryNotFound"
    own = (errors.OfflineModeIsEnabled, errors.FileMetadataError)
    return _is_unreachable(error) or any(isinstance(cause, own) for cause in _causes(error))


def _is_unreachable(error: BaseException) -> bool:
    """By module, since huggingface_hub has changed its HTTP library more than once."""
    return any(type(cause).__module__.startswith(("httpx", "httpcore")) for cause in _causes(error))


def explain(error: BaseException, name: str, revision: str | None = None, kind: str = "model") -> str:
    """`kind` is "model", "dataset" or "repository"."""
    hint = did_you_mean(name, {*ALIASES, *ALIASES.values()} - {name}) if kind == "model" else ""
    for cause in _causes(error):
        if isinstance(cause, errors.HFValidationError):
            return f"{name!r} is neither a folder nor a hub id like 'owner/name'.{hint}"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return offline(name, hint)
        if isinstance(cause, UnicodeEncodeError) and cause.encoding == "ascii":
            return f"Your hub token has a character that no token has. {_replace_token()}"
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM and not _is_unreachable(error):
            return (
                f"Can't store {name} in {constants.HF_HUB_CACHE}: {cause.strerror}. "
                "Make room there, or set HF_HUB_CACHE to another folder."
            )
        if isinstance(cause, errors.FileMetadataError):
            return f"What answers at {constants.ENDPOINT} is not a hub. Check HF_ENDPOINT, and any proxy or login page."
    if (answer := answer_in(error)) is not None:
        return _refused(answer, name, revision, kind, hint)
    if _is_unreachable(error):
        return (
            f"{name} is not all on this machine, and the hub can't be reached at {constants.ENDPOINT} "
            f"({first_line(error.__cause__ or error)}).{hint} Check the network and try again: whole files are kept."
        )
    return f"Can't fetch {name}: {first_line(error)}. Try again: whole files are kept."


def offline(name: str, hint: str = "") -> str:
    return f"{name} is not all on this machine, and HF_HUB_OFFLINE is set.{hint} Unset it to download."


def _refused(answer: Any, name: str, revision: str | None, kind: str, hint: str) -> str:
    status, code = answer.status_code, answer.headers.get("X-Error-Code")
    says = f"{status} {answer.headers.get('X-Error-Message') or answer.reason_phrase}".strip().rstrip(".")
    signed_in = "Authorization" in answer.request.headers
    if status == 401 and signed_in:
        return f"The hub rejects your token ({says}), even for what is public. {_replace_token()}"
    if code == "GatedRepo":
        page = f"{constants.ENDPOINT}/{'datasets/' * (kind == 'dataset')}{name}"
        then = "with the account that your token belongs to" if signed_in else f"and then {_SIGN_IN}"
        return f"{name} is gated. Accept its terms at {page} {then}."
    if code == "RevisionNotFound":
        return f"{name} has no revision {revision or 'main'!r}. Give a branch, a tag or a commit of it."
    if status == 403 and answer.request.method == "GET":
        host = answer.request.url.host
        return f"{host} refuses to send a file of {name} ({says}). Check that no firewall or proxy blocks it."
    if status == 403 and signed_in:
        return f"The hub refuses {name} to your token ({says}).{hint} Check the name, and the token's permissions."
    if status in (401, 403, 404):
        private = "ask for access" if signed_in else _SIGN_IN
        return (
            f"The {kind} {name!r} was not found: it is no folder here, and the hub doesn't offer it.{hint} "
            f"Check the spelling; if it is private, {private}."
        )
    if status == 429:
        limit = parse_ratelimit_headers(answer.headers)
        wait = str(answer.headers.get("Retry-After", "") if limit is None else limit.reset_in_seconds)
        when = f"in {wait} s" if wait.isdigit() else "in a few minutes"
        more = "" if signed_in else f", or {_SIGN_IN} for a higher limit"
        return f"The hub has had too many requests from you to give {name} ({says}). Try again {when}{more}."
    return f"The hub failed to give {name} ({says}). Try again later: whole files are kept."


def _replace_token() -> str:
    if os.environ.get("HF_TOKEN"):
        return "Put a new one in HF_TOKEN, or unset that."
    return "Replace it with `hf auth login`, or remove it with `hf auth logout`."
