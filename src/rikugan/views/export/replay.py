"""A recording's views packed to be explored with no server, within a size budget.

The detail is sized from the model's shape before any is computed. Over budget, it gives up the least useful thing
first: float32; the streams behind `cut coronal`; all but a few tokens, keeping those nearest to where the output is
read; all but a few layers, evenly spread; and then the last of those tokens. Level 1 is always whole. The replay lists
what it gave up.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from rikugan.core.errors import ArgumentError, DetachedError, NumericalError, SiteError, UnsupportedModelError
from rikugan.core.files import size_text
from rikugan.model import sites
from rikugan.recording.recording import Recording
from rikugan.views import quantities
from rikugan.views.batches import Batch, render
from rikugan.views.chat_schema import ChatReplay
from rikugan.views.connections import connections
from rikugan.views.contributions import ReportedWhy
from rikugan.views.export.packing import HEADER_BYTES, REPLAY_ID, pack, size_of, size_of_arrays
from rikugan.views.export.whys import scores_within
from rikugan.views.info import candidates, recording_info
from rikugan.views.schema import Replay, ReplayArray, ReplayConnections, ReplayWhy, Unit, ViewQuery

FORMAT_VERSION = 2
_UNAVAILABLE = (SiteError, DetachedError, UnsupportedModelError)
_FEW_TOKENS = 8
_FEW_LAYERS = 3
_MOST_CONNECTED_LAYERS = 12
_WEIGHTS_FOR_CONNECTIONS = 6e9
"""Each connection takes a pass over the weights, so a larger model gets them in fewer layers."""
_NOTES_BYTES = 1500
_SHARE_FOR_WHYS = 0.4
_PREDICTIONS_BYTES = 450
_CONNECTIONS_BYTES = 9000


@dataclass(frozen=True)
class _Plan:
    half: bool
    streams: bool
    detailed: range
    """The positions with detail."""


def build(
    rec: Recording,
    budget_bytes: int,
    chat: ChatReplay | None = None,
    whys: Sequence[ReportedWhy] = (),
    others: Sequence[ReplayWhy] = (),
) -> Replay:
    """`whys` are about this recording, and `others` about its chat's other replies."""
    replay = _level_1(rec, budget_bytes, chat)
    own = REPLAY_ID if chat is None else chat.turns[-1].replies[chat.turns[-1].chosen].recording
    replay.whys = [*(ReplayWhy(id=why.id, recording=own, drawn=True, report=why.report) for why in whys), *others]
    if (room := budget_bytes - _NOTES_BYTES - (least := size_of(replay))) < 0:
        raise ArgumentError(
            f"Level 1 of this recording{' and its chat' if chat else ''}{' and whys' if replay.whys else ''} alone "
            f"needs {size_text(least)} beside the page itself, and the budget leaves "
            f"{size_text(max(0, budget_bytes))}. Raise max_mb, or export a shorter recording."
        )
    scores, notes = scores_within(rec, whys, int(room * _SHARE_FOR_WHYS))
    replay.arrays |= scores
    replay.omitted += notes
    room -= size_of_arrays(scores) + sum(len(note) + 3 for note in notes)
    order = _spread(rec.shape.n_layers)
    n_connected = min(_MOST_CONNECTED_LAYERS, max(1, int(_WEIGHTS_FOR_CONNECTIONS / rec.shape.n_parameters)))
    connected = order[:n_connected] if rec.attached else []
    plan, kept = _plan_for(rec, order, connected, room), []
    for layer in order:  # what compression saves on one layer goes to the next
        if _layer_bytes(rec, plan, layer, connected) > room:
            break
        arrays = dict(_details(rec, plan, layer))
        linked = list(_connections(rec, layer)) if layer in connected else []
        room -= size_of_arrays(arrays) + sum(1 + size_of(x) for x in linked)
        if room < 0:  # values past float16's range, which stay in float32
            break
        replay.arrays |= arrays
        replay.connections += linked
        kept.append(layer)
    _add_readings(rec, replay.connections, room)
    replay.omitted += _notes(rec, plan, kept, replay.connections)
    return replay


def _level_1(rec: Recording, budget_bytes: int, chat: ChatReplay | None) -> Replay:
    """Where it would crowd out the detail, it is rounded, and has the predictions of only its last positions."""
    length = rec.n_positions
    heat = render(REPLAY_ID, rec, ViewQuery(view="heat"))
    heat.header.info = heat.header.predictions = None
    crowds = heat.data.nbytes * 4 / 3 + length * _PREDICTIONS_BYTES > budget_bytes / 2
    predicted = _nearest(rec, max(1, budget_bytes // 10 // _PREDICTIONS_BYTES) if crowds else length)
    packed = pack(heat, half=crowds and heat.data.nbytes > budget_bytes / 10)
    notes = {
        "To fit the size budget, level 1 is rounded to float16 (3 significant digits).": packed.stored_as == "float16",
        f"Predictions are kept for tokens {predicted[0]} to {predicted[-1]} alone.": len(predicted) < length,
    }
    return Replay(
        format_version=FORMAT_VERSION,
        info=recording_info(REPLAY_ID, rec),
        predictions=candidates(rec, predicted, 5),
        arrays={"heat": packed},
        connections=[],
        omitted=[note for note, applies in notes.items() if applies],
        chat=chat,
    )


def _nearest(rec: Recording, count: int) -> range:
    """So many positions, nearest to where the output is read."""
    first = max(0, min(rec.answer_position - count // 2, rec.n_positions - count))
    return range(rec.n_positions)[first : first + count]


def _spread(n_layers: int) -> list[int]:
    """Every layer, the last one first, in an order of which each beginning is spread evenly over the depth."""
    order = [n_layers - 1]
    while len(order) < n_layers:
        order.append(max(range(n_layers), key=lambda layer: min(abs(layer - other) for other in order)))
    return order


def _plan_for(rec: Recording, order: Sequence[int], connected: Sequence[int], room: int) -> _Plan:
    """The richest that fits: in every layer if that leaves a few tokens, and otherwise in a few layers."""

    def fits(plan: _Plan, layers: Sequence[int]) -> bool:
        return sum(_layer_bytes(rec, plan, layer, connected) for layer in layers) <= room

    def only(count: int) -> _Plan:
        return _Plan(half=True, streams=False, detailed=_nearest(rec, count))

    def most_tokens(layers: Sequence[int]) -> int:
        return bisect_left(range(1, rec.n_positions + 1), True, key=lambda count: not fits(only(count), layers))

    for half in (False, True):
        if fits(whole := _Plan(half, streams=True, detailed=range(rec.n_positions)), order):
            return whole
    return only(max(most_tokens(order), min(_FEW_TOKENS, most_tokens(order[:_FEW_LAYERS])), 1))


def _layer_bytes(rec: Recording, plan: _Plan, layer: int, connected: Sequence[int]) -> int:
    """At most what one layer's detail takes. Masked cells compress to almost nothing, and others may not at all."""
    shape = rec.shape.layers[layer]
    length, rows = rec.n_positions, plan.detailed
    n_heads = shape.n_heads * (sites.PATTERN in shape.paths)
    visible = length if not rec.shape.traits.causal else (rows.start + rows.stop + 1) / 2 + length / 100
    per_position = (shape.n_experts or shape.d_mlp) + n_heads * visible + rec.shape.d_stream * plan.streams
    cells = len(rows) * per_position + shape.d_mlp + 2 * n_heads * length
    in_base64 = int(cells * (2 if plan.half else 4) * 4 / 3)
    return in_base64 + (5 + plan.streams) * HEADER_BYTES + (layer in connected) * _CONNECTIONS_BYTES


def _details(rec: Recording, plan: _Plan, layer: int) -> Iterator[tuple[str, ReplayArray]]:
    for view in ("attention", "mlp", "heads", *["stream"] * plan.streams):
        span = {} if view == "heads" else {"start": plan.detailed.start, "stop": plan.detailed.stop}
        query = ViewQuery.model_validate({"view": view, "layer": layer, "normalization": "none", **span})
        with suppress(*_UNAVAILABLE):
            batch = render(REPLAY_ID, rec, query)
            yield f"{view}/{layer}", pack(batch, half=plan.half)
            if view == "attention":
                yield f"value_norms/{layer}", pack(_beside(batch, rec.value_norms(layer)), half=plan.half)
            elif view == "mlp" and not rec.shape.layers[layer].n_experts:
                yield f"neuron_norms/{layer}", pack(_beside(batch, rec.neuron_norms(layer)), half=plan.half)


def _beside(batch: Batch, norms: Tensor) -> Batch:
    """What level 3 multiplies a batch by."""
    return Batch(batch.header.model_copy(update={"shape": list(norms.shape), "start": 0, "axes": []}), norms)


def _connections(rec: Recording, layer: int) -> Iterator[ReplayConnections]:
    """Of the layer's strongest head and neuron, where the output is read."""
    (position,), paths = _nearest(rec, 1), rec.shape.layers[layer].paths
    with suppress(*_UNAVAILABLE):
        units = []
        if sites.PATTERN in paths:
            units.append(Unit(kind="head", layer=layer, index=int(rec.head_norms(layer)[position].argmax())))
        if sites.MLP_POST in paths:
            strongest = int(quantities.contributions(rec, layer, position).argmax())
            units.append(Unit(kind="neuron", layer=layer, index=strongest))
        for unit in units:
            yield ReplayConnections(unit=unit, position=position, connections=connections(rec, unit, position))


def _add_readings(rec: Recording, linked: Sequence[ReplayConnections], room: int) -> None:
    """The words that those units write, as far as there is room."""
    from rikugan.methods.why.naming.inspecting import unit_readings

    with suppress(*_UNAVAILABLE, NumericalError):
        readings = unit_readings(rec, [each.unit for each in linked], linked[0].position) if linked else []
        for each, reading in zip(linked, readings, strict=True):
            if (room := room - size_of(reading)) >= 0:
                each.reading = reading


def _notes(rec: Recording, plan: _Plan, layers: Sequence[int], linked: Sequence[ReplayConnections]) -> list[str]:
    if not layers:
        return ["To fit its size budget, this replay holds level 1 only."]
    traits, kept = rec.shape.traits, plan.detailed
    output = (
        "last token"
        if traits.generates
        else "class token"
        if traits.pooled and not rec.shape.pooling
        else "token that is read"
    )
    n_layers, connected = rec.shape.n_layers, {each.unit.layer for each in linked}
    where = "each layer" if len(connected) == n_layers else _listed(connected)
    has_units = any(site.kind in (sites.PATTERN, sites.MLP_POST) for site in rec.shape.sites)
    notes = {
        "Levels 2 and 3 lack what this lean recording needs its model for. Load the model, and export it again.": (
            rec.lean and not rec.attached
        ),
        "To fit the size budget, levels 2 and 3 are rounded to float16 (3 significant digits).": plan.half,
        "The streams behind `cut coronal` were left out.": not plan.streams,
        f"Levels 2 and 3 hold tokens {kept[0]} to {kept[-1]} only.": len(kept) < rec.n_positions,
        f"Levels 2 and 3 hold {len(layers)} of the {n_layers} layers: {_listed(layers)}.": len(layers) < n_layers,
        f"Connections are kept only for the strongest head and neuron of {where}, at the {output}.": linked,
        "Connections were left out, since they need the model's weights.": has_units and not linked,
    }
    return [note for note, applies in notes.items() if applies]


def _listed(layers: Collection[int]) -> str:
    return f"layer{'s' if len(layers) > 1 else ''} {', '.join(map(str, sorted(layers)))}"
