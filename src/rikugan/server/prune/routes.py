"""What Prune needs beside the socket: what can be removed, and the text to measure on."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request

from rikugan.model.surgery import why_not_prunable
from rikugan.server import corpora
from rikugan.server.dependencies import Held, SessionDep
from rikugan.server.prune.messages import CorpusEntry, Prunable

router = APIRouter()


@router.get("/prune")
async def prunable(session: SessionDep, held: Held) -> Prunable:
    binding = held.prober.binding
    blocks, stacks = binding.parts.blocks, binding.stacks
    # Both halves of a decoder's block count all of it, since they go together.
    wholes = (blocks[n if stacks is None else stacks.layers_of_block(n)[0]].whole for n in range(len(blocks)))
    return Prunable(
        problem=why_not_prunable(binding),
        layer_parameters=[sum(weight.numel() for weight in whole.module.parameters()) for whole in wholes],
        fixed=[layer for layer, block in enumerate(blocks) if block.deepstack],
        export_folder=str(session.settings.folders[0].resolve()),
    )


@router.get("/corpora")
async def list_corpora(session: SessionDep) -> list[CorpusEntry]:
    return await asyncio.to_thread(corpora.entries, session.settings.folders)


@router.put("/corpora")
async def upload_corpus(request: Request, name: str = "corpus.txt") -> CorpusEntry:
    """The body is a file of text."""
    return await asyncio.to_thread(corpora.upload, await request.body(), name)


@router.delete("/corpora")
async def remove_corpus(source: str, session: SessionDep) -> list[CorpusEntry]:
    """Only an upload can be removed."""
    await asyncio.to_thread(corpora.remove, source)
    return await list_corpora(session)
