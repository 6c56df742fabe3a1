"""The executor on Dask. Dask runs a lost shard again; this bounds what is in flight, and never waits for ever."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import sys
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError as FutureCancelled
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pickle import dumps, loads
from typing import Any, NamedTuple

import distributed
from distributed import Client, KilledWorker, Security
from distributed.comm import connect
from distributed.versions import VersionMismatchWarning

from rikugan.core.errors import ArgumentError, ClusterError, RikuganError
from rikugan.core.memory import as_budget_error
from rikugan.core.progress import stop_if_cancelled
from rikugan.core.text import first_line
from rikugan.jobs.executor import Executor, Item, Part, TaskContext, Within
from rikugan.jobs.remote import RequiredModel, packed
from rikugan.model.binding.binding import Binding

CONNECT_SECONDS = 4
_PATIENCE = "RIKUGAN_CLUSTER_WAIT"
_POLL_SECONDS = 0.5
_SHARDS_PER_WORKER = 2
_KEPT = "An index, or a lens fit with a file, keeps its finished shards: the same call goes on from there."


class _Sent(NamedTuple):
    shard: Any
    worker: str
    future: Any


@contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    """A client of the caller's is left open."""
    if isinstance(cluster, Client):
        if cluster.asynchronous or cluster.status != "running":
            raise ClusterError("This Dask client is closed, asynchronous, or has lost its scheduler. Make a new one.")
        yield cluster
        return
    address = getattr(cluster, "scheduler_address", cluster)
    if not isinstance(address, str) or not address.strip():
        raise ArgumentError(f"cluster= takes an address such as 'tcp://host:8786', or a Client, not {cluster!r:.80}.")
    try:
        if isinstance(cluster, str):
            with ThreadPoolExecutor(1) as apart:  # a notebook has an event loop running already
                apart.submit(asyncio.run, _greet(address)).result()
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):  # checked later
            client = Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except ClusterError:
        raise
    except Exception as error:  # whatever answers there, if anything does, may not be Dask
        raise ClusterError(
            f"Can't reach a Dask scheduler at {address} ({first_line(error)}). Start one with `dask scheduler` and "
            "give the address that it prints, or leave out the cluster to work in this process."
        ) from error
    try:
        yield client
    finally:
        # Closing a client that has lost its scheduler logs a long traceback, beside the error that says so.
        log, lost = logging.getLogger("distributed.client"), client.status != "running"
        log.addFilter(quiet := lambda _: not lost)
        with suppress(OSError):
            client.close(timeout=CONNECT_SECONDS)
        log.removeFilter(quiet)


async def _greet(address: str) -> None:
    """A `Client` that meets a malformed address, or lacks its certificates, stays half open and hangs at exit."""
    line = await connect(address, timeout=CONNECT_SECONDS, **Security().get_connection_args("client"))
    try:  # nor does one get far with a scheduler of another release
        await line.write({"op": "versions", "reply": True})
        _require_same_versions(f"The scheduler at {address}", await asyncio.wait_for(line.read(), CONNECT_SECONDS))
    finally:
        await line.close()


class ClusterExecutor(Executor):
    def __init__(
        self, binding: Binding, cancel: threading.Event | None, client: Any, wanted: dict[Binding, RequiredModel]
    ) -> None:
        super().__init__(binding, cancel)
        self._client, self._address = client, client.scheduler.address
        self._bindings, self._wanted = list(wanted), dumps(list(wanted.values()))
        try:
            self._patience = max(_POLL_SECONDS, float(setting := os.environ.get(_PATIENCE) or 60))
        except ValueError as error:
            raise ArgumentError(f"{_PATIENCE} is {setting!r}, but it must be a number of seconds.") from error
        self._compared: set[str] = set()
        _require_same_versions(f"The scheduler at {self._address}", self._ask("versions"))

    def n_workers(self) -> int:
        return len(self._workers())

    def map(
        self, work: Callable[[TaskContext, Item], Part], shards: Iterable[Item], within: Within | None = None
    ) -> Generator[tuple[Item, Part]]:
        job, remaining, flying = secrets.token_hex(8), iter(shards), deque[_Sent]()
        shared = self._submit(bytes, packed(work, self._bindings))  # unlike scattered data, a task outlives its worker
        try:
            while True:
                workers = self._workers()
                for shard in islice(remaining, max(0, _SHARDS_PER_WORKER * len(workers) - len(flying))):
                    busy = Counter(sent.worker for sent in flying if not sent.future.done())
                    given = Counter(sent.worker for sent in flying)
                    worker = min(workers, key=lambda name: (given[name] > 0, busy[name]))
                    arguments = (job, self._wanted, shared, packed(shard, self._bindings))
                    future = self._submit(_entry(), *arguments, workers=[worker], allow_other_workers=True)
                    flying.append(_Sent(shard, worker, future))
                if not flying:
                    return
                part = loads(self._result(flying[0].future))
                yield flying.popleft().shard, part
        finally:
            for future in (*(sent.future for sent in flying), shared):
                future.release()

    def _submit(self, function: Callable[..., Any], *arguments: Any, **placing: Any) -> Any:
        with self._talking(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, key=f"rikugan-{secrets.token_hex(8)}", **placing)

    def _result(self, future: Any) -> bytes:
        while True:
            deadline = time.monotonic() + _POLL_SECONDS
            while not future.done() and time.monotonic() < deadline:  # Dask's `wait` needs a default client
                time.sleep(0.002)
            with self._talking(), suppress(TimeoutError):  # a result can be lost with its worker, and is made again
                if future.status == "error":
                    raise _explained(future.exception())
                if future.done():
                    return future.result(timeout=self._patience)
            self._workers()

    def _ask(self, question: str, **details: Any) -> Any:
        with self._talking():
            asking = getattr(self._client.scheduler, question)
            return self._client.sync(asking, callback_timeout=self._patience, **details)

    def _workers(self) -> list[str]:
        """At least one that takes work. They may be starting, restarting, queued or paused, so they are waited for."""
        deadline = time.monotonic() + self._patience
        while True:
            stop_if_cancelled(self.cancel)
            if found := sorted(self._ask("ncores_running") or self._busy()):
                self._compare(found)
                return found
            if time.monotonic() > deadline:
                raise ClusterError(f"{self._why_no_workers()} {_KEPT}")
            time.sleep(_POLL_SECONDS)

    def _busy(self) -> list[str]:
        """A worker that pauses for lack of memory still finishes its shard, and may then go on."""
        stacks = self._ask("broadcast", msg={"op": "call_stack"}, on_error="ignore")
        return [worker for worker, stack in stacks.items() if stack]

    def _compare(self, workers: list[str]) -> None:
        if new := sorted(set(workers) - self._compared):
            answers = self._ask("broadcast", msg={"op": "versions"}, workers=new, on_error="ignore")
            for worker, versions in answers.items():
                _require_same_versions(f"The worker at {worker}", versions)
                self._compared.add(worker)

    def _why_no_workers(self) -> str:
        if self._ask("ncores"):
            return (
                f"Every worker at {self._address} has been paused for {self._patience:g} s, which Dask does when one "
                "holds 80% of its memory limit. Start fewer on a machine, or raise their --memory-limit."
            )
        return (
            f"The scheduler at {self._address} has had no workers for {self._patience:g} s. Start some with "
            f"`dask worker {self._address}` from the same version of Dask, or set {_PATIENCE} to wait longer."
        )

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RikuganError:
            raise
        except (Exception, FutureCancelled) as error:
            # A client that has lost its scheduler fails in many ways, depending on how far it has got with closing.
            if self._client.status == "running" and not isinstance(error, OSError | FutureCancelled):
                raise
            raise ClusterError(f"The scheduler at {self._address} was lost, or dropped this job. {_KEPT}") from error


def _require_same_versions(who: str, versions: Any) -> None:
    """Dask only warns. But its messages change between releases, and code sent to another Python can crash it."""
    python, dask = (str(versions["packages"][name]) for name in ("python", "distributed"))
    theirs = f"Python {'.'.join(python.split('.')[:2])} and distributed {dask}"
    ours = f"Python {sys.version_info.major}.{sys.version_info.minor} and distributed {distributed.__version__}"
    if theirs != ours:
        raise ClusterError(f"{who} has {theirs}, but this process has {ours}. Install the same on every machine.")


def _entry() -> Callable[..., bytes]:
    """A nested function is sent as code, so the scheduler never imports Rikugan or torch."""

    def shard(*arguments: Any) -> bytes:
        from rikugan.jobs.remote import run_shard

        return run_shard(*arguments)

    return shard


def _explained(error: BaseException) -> RikuganError:
    if isinstance(error, Exception) and isinstance(known := as_budget_error(error), RikuganError):
        return known
    if isinstance(error, KilledWorker):
        cause = "Several workers died on the same shard, most often for lack of memory. Raise their --memory-limit"
    elif isinstance(error, ImportError):
        cause = f"A worker lacks a package ({error}). Install the same environment on every machine"
    else:
        cause = f"A worker failed with {type(error).__name__}: {first_line(error)}"
    explained = ClusterError(f"{cause}. {_KEPT}")
    explained.__cause__ = error
    return explained
