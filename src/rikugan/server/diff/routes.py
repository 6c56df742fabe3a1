"""What Diff needs beside its jobs: the text of a scan, and where exports go."""

from __future__ import annotations

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from rikugan.server.dependencies import SessionDep
from rikugan.server.diff import scans
from rikugan.server.diff.messages import DiffPlace, ScanContext, ScanWindow
from rikugan.server.diff.results import StoredDiff

router = APIRouter(prefix="/diff")


async def _stored(key: str, session: SessionDep) -> StoredDiff:
    return await asyncio.to_thread(StoredDiff.named, session.jobs.records, key)


Stored = Annotated[StoredDiff, Depends(_stored)]


@router.get("")
async def place(session: SessionDep) -> DiffPlace:
    return DiffPlace(export_folder=str(session.settings.folders[0].resolve()))


@router.get("/{key}/windows")
async def windows(scan: Stored, page: int = 0) -> list[ScanWindow]:
    """A page has the scan's `windows_a_page`."""
    return await asyncio.to_thread(scans.page_of, scan, page)


@router.get("/{key}/contexts")
async def contexts(scan: Stored, token: Annotated[int, Query(ge=0, lt=2**31)]) -> list[ScanContext]:
    """Up to 16 places where the models disagree most after this token."""
    return await asyncio.to_thread(scans.contexts_of, scan, token)
