"""Work that the server keeps: investigations, which the user names and saves, and each tab's, which the page sends."""

from __future__ import annotations

import asyncio
import json

from fastapi import APIRouter, Response

from rikugan.core.errors import OtherModelError
from rikugan.core.files import reserved
from rikugan.server.dependencies import SessionDep
from rikugan.server.errors import ExistsError, NoModelError, NotFoundError
from rikugan.server.messages import InvestigationEntry, SavedInvestigation
from rikugan.server.saving import investigations
from rikugan.store.investigations import Investigation, gathered, unpacked
from rikugan.store.schema import ArtifactId, TabEntry, TabState, TabUpdate, TabWork

router = APIRouter()


@router.get("/investigations")
async def list_investigations(session: SessionDep) -> list[InvestigationEntry]:
    return await asyncio.to_thread(investigations.listed, session.settings.folders)


@router.put("/investigations/{name:path}")
async def save_investigation(
    name: str, body: TabState, session: SessionDep, replace: bool = False, over: float | None = None
) -> SavedInvestigation:
    """`replace` overwrites any investigation of that name, and `over` only the one that was `modified` at that time."""
    path = investigations.path_of(name, session.settings.folders)
    with reserved(path) as file:
        if path.exists() and not replace and investigations.entry_of(path).modified != over:
            why = "exists already" if over is None else "has been saved from elsewhere since this tab last had it"
            raise ExistsError(f"The investigation {name!r} {why}. Choose another name.")
        saved = await asyncio.to_thread(gathered, session.store, body)
        for key in body.recordings:
            try:
                saved.recordings[key] = await session.recording(key)
            except (NoModelError, OtherModelError):
                if (entry := await asyncio.to_thread(session.ring.recipe, key)) is None:
                    raise
                saved.recipes[key] = entry
        await asyncio.to_thread(saved.save, file)
        missing = [key for key in (*body.results, *body.images) if key not in {*saved.results, *saved.image_files}]
        return SavedInvestigation(**dict(investigations.entry_of(path)), missing=missing)


@router.post("/investigations/{name:path}/open", response_model_exclude_defaults=True)
async def open_investigation(name: str, session: SessionDep) -> TabState:
    """Put its recordings, results and images back under their ids, and return the tab's state."""

    def unpack() -> TabState:
        saved = Investigation.load(investigations.existing(name, session.settings.folders))
        for key, recording in saved.recordings.items():
            session.ring.put(key, session.models.attach(recording))
            for held in session.models.held:
                held.lenses.forget(key)
        return unpacked(session.store, saved)

    return await asyncio.to_thread(unpack)


@router.get("/tabs")
async def list_tabs(session: SessionDep) -> list[TabEntry]:
    """The latest work of tabs, open or closed, newest first."""
    return await asyncio.to_thread(session.tabs.listed)


@router.get("/tabs/{key}", response_model=TabWork)
async def read_tab(key: ArtifactId, session: SessionDep) -> Response:
    if (work := await asyncio.to_thread(session.tabs.get, key)) is None:
        raise NotFoundError("This server no longer has that work. Choose another from the File menu.")
    return Response(json.dumps(dict(work)), media_type="application/json")  # typed text may hold half a character


@router.put("/tabs/{key}")
async def keep_tab(key: ArtifactId, body: TabUpdate, session: SessionDep) -> TabEntry:
    """The answer has a new `id` if another tab has written under this one, whose work stays as it is."""
    return await asyncio.to_thread(session.tabs.put, key, body)


@router.delete("/tabs/{key}")
async def forget_tab(key: ArtifactId, session: SessionDep) -> list[TabEntry]:
    await asyncio.to_thread(session.tabs.remove, key)
    return await list_tabs(session)
