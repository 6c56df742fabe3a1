"""The words that parts write, by the cheapest route that says something.

Every part is read straight through the unembedding, and through a Jacobian lens if one has a layer near it; the reading
that stands out more is kept. One that is still noise, with no lens and with layers after it, is pushed.
The encoder of an encoder-decoder is never unembedded, so its parts are only pushed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rikugan.core.progress import Progress, Report
from rikugan.engine.runs import Cancel
from rikugan.methods.layers import stream_site
from rikugan.methods.sae.promotion import in_the_encoder
from rikugan.methods.why.naming.keeping import Remembered
from rikugan.methods.why.naming.transport import lens_matrices, pushed, through_lens
from rikugan.methods.why.naming.words import word_scale
from rikugan.methods.why.naming.writes import Written
from rikugan.model.binding.binding import Binding
from rikugan.views.why_schema import PartReading

_PUSHES_KEPT = 1024


def words_of(binding: Binding, parts: Sequence[Written], report: Report, cancel: Cancel) -> list[PartReading]:
    found = [PartReading() for _ in parts]
    writing = [n for n, each in enumerate(parts) if each.direction.any()]
    if not writing or binding.traits.output == "embedding" or binding.shape.vocab_size == 1:
        return found
    report(Progress(0, len(parts), "words"))
    scale, matrices = word_scale(binding, cancel), lens_matrices(binding)

    def read(changes: dict[int, Tensor], source: Any) -> None:
        worded = scale.read(binding, torch.stack(list(changes.values()))) if changes else []
        for n, (words, standout) in zip(changes, worded, strict=True):
            if standout > (found[n].standout or -torch.inf):
                verdict = {"noise": not words, "standout": standout, "threshold": scale.threshold}
                found[n] = PartReading.model_validate({"words": words, "source": source, **verdict})

    lensed = {n: change for n in writing if (change := through_lens(matrices, parts[n])) is not None}
    read({n: parts[n].direction for n in writing if not in_the_encoder(binding, parts[n].stream)}, "unembedding")
    read(lensed, "jacobian")
    last = stream_site(binding.shape.n_layers - 1)
    unread = [n for n in writing if not found[n].words and n not in lensed and parts[n].stream != last]
    read(dict(zip(unread, _pushed(binding, [parts[n] for n in unread], report, cancel), strict=True)), "push")
    return found


def _pushed(binding: Binding, parts: Sequence[Written], report: Report, cancel: Cancel) -> list[Tensor]:
    """A neuron writes one direction at every token, so it is pushed only once."""
    kept = Remembered(binding, "pushes", _PUSHES_KEPT)
    keys = [(x.stream, x.direction.half().numpy().tobytes()) for x in parts]
    known = {key: kept.get(key) for key in keys}
    new = {key: each for key, each in zip(keys, parts, strict=True) if known[key] is None}
    order = sorted(new, key=lambda key: key[0])
    changes = pushed(binding, [new[key] for key in order], cancel) if new else ()
    for done, (key, change) in enumerate(zip(order, changes, strict=True), 1):
        known[key] = kept.put(change, key)
        report(Progress(done, len(order), "words"))
    return [known[key] for key in keys]
