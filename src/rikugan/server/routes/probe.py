"""What Probe needs beside the socket: its methods, pairs and their alignment, downloads, and ablations for Explore."""

from __future__ import annotations

import asyncio
import tempfile
from pathlib import Path
from typing import Any, Literal

from fastapi import APIRouter, Request
from starlette.responses import FileResponse

from rikugan.core.errors import ArgumentError, FileError, RikuganError
from rikugan.core.metrics import LogProb
from rikugan.engine.placing import targets
from rikugan.engine.scoring import terms_of
from rikugan.methods.causal.alignment import aligned, parts_of
from rikugan.methods.causal.pairs import read_pairs
from rikugan.model.binding import Binding
from rikugan.model.prompts import Encoded, Prompt, encode
from rikugan.server.calls import Call
from rikugan.server.common_messages import EditSpec
from rikugan.server.jobs import edits_of
from rikugan.server.probe_calls import prompt_of
from rikugan.server.probe_messages import MOST_PAIRS, AblationRequest, AlignedPair, AlignRequest, MethodInfo, PairSpec
from rikugan.server.probe_methods import METHODS
from rikugan.server.routes import Bench
from rikugan.server.routes.files import download

router = APIRouter(prefix="/probe")
_TWO_IMAGES = "a classifier's pair is two images, which only the library takes"


@router.get("/methods")
async def methods(bench: Bench) -> list[MethodInfo]:
    prober = bench.host.require()
    able, classifies = (await asyncio.to_thread(prober.describe))["capabilities"], prober.binding.classifies

    def reason(path: str, reads: str) -> str | None:
        if able[path]["available"]:
            return _TWO_IMAGES if classifies and (reads == "pairs" or path == "causal.steer") else None
        return able[path]["reason"]

    return [
        MethodInfo(
            id=name,
            **{field: getattr(method, field) for field in ("title", "group", "question", "reads", "answer")},
            needs_image=classifies or method.group == "Images",
            options=list(method.options),
            unavailable=reason(method.path, method.reads),
        )
        for name, method in METHODS.items()
    ]


@router.post("/align")
async def align(body: AlignRequest, bench: Bench) -> list[AlignedPair]:
    """Tokens only: the model isn't run."""
    binding = bench.host.require().binding
    return await asyncio.to_thread(lambda: [_aligned(binding, pair, body) for pair in body.pairs])


def _aligned(binding: Binding, pair: PairSpec, rule: AlignRequest) -> AlignedPair:
    shown: dict[str, Any] = {
        "clean": [],
        "corrupt": [],
        "clean_spans": {},
        "corrupt_spans": {},
        "answer": [],
        "wrong": [],
    }
    shown |= {"sources": None, "notices": [], "problem": None}
    prompts: dict[str, Encoded] = {}
    try:
        for side, text in (("clean", pair.clean), ("corrupt", pair.corrupt)):
            if text and not binding.classifies:  # never let a client's text be taken for a path
                made = prompt_of(text, None)
                prompts[side] = encode(binding, made.evaluate(None, None) if isinstance(made, Call) else made)
                shown[side] = binding.labels(prompts[side].ids, None)
                shown[f"{side}_spans"] = {name: list(at) for name, at in parts_of(prompts[side]) if name}
        for side, answer in (("answer", pair.answer), ("wrong", pair.wrong)):
            if answer and "clean" in prompts:
                terms_of(binding, LogProb(answer), prompts["clean"], shown["notices"])
                shown[side] = binding.labels(binding.vocabulary.answer_ids(answer, binding.shape.vocab_size), None)
        if len(prompts) == 2:
            shown["sources"] = aligned(binding, prompts["corrupt"], prompts["clean"], rule.align, rule.uneven).sources
    except RikuganError as error:
        shown["problem"] = str(error)
    return AlignedPair(**shown)


@router.put("/pairs")
async def upload_pairs(request: Request, name: str = "pairs.csv") -> list[PairSpec]:
    """The body is a file of pairs."""
    return await asyncio.to_thread(_parsed, await request.body(), name)


def _parsed(data: bytes, name: str) -> list[PairSpec]:
    with tempfile.TemporaryDirectory(prefix="rikugan-") as folder:
        file = Path(folder) / f"pairs{''.join(c for c in Path(name).suffix if c.isalnum() or c == '.')[:10]}"
        file.write_bytes(data)
        try:
            pairs = read_pairs(file)
        except FileError as error:
            raise FileError(str(error).replace(str(file), name[:200])) from None
    if len(pairs) > MOST_PAIRS:
        raise FileError(f"{name} has {len(pairs):,} pairs, and the page takes {MOST_PAIRS:,}. Use `rikugan patch`.")
    try:
        return [
            PairSpec.model_validate(
                {k: v.with_marks if isinstance(v, Prompt) else v for k, v in vars(pair).items() if k != "place"}
            )
            for pair in pairs
        ]
    except ValueError as error:
        raise FileError(f"{name} has a prompt that is neither text, token ids nor chat messages.") from error


@router.post("/ablation")
async def ablation(body: AblationRequest, bench: Bench) -> list[EditSpec]:
    prober, rec, (edit,) = bench.host.require(), await bench.readable(body.recording), edits_of([body.edit])
    if edit.op not in ("zero", "skip") or edit.keys is not None:
        raise ArgumentError("Only a head, a neuron or a layer has a mean to put in its place.")
    prompt = Encoded(rec.recipe.token_ids[: rec.n_positions], rec.recipe.spans, rec.recipe.bos, rec.recipe.media)
    choice: dict[str, Any] = {"positions": edit.positions, "heads": edit.heads, "neurons": edit.neurons}

    def replacements() -> list[EditSpec]:
        ablations = (
            prober.causal.ablate(s.name, "layer", mode=body.mode, seed=body.seed, **choice)
            for s in targets(edit, prober.shape)
        )
        return [EditSpec.model_validate(made.to_dict()) for each in ablations for made in each.edits(prompt)]

    return await asyncio.to_thread(replacements)


@router.get("/{key}/figure", response_class=FileResponse)
async def figure(
    key: str, bench: Bench, name: str | None = None, format: Literal["png", "svg"] = "png"
) -> FileResponse:
    result = bench.probes.result(key)
    return await download(f"figure.{format}", lambda path: result.plot(name).savefig(path, dpi=150))


@router.get("/{key}/table", response_class=FileResponse)
async def table(key: str, bench: Bench, name: str | None = None) -> FileResponse:
    result = bench.probes.result(key)
    return await download("result.csv", lambda path: result.to_csv(path, name))


@router.get("/{key}/file", response_class=FileResponse)
async def file(key: str, bench: Bench) -> FileResponse:
    """`rk.ProbeResult.load` opens it."""
    result = bench.probes.result(key)
    return await download("result.safetensors", lambda path: result.save(path.parent))
