"""Choosing the executor that a `cluster=` argument asks for."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from rikugan.core.errors import ClusterError
from rikugan.jobs.executor import Executor
from rikugan.model.binding.binding import Binding

Cluster = Any
"""A scheduler's address, a `distributed.Client`, a cluster object, or None for this process."""


@contextmanager
def executor_for(
    binding: Binding, cluster: Cluster, cancel: threading.Event | None = None, *, beside: Binding | None = None
) -> Iterator[Executor]:
    """`beside` is a second model that the work holds, which workers then load too."""
    if cluster is None:
        yield Executor(binding, cancel)
        return
    if find_spec("distributed") is None:
        raise ClusterError("A cluster needs the `cluster` extra: pip install 'rikugan-workbench[cluster]'.")
    from rikugan.jobs.cluster import ClusterExecutor, connected
    from rikugan.jobs.remote import RequiredModel

    wanted = {each: RequiredModel.of(each) for each in (binding, beside) if each is not None}
    with connected(cluster) as client:
        yield ClusterExecutor(binding, cancel, client, wanted)
