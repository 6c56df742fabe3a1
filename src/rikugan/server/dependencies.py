"""What a route is given."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from rikugan.server.errors import NoModelError
from rikugan.server.models.held import HeldModel
from rikugan.server.workbench import Workbench


async def _bench(connection: HTTPConnection) -> Workbench:
    bench: Workbench = connection.app.state.bench
    return bench


Bench = Annotated[Workbench, Depends(_bench)]


async def _held(bench: Bench, model: str | None = None) -> HeldModel:
    host, prober = bench.host, bench.host.require()
    if model not in (None, handle := prober.shape.fingerprint):
        raise NoModelError(f"The model {model:.80} is not loaded. Load it first.")
    return HeldModel(handle, prober, host.require_lenses(), host.require_pruner(), host.indexes)


Held = Annotated[HeldModel, Depends(_held)]
"""The model that `?model=` names, by default the current one."""
