"""Listing, loading, describing and unloading models. An id may hold a slash."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter

from rikugan.model.loading import hub
from rikugan.model.loading.catalog import CATALOG, full_id
from rikugan.model.shape import ModelShape
from rikugan.server.dependencies import Bench
from rikugan.server.errors import NotFoundError
from rikugan.server.messages import LayerEntry, ModelEntry, SiteEntry, Status
from rikugan.server.workbench import Workbench
from rikugan.views.info import model_info
from rikugan.views.schema import ModelInfo

router = APIRouter()


@router.get("/health")
async def health(bench: Bench) -> dict[str, bool]:
    return {"ready": bench.host.prober is not None and bench.host.loading is None}


@router.get("/status")
async def status(bench: Bench) -> Status:
    return bench.status()


@router.get("/models")
async def models(bench: Bench) -> list[ModelEntry]:
    """Recommended models, then the others that are on this machine. The hub is never asked."""
    cached = await asyncio.to_thread(hub.on_disk)
    loaded = None if bench.host.prober is None else bench.host.prober.shape.name
    listed = {entry.id: entry for entry in CATALOG}
    return [
        ModelEntry(
            id=name,
            alias=listed[name].alias if name in listed else None,
            note=listed[name].note if name in listed else "",
            size_mb=listed[name].download_mb if name in listed else round(cached.get(name, 0) / 1e6),
            on_disk=name in cached or name == loaded,
            loaded=name == loaded,
        )
        for name in dict.fromkeys([*listed, *sorted(cached), *filter(None, [loaded])])
    ]


@router.post("/models/check")
async def check(bench: Bench) -> Status:
    await bench.host.run_check().wait()
    return bench.status()


@router.post("/models/unload")
async def unload(bench: Bench) -> Status:
    """Cancel every job and free the model. Its recordings stay viewable."""
    if bench.host.loading is None:
        bench.host.require()
    await bench.host.unload().wait()
    return bench.status()


@router.post("/models/{model_id:path}/unload")
async def unload_named(model_id: str, bench: Bench) -> Status:
    _loaded(bench, model_id)
    return await unload(bench)


@router.post("/models/{model_id:path}/load")
async def load(model_id: str, bench: Bench) -> ModelInfo:
    """Answers when the model is ready. If it can't be fetched, the present one stays."""
    await bench.host.load(model_id).wait()
    return model_info(bench.host.require().shape)


@router.get("/models/{model_id:path}/info")
async def info(model_id: str, bench: Bench) -> ModelInfo:
    return model_info(_loaded(bench, model_id))


@router.get("/models/{model_id:path}/layers")
async def layers(model_id: str, bench: Bench) -> list[LayerEntry]:
    shape = _loaded(bench, model_id)
    entries = [LayerEntry(layer=layer, sites=[]) for layer in range(shape.n_layers)]
    for site, path in shape.sites.items():
        if site.layer is not None:
            entry = SiteEntry(hook=site.name, hook_hf=path, axes=list(site.axes), shape=list(shape.dims(site)))
            entries[site.layer].sites.append(entry)
    return entries


def _loaded(bench: Workbench, model_id: str) -> ModelShape:
    shape = bench.host.require().shape
    if not any(f"/{shape.name}".endswith(f"/{name.strip('/')}") for name in (model_id, full_id(model_id))):
        raise NotFoundError(f"{model_id} is not loaded; {shape.name} is. Load it first.")
    return shape
