"""Chosen sites at chosen positions of many inputs, in batches. Only what was asked for is kept."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rikugan.core import positions as selection
from rikugan.core.errors import ArgumentError
from rikugan.core.memory import require_memory
from rikugan.core.positions import PositionsLike
from rikugan.core.results.result import ProbeResult
from rikugan.engine import storage
from rikugan.engine.edits.applying import appliers, require_fired
from rikugan.engine.edits.placing import place_all
from rikugan.engine.forward import Pass, Row
from rikugan.engine.provenance import provenance
from rikugan.engine.runs import Cancel, Edits
from rikugan.model import sites
from rikugan.model.attention import widened
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.recording.reader import Reader
from rikugan.recording.segment import join

_TOKENS_PER_BATCH = 2048


def collect(
    binding: Binding,
    prompts: Sequence[Encoded],
    wanted: Sequence[Site],
    positions: PositionsLike,
    edits: Edits,
    cancel: Cancel,
) -> ProbeResult:
    chosen = selection.selector(positions, "positions")
    picked = [_positions(number, prompt, chosen) for number, prompt in enumerate(prompts)]
    longest = max(len(prompt.ids) for prompt in prompts)
    per_token = sum(
        math.prod(n or 1 for n in binding.shape.dims(s)) * (longest if s.kind in sites.SQUARE else 1) for s in wanted
    )
    require_memory(
        8 * per_token * sum(map(len, picked)), "These activations", "Collect fewer inputs or sites at a time."
    )

    edits = list(edits) if isinstance(edits, Iterator) else edits
    placed = [place_all(edits, binding.shape, prompt, len(prompt.ids)) for prompt in prompts]
    pieces: dict[Site, dict[int, Tensor]] = {site: {} for site in wanted}
    for batch in _batches(binding, prompts):
        rows = [
            Row(prompts[number].ids, appliers(placed[number], binding.shape), prompts[number].media) for number in batch
        ]
        forward = Pass(binding, rows, storage.columns_for(wanted), cancel=cancel)
        forward.run()
        for index, (number, row) in enumerate(zip(batch, rows, strict=True)):
            require_fired(row.appliers, len(row.ids))
            reader = Reader(binding.shape, [forward.segment(index)], row.ids, lambda _: binding)
            start, stop = min(picked[number]), max(picked[number]) + 1
            for site in wanted:
                values = reader.read(site, start, stop)
                pieces[site][number] = values.index_select(site.position_axis, torch.tensor(picked[number]) - start)

    tensors = {
        site.name: widened(join(site, [piece for _, piece in sorted(pieces.pop(site).items())])) for site in wanted
    }
    axes = {site.name: tuple("token" if axis in ("pos", "query") else axis for axis in site.axes) for site in wanted}
    tensors["example"] = torch.tensor([number for number, found in enumerate(picked) for _ in found])
    tensors["position"] = torch.tensor([position for found in picked for position in found])
    labelled = zip((binding.labels(prompt.ids, prompt.media) for prompt in prompts), picked, strict=True)
    return ProbeResult(
        tensors,
        axes | {"example": ("token",), "position": ("token",)},
        {"token": [labels[position] for labels, found in labelled for position in found]},
        provenance(binding, "collect", prompts, placed[0]),
    )


def _positions(number: int, prompt: Encoded, chosen: selection.Selector) -> list[int]:
    try:
        return selection.within(selection.resolve(chosen, len(prompt.ids), prompt.spans), len(prompt.ids))
    except ArgumentError as error:
        raise ArgumentError(f"Input {number}: {error}") from None


def _batches(binding: Binding, prompts: Sequence[Encoded]) -> Iterator[list[int]]:
    """Inputs of like length go together, and never with one whose length would change how they are computed."""
    batch: list[int] = []
    for number in sorted(range(len(prompts)), key=lambda number: len(prompts[number].ids)):
        length = len(prompts[number].ids)
        if batch and (
            (len(batch) + 1) * length > _TOKENS_PER_BATCH
            or prompts[number].media is not None
            or prompts[batch[0]].media is not None
            or binding.stable_length(length) != binding.stable_length(len(prompts[batch[0]].ids))
        ):
            yield batch
            batch = []
        batch.append(number)
    yield batch
