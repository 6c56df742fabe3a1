"""Listing, loading, choosing, describing and unloading models. An id may hold a slash, or be a held model's handle."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter

from rikugan.model.loading import hub
from rikugan.model.loading.catalog import CATALOG
from rikugan.server.dependencies import Bench, Held
from rikugan.server.errors import NotFoundError
from rikugan.server.jobs.job import Job
from rikugan.server.messages import LayerEntry, ModelEntry, SiteEntry, Status
from rikugan.server.models.held import HeldModel
from rikugan.server.workbench import Workbench
from rikugan.views.info import model_info
from rikugan.views.schema import ModelInfo

router = APIRouter()


@router.get("/health")
async def health(bench: Bench) -> dict[str, bool]:
    return {"ready": bench.models.current is not None and bench.models.loading is None}


@router.get("/status")
async def status(bench: Bench) -> Status:
    return bench.status()


@router.get("/models")
async def models(bench: Bench) -> list[ModelEntry]:
    """Recommended models, then the others that are on this machine. The hub is never asked."""
    cached = await asyncio.to_thread(hub.on_disk)
    loaded = [held.shape.name for held in bench.models.held]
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
async def check(bench: Bench, held: Held) -> Status:
    """The whole self-check, with an image where the model takes one."""

    def work() -> None:
        held.check = held.prober.check()

    await bench.jobs.submit(Job[None]("check", "model", model=held.handle, on_change=bench.announce), work).wait()
    return bench.status()


@router.post("/models/unload")
async def unload(bench: Bench, model: str | None = None) -> Status:
    """Cancel the model's jobs and free it. Its recordings stay viewable. The newest other one becomes current."""
    await bench.models.unload(model).wait()
    return bench.status()


@router.post("/models/{model_id:path}/unload")
async def unload_named(model_id: str, bench: Bench) -> Status:
    return await unload(bench, _loaded(bench, model_id).handle)


@router.post("/models/{model_id:path}/load")
async def load(model_id: str, bench: Bench, keep: bool = False) -> ModelInfo:
    """Answers when the model is ready and current. It replaces the current one, unless `keep` is given.

    If it can't be fetched, or doesn't fit, the present ones stay.
    """
    await bench.models.load(model_id, keep=keep).wait()
    return model_info(bench.models.get().shape)


@router.post("/models/{model_id:path}/use")
async def use(model_id: str, bench: Bench) -> Status:
    """Make a held model the current one."""
    bench.models.use(_loaded(bench, model_id))
    return bench.status()


@router.get("/models/{model_id:path}/info")
async def info(model_id: str, bench: Bench) -> ModelInfo:
    return model_info(_loaded(bench, model_id).shape)


@router.get("/models/{model_id:path}/layers")
async def layers(model_id: str, bench: Bench) -> list[LayerEntry]:
    shape = _loaded(bench, model_id).shape
    entries = [LayerEntry(layer=layer, sites=[]) for layer in range(shape.n_layers)]
    for site, path in shape.sites.items():
        if site.layer is not None:
            entry = SiteEntry(hook=site.name, hook_hf=path, axes=list(site.axes), shape=list(shape.dims(site)))
            entries[site.layer].sites.append(entry)
    return entries


def _loaded(bench: Workbench, model_id: str) -> HeldModel:
    if bench.models.held and bench.models.find(model_id) is None:
        raise NotFoundError(bench.models.why_not_held(model_id))
    return bench.models.get(model_id)
