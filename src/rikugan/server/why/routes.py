"""What is made of a why: downloads, and edits of its parts. A why is asked for as a job."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Depends
from starlette.responses import FileResponse

from rikugan.core.errors import ArgumentError
from rikugan.methods.why.features.export import graph_json, write_graph
from rikugan.methods.why.graph.result import WhyGraph
from rikugan.server.common_messages import EditSpec
from rikugan.server.dependencies import SessionDep
from rikugan.server.saving.routes import download
from rikugan.server.why.finding import why_named
from rikugan.server.why.messages import ScaleParts
from rikugan.server.why.scaling import specs_of
from rikugan.views.contributions import ReportedWhy

router = APIRouter(prefix="/whys/{key}")


async def _why(key: str, session: SessionDep) -> ReportedWhy:
    return await why_named(session.jobs, key)


Named = Annotated[ReportedWhy, Depends(_why)]


@router.get("/file", response_class=FileResponse)
async def why_file(why: Named) -> FileResponse:
    """`rk.Why.load` opens it."""
    return await download("result.safetensors", lambda path: why.result.save(path.parent))


@router.get("/table", response_class=FileResponse)
async def why_table(why: Named, name: str = "token") -> FileResponse:
    """One of its tensors, such as `token`, `head` or `neuron`."""
    return await download("why.csv", lambda path: why.result.to_csv(path, name))


@router.get("/figure", response_class=FileResponse)
async def why_figure(why: Named, format: Literal["png", "svg"] = "png", name: str | None = None) -> FileResponse:
    """By default its graph, or until it has one, its tokens' scores. `name` is one of its result's figures."""

    def draw(path: Path) -> None:
        report = why.report
        figure = why.result.plot(name) if name or report.diagram is None else WhyGraph.from_report(report).plot()
        figure.savefig(path, dpi=150)

    return await download(f"why.{format}", draw)


@router.get("/circuit", response_class=FileResponse)
async def why_circuit(why: Named) -> FileResponse:
    """Its graph as circuit-tracer's JSON."""
    if (report := why.report).diagram is None:
        raise ArgumentError("This why has no graph yet.")
    graph = graph_json(report.diagram, report.question, report.tokens, why.result.metadata)

    def write(path: Path) -> None:
        write_graph(path, graph)

    return await download("circuit.json", write)


@router.post("/edits")
async def why_edits(why: Named, body: ScaleParts) -> list[EditSpec]:
    """The edits that scale just these parts, for `rerun` or `branch`."""
    return specs_of(why, body)
