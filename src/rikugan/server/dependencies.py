"""What a route is given."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from rikugan.server.models.held import HeldModel
from rikugan.server.workbench import Workbench


async def _bench(connection: HTTPConnection) -> Workbench:
    bench: Workbench = connection.app.state.bench
    return bench


Bench = Annotated[Workbench, Depends(_bench)]


async def _held(bench: Bench, model: str | None = None) -> HeldModel:
    return bench.models.get(model)


async def _maker(bench: Bench, recording: str | None = None, model: str | None = None) -> HeldModel:
    return await bench.model_for(model, recording)


async def _recording_key(bench: Bench, recording: str | None = None, model: str | None = None) -> str:
    return bench.resolve(recording, model)


Held = Annotated[HeldModel, Depends(_held)]
"""The model that `?model=` names, by default the current one."""
Maker = Annotated[HeldModel, Depends(_maker)]
"""The model that `?model=` names, or else the one that made `?recording=`, or else the current one."""
RecordingKey = Annotated[str, Depends(_recording_key)]
"""The id in `?recording=`, by default the latest of that model."""
