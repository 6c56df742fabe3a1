"""A recording's views packed to be explored with no server, within a size budget.

Over budget, it gives up the least useful thing first: float32, then the streams behind `cut coronal`, then the detail
of ever more of the tokens farthest from where the output is read: the earliest, or for a classifier the last. Level 1
is always whole. The replay lists what it gave up.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rikugan.core.errors import ArgumentError, DetachedError, SiteError, UnsupportedModelError
from rikugan.core.files import size_text
from rikugan.model import sites
from rikugan.recording.recording import Recording
from rikugan.views import quantities
from rikugan.views.batches import Batch, render
from rikugan.views.chat_schema import ChatReplay
from rikugan.views.connections import connections
from rikugan.views.info import candidates, recording_info
from rikugan.views.schema import Replay, ReplayArray, ReplayConnections, Unit, ViewQuery

FORMAT_VERSION = 1
_ID = "replay"
_MOST_CONNECTED_LAYERS = 12
_UNAVAILABLE = (SiteError, DetachedError, UnsupportedModelError)


@dataclass(frozen=True)
class _Plan:
    half: bool
    streams: bool
    detailed: range
    """The positions with detail."""


def build(rec: Recording, budget_bytes: int, chat: ChatReplay | None = None) -> Replay:
    length = rec.n_positions
    heat = render(_ID, rec, ViewQuery(view="heat"))
    heat.header.info = heat.header.predictions = None
    replay = Replay(
        format_version=FORMAT_VERSION,
        info=recording_info(_ID, rec),
        predictions=candidates(rec, range(length), 5),
        arrays={"heat": _pack(heat, half=False)},
        connections=[],
        omitted=[],
        chat=chat,
    )
    if (least := _size(replay)) + 1000 > budget_bytes:
        raise ArgumentError(
            f"Level 1 of this recording{' and its chat' if chat else ''} alone needs {size_text(least)} beside the "
            f"page itself, and the budget leaves {size_text(max(0, budget_bytes))}. "
            "Raise max_mb, or export a shorter recording."
        )
    linked = _connections(rec)
    for plan in _plans(rec, budget_bytes - least):
        attempt = replay.model_copy(
            update={
                "arrays": replay.arrays | dict(_details(rec, plan)),
                "connections": linked,
                "omitted": _notes(rec, plan, bool(linked)),
            }
        )
        if _size(attempt) <= budget_bytes:
            return attempt
    replay.omitted = ["To fit its size budget, this replay holds level 1 only."]
    return replay


def _size(replay: Replay) -> int:
    return len(script_safe(replay.model_dump_json()).encode())


def script_safe(json_text: str) -> str:
    """JSON that can't end the script element that holds it."""
    return json_text.replace("<", "\\u003c")


def _plans(rec: Recording, room: int) -> Iterator[_Plan]:
    """From the richest down, leaving out those that are plainly too large to be worth computing."""
    length, shape = rec.n_positions, rec.shape
    kept, classifies = length, shape.task == "classify"
    plans = [_Plan(half, streams, range(length)) for half, streams in ((False, True), (True, True), (True, False))]
    while kept := kept * 4 // 5:
        plans.append(_Plan(half=True, streams=False, detailed=range(kept) if classifies else range(length)[-kept:]))
    for plan in plans:
        visible_keys = length if classifies else (plan.detailed.start + length) / 2
        per_position = sum(
            layer.d_mlp + layer.n_experts + layer.n_heads * visible_keys + shape.d_model * plan.streams
            for layer in shape.layers
        )
        if per_position * len(plan.detailed) * (2 if plan.half else 4) <= room:  # base64 outweighs compression
            yield plan


def _details(rec: Recording, plan: _Plan) -> Iterator[tuple[str, ReplayArray]]:
    for layer in range(rec.shape.n_layers):
        for view in ("attention", "mlp", "heads", *["stream"] * plan.streams):
            span = {} if view == "heads" else {"start": plan.detailed.start, "stop": plan.detailed.stop}
            query = ViewQuery.model_validate({"view": view, "layer": layer, "normalization": "none", **span})
            with suppress(*_UNAVAILABLE):
                batch = render(_ID, rec, query)
                yield f"{view}/{layer}", _pack(batch, half=plan.half)
                if view == "attention" or (
                    view == "mlp" and not rec.shape.layers[layer].n_experts
                ):  # what level 3 multiplies them by
                    name, norms = (
                        ("value", rec.value_norms(layer))
                        if view == "attention"
                        else ("neuron", rec.neuron_norms(layer))
                    )
                    header = batch.header.model_copy(update={"shape": list(norms.shape), "start": 0, "axes": []})
                    yield f"{name}_norms/{layer}", _pack(Batch(header, norms), half=False)


def _pack(batch: Batch, *, half: bool) -> ReplayArray:
    values = batch.data.numpy()
    half = half and not (np.isfinite(values) & (np.abs(values) > np.finfo(np.float16).max)).any()
    packed = zlib.compress(values.astype("<f2" if half else "<f4").tobytes(), 1)
    return ReplayArray(
        header=batch.header, stored_as="float16" if half else "float32", data=base64.b64encode(packed).decode()
    )


def _connections(rec: Recording) -> list[ReplayConnections]:
    """Each takes a pass over the weights, so only the strongest head and neuron of some layers get them."""
    position, found = 0 if rec.shape.task == "classify" else rec.n_positions - 1, []
    step = -(-rec.shape.n_layers // _MOST_CONNECTED_LAYERS)
    for layer in range(rec.shape.n_layers - 1, -1, -step) if rec.attached else ():
        paths = rec.shape.layers[layer].paths
        with suppress(*_UNAVAILABLE):
            units = (
                [Unit(kind="head", layer=layer, index=int(rec.head_norms(layer)[position].argmax()))]
                if sites.PATTERN in paths
                else []
            )
            if sites.MLP_POST in paths:
                units.append(
                    Unit(kind="neuron", layer=layer, index=int(quantities.neurons(rec, layer, position)[2].argmax()))
                )
            found += [
                ReplayConnections(unit=unit, position=position, connections=connections(rec, unit, position))
                for unit in units
            ]
    return found


def _notes(rec: Recording, plan: _Plan, linked: bool) -> list[str]:
    kept, output = plan.detailed, "class token" if rec.shape.task == "classify" else "last token"
    notes = {
        "To fit the size budget, levels 2 and 3 are rounded to float16 (3 significant digits).": plan.half,
        "The streams behind `cut coronal` were left out.": not plan.streams,
        f"Levels 2 and 3 hold tokens {kept[0]} to {kept[-1]} only.": len(kept) < rec.n_positions,
        f"Connections are kept only for the strongest head and neuron of up to 12 layers, at the {output}.": linked,
        "Connections were left out, since they need the model's weights.": not linked,
    }
    return [note for note, applies in notes.items() if applies]
