"""What a route is given."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from rikugan.server.workbench import Workbench


async def _bench(connection: HTTPConnection) -> Workbench:
    bench: Workbench = connection.app.state.bench
    return bench


Bench = Annotated[Workbench, Depends(_bench)]
