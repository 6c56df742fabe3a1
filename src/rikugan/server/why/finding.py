"""Finding whys by their ids, while they are worked out or in the store. It needs no model."""

from __future__ import annotations

from collections.abc import Iterable

from rikugan.server.errors import NotFoundError
from rikugan.server.jobs.queue import JobQueue
from rikugan.server.probe.service import latest_result
from rikugan.views.contributions import ReportedWhy


async def why_named(jobs: JobQueue, key: str) -> ReportedWhy:
    """As far as it has come, or came."""
    if not ReportedWhy.is_in(result := await latest_result(jobs, key)):
        raise NotFoundError(f"The job {key:.40} is no why.")
    return ReportedWhy(key, result)


async def whys_named(jobs: JobQueue, keys: Iterable[str]) -> tuple[list[ReportedWhy], list[str]]:
    """Those that are there, and a note for an export if some aren't."""
    found, missing = [], 0
    for key in dict.fromkeys(keys):
        try:
            found.append(await why_named(jobs, key))
        except NotFoundError:
            missing += 1
    note = f"{missing} of the whys had no scores yet, or are no longer in the store, and were left out."
    return found, [note] if missing else []
