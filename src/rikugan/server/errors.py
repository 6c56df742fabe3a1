"""The server's own errors, and how any error reads on the wire."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rikugan.core.errors import CancelledError, DetachedError, MemoryBudgetError, RikuganError, for_page, remedy_of
from rikugan.core.memory import as_budget_error
from rikugan.server.common_messages import RemedyInfo
from rikugan.server.messages import Problem

log = logging.getLogger("rikugan")


class NoModelError(RikuganError):
    """The request needs a model, and none is loaded."""


class NotFoundError(RikuganError):
    """No such recording, model or investigation."""


class ExistsError(RikuganError):
    """Going on would replace something that was saved."""


class ForbiddenError(RikuganError):
    """The path is outside the folders that the server was given."""


class BusyError(RikuganError):
    """Too much is waiting already."""


class MessageError(RikuganError):
    """A client's message is malformed."""


_STATUS: dict[type[Exception], int] = {
    ForbiddenError: 403,
    NotFoundError: 404,
    NoModelError: 409,
    DetachedError: 409,
    CancelledError: 409,
    MemoryBudgetError: 413,
    MessageError: 422,
    BusyError: 429,
}


def status_of(error: Exception) -> int:
    error = as_budget_error(error)
    return _STATUS.get(type(error), 400 if isinstance(error, RikuganError) else 500)


def problem(error: Exception, request: int | None = None) -> Problem:
    if isinstance(error := as_budget_error(error), RikuganError):
        remedy, detail = remedy_of(error), _encodable(for_page(error))
        offered = None if remedy is None else RemedyInfo(action=remedy.action, subject=_encodable(remedy.subject))
        return Problem(request=request, code=type(error).__name__, detail=detail, remedy=offered)
    log.error("A request failed", exc_info=error)
    detail = f"Rikugan hit a fault of its own ({type(error).__name__}: {error}). The server's log has the details."
    return Problem(request=request, code="InternalError", detail=_encodable(detail))


def malformed(found: Sequence[Mapping[str, Any]]) -> MessageError:
    """pydantic's findings as one sentence."""
    causes = (": ".join(filter(None, (".".join(map(str, item["loc"])), item["msg"]))) for item in found[:3])
    return MessageError(f"The message is malformed. {'; '.join(causes)[:600]}.")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
