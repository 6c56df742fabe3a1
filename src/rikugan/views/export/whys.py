"""Whys in a replay. Their reports are always whole. Their scores get a share of the budget, and past it give up
float32, then the tokens farthest from the prediction, and last level 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from rikugan.core.errors import SiteError
from rikugan.recording.recording import Recording
from rikugan.views.batches import render
from rikugan.views.contributions import ReportedWhy
from rikugan.views.export.packing import HEADER_BYTES, REPLAY_ID, pack, size_of_arrays
from rikugan.views.schema import ReplayArray, ViewQuery


def scores_within(rec: Recording, whys: Sequence[ReportedWhy], room: int) -> tuple[dict[str, ReplayArray], list[str]]:
    """The arrays, and what was left out of them. What one why doesn't need goes to the next."""
    arrays: dict[str, ReplayArray] = {}
    notes: dict[str, None] = {}
    for left, why in zip(range(len(whys), 0, -1), whys, strict=True):
        own, note = _scores(rec, why, room // left)
        room -= size_of_arrays(own)
        arrays |= own
        notes |= {note: None} if note else {}
    return arrays, list(notes)


def _scores(rec: Recording, why: ReportedWhy, room: int) -> tuple[dict[str, ReplayArray], str | None]:
    heat = {f"why/{why.id}/heat": pack(render(REPLAY_ID, rec, ViewQuery(view="heat"), why=why), half=False)}
    if (room := room - size_of_arrays(heat)) < 0:
        return {}, "To fit the size budget, a why has its report, but no scores to colour the model by."
    length, layers = why.scored(rec).stop, rec.shape.layers
    cell_bytes = (room - 2 * len(layers) * HEADER_BYTES) * 3 // 4  # base64
    cells = sum(layer.n_heads + (layer.n_experts or layer.d_mlp) for layer in layers)
    half = 4 * cells * length > cell_bytes
    count = max(0, min(length, cell_bytes // (2 * cells)))
    near = length if rec.shape.traits.generates else why.result.metadata["question"]["position"]
    kept = range(first := max(0, min(near - count // 2, length - count)), first + count)
    detail = dict(_details(rec, why, kept, half=half)) if kept else {}
    if not detail or size_of_arrays(detail) > room:
        return heat, "To fit the size budget, a why has scores for level 1 only."
    rounded = "To fit the size budget, a why's scores at levels 2 and 3 are rounded to float16"
    where = "" if count == length else f", and kept for tokens {kept[0]} to {kept[-1]} alone"
    return heat | detail, f"{rounded}{where}." if half else None


def _details(rec: Recording, why: ReportedWhy, kept: range, *, half: bool) -> Iterator[tuple[str, ReplayArray]]:
    for layer in range(rec.shape.n_layers):
        for view in ("heads", "mlp"):
            query = ViewQuery(view=view, layer=layer, start=kept.start, stop=kept.stop)
            with suppress(SiteError):  # a layer with no heads or no neurons
                yield f"why/{why.id}/{view}/{layer}", pack(render(REPLAY_ID, rec, query, why=why), half=half)
