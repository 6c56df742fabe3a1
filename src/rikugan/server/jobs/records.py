"""What the store keeps of a job: how it stood when it was queued, and then how it ended and what it made."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psutil
from cachetools import FIFOCache
from pydantic import BaseModel, ValidationError

from rikugan.core.results.result import ProbeResult
from rikugan.server.errors import NotFoundError, log
from rikugan.server.jobs.job import CHECKPOINTED, Job
from rikugan.server.jobs.messages import JobStatus
from rikugan.store.artifacts import JOBS, RESULTS, Store
from rikugan.store.results import put_result

_MOST_UNSTORED = 64
_MOST_READ = 2


class JobRecord(BaseModel):
    status: JobStatus
    request: dict[str, Any] | None = None
    """Of a job that can be resumed."""
    has_result: bool = False
    """Whether the store's result of this id is this job's."""
    process: tuple[int, float] | None = None
    """Until it ends: the id of its server's process, and when that started."""


class JobRecords:
    """Every method but `begin` reads or writes files."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="rikugan-records")
        self._process = (psutil.Process().pid, psutil.Process().create_time())
        self._unstored = FIFOCache[str, tuple[JobRecord, ProbeResult | None]](_MOST_UNSTORED)
        """What a full or read-only disk refused."""
        self._read = lru_cache(_MOST_READ)(lambda path, _version: ProbeResult.load(path))
        """Every page of a large result asks for it again."""

    def begin(self, job: Job[Any]) -> Future[None]:
        return self._writer.submit(self._put, JobRecord(status=job.status(), request=_kept(job), process=self._process))

    def end(self, job: Job[Any], *, interrupted: bool) -> None:
        """A job that the server's own stop has cancelled is `interrupted`."""
        status, result = job.status(job.outcome), job.result if job.outcome != "failed" else None
        status.result = result if isinstance(result, BaseModel) else None  # type: ignore[assignment]
        if interrupted and status.state == "cancelled":
            status = _interrupted(status)
        made = result if isinstance(result, ProbeResult) else None
        self._put(JobRecord(status=status, request=_kept(job), has_result=made is not None), made)

    def _put(self, record: JobRecord, result: ProbeResult | None = None) -> None:
        key = record.status.id
        try:
            if result is not None:
                put_result(self._store, key, result)
            with self._store.writing(JOBS, key) as draft:  # with no fsync, which every run would wait for
                draft.write_text(record.model_dump_json(), encoding="utf-8")
            self._unstored.pop(key, None)
        except Exception as error:  # the job has ended, whatever happens here
            log.warning("The job %s is kept only until the server stops. %s", key, error)
            self._unstored[key] = (record, result)

    def get(self, key: str) -> JobRecord:
        """Of a job that this server isn't running."""
        try:
            record = self._unstored.get(key, (None,))[0] or JobRecord.model_validate(self._store.get_json(JOBS, key))
        except ValidationError:
            raise NotFoundError(f"This server knows of no job {key:.40}. Run it again.") from None
        if record.process is None:
            return record
        if _is_running(*record.process):
            raise NotFoundError(f"The job {key} is another server's, and has not ended.")
        return record.model_copy(update={"status": _interrupted(record.status)})

    def result(self, key: str) -> ProbeResult:
        """Of a job whose record `has_result`."""
        if (result := self._unstored.get(key, (None, None))[1]) is not None:
            return result
        if (path := self._store.find(RESULTS, key)) is None:
            raise NotFoundError(f"The result {key} was dropped to keep the store within its budget. Run it again.")
        stat = path.stat()
        return self._read(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))

    def latest(self, most: int) -> list[JobStatus]:
        """The jobs that ended last, newest first, without their results."""
        times = {}
        for path in self._store.paths(JOBS):
            with suppress(OSError):
                times[path.stem] = path.stat().st_mtime_ns
        found = []
        for key in sorted(times, key=times.__getitem__, reverse=True)[:most]:
            with suppress(NotFoundError):
                found.append(self.get(key).status.model_copy(update={"result": None}))
        return found


def _kept(job: Job[Any]) -> dict[str, Any] | None:
    return job.request.model_dump(mode="json") if job.request is not None and job.kind in CHECKPOINTED else None


def _interrupted(status: JobStatus) -> JobStatus:
    resumable = status.kind in CHECKPOINTED
    advice = "Resume it, and it goes on from its checkpoint, if it has one." if resumable else "Run it again."
    error = f"The server stopped before this had finished. {advice}"
    return status.model_copy(
        update={"state": "failed", "error": error, "error_code": "Interrupted", "resumable": resumable}
    )


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < 1 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
