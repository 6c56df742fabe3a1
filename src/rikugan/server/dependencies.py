"""What a route is given."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from rikugan.server.models.held import HeldModel
from rikugan.server.session import Session


async def _session(connection: HTTPConnection) -> Session:
    session: Session = connection.app.state.session
    return session


SessionDep = Annotated[Session, Depends(_session)]


async def _held(session: SessionDep, model: str | None = None) -> HeldModel:
    return session.models.get(model)


async def _maker(session: SessionDep, recording: str | None = None, model: str | None = None) -> HeldModel:
    return await session.model_for(model, recording)


async def _recording_key(session: SessionDep, recording: str | None = None, model: str | None = None) -> str:
    return session.resolve(recording, model)


Held = Annotated[HeldModel, Depends(_held)]
"""The model that `?model=` names, by default the current one."""
Maker = Annotated[HeldModel, Depends(_maker)]
"""The model that `?model=` names, or else the one that made `?recording=`, or else the current one."""
RecordingKey = Annotated[str, Depends(_recording_key)]
"""The id in `?recording=`, by default the latest of that model."""
