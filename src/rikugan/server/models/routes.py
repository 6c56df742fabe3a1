"""Listing, loading, choosing, describing and unloading models. An id may hold a slash, or be a held model's handle."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter

from rikugan.model.loading import hub
from rikugan.model.loading.catalog import CATALOG
from rikugan.server.dependencies import Held, SessionDep
from rikugan.server.errors import NotFoundError
from rikugan.server.jobs.job import Job
from rikugan.server.models.held import HeldModel
from rikugan.server.models.messages import LayerEntry, ModelEntry, SiteEntry, Status
from rikugan.server.session import Session
from rikugan.views.info import model_info
from rikugan.views.schema import ModelInfo

router = APIRouter()


@router.get("/health")
async def health(session: SessionDep) -> dict[str, bool]:
    return {"ready": session.models.current is not None and session.models.loading is None}


@router.get("/status")
async def status(session: SessionDep) -> Status:
    return session.status()


@router.get("/models")
async def models(session: SessionDep) -> list[ModelEntry]:
    """Recommended models, then the others that are on this machine. The hub is never asked."""
    cached = await asyncio.to_thread(hub.on_disk)
    loaded = [held.shape.name for held in session.models.held]
    listed = {entry.id: entry for entry in CATALOG}
    return [
        ModelEntry(
            id=name,
            alias=listed[name].alias if name in listed else None,
            note=listed[name].note if name in listed else "",
            size_mb=listed[name].download_mb if name in listed else round(cached.get(name, 0) / 1e6),
            on_disk=name in cached or name in loaded,
            loaded=name in loaded,
        )
        for name in dict.fromkeys([*listed, *sorted(cached), *loaded])
    ]


@router.post("/models/check")
async def check(session: SessionDep, held: Held) -> Status:
    """The whole self-check, with an image where the model takes one."""

    def work() -> None:
        held.check = held.prober.check()

    await session.jobs.submit(Job[None]("check", "model", model=held.handle, on_change=session.announce), work).wait()
    return session.status()


@router.post("/models/unload")
async def unload(session: SessionDep, model: str | None = None) -> Status:
    """Cancel the model's jobs and free it. Its recordings stay viewable. The newest other one becomes current."""
    await session.models.unload(model).wait()
    return session.status()


@router.post("/models/{model_id:path}/unload")
async def unload_named(model_id: str, session: SessionDep) -> Status:
    return await unload(session, _loaded(session, model_id).handle)


@router.post("/models/{model_id:path}/load")
async def load(model_id: str, session: SessionDep, keep: bool = False, base: str | None = None) -> ModelInfo:
    """Answers when the model is ready and current. It replaces the current one, unless `keep` is given.

    An id may end in @ and a revision. `base` names an adapter's base model.
    If it can't be fetched, or doesn't fit, the present ones stay.
    """
    await session.models.load(model_id, keep=keep, base=base or None).wait()
    return model_info(session.models.get().shape)


@router.post("/models/{model_id:path}/use")
async def use(model_id: str, session: SessionDep) -> Status:
    """Make a held model the current one."""
    session.models.use(_loaded(session, model_id))
    return session.status()


@router.get("/models/{model_id:path}/info")
async def info(model_id: str, session: SessionDep) -> ModelInfo:
    return model_info(_loaded(session, model_id).shape)


@router.get("/models/{model_id:path}/layers")
async def layers(model_id: str, session: SessionDep) -> list[LayerEntry]:
    shape = _loaded(session, model_id).shape
    entries = [LayerEntry(layer=layer, sites=[]) for layer in range(shape.n_layers)]
    for site, path in shape.sites.items():
        if site.layer is not None:
            entry = SiteEntry(hook=site.name, hook_hf=path, axes=list(site.axes), shape=list(shape.dims(site)))
            entries[site.layer].sites.append(entry)
    return entries


def _loaded(session: Session, model_id: str) -> HeldModel:
    if session.models.held and session.models.find(model_id) is None:
        raise NotFoundError(session.models.why_not_held(model_id))
    return session.models.get(model_id)
