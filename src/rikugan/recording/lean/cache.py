"""What was last computed again, for all recordings together, within one budget. Safe to use from several threads."""

from __future__ import annotations

import threading
from collections import OrderedDict
from weakref import ref

from torch import Tensor

from rikugan.core.memory import fitting
from rikugan.model.sites import Site
from rikugan.recording.segment import LeanPasses

MOST_BYTES = 600_000_000
Place = tuple[Site, range, int]
"""A site, the positions of the pass that computed it, and the first of some consecutive ones among those."""

_lock = threading.Lock()
_order: OrderedDict[tuple[ref[LeanPasses], Place], int] = OrderedDict()
"""Sizes, least recently used first. The values lie with their passes, and so are freed with the recording."""
_total = 0


def budget() -> int:
    """An eighth of what is free, at most."""
    return min(MOST_BYTES, fitting(4))


def get(passes: LeanPasses, place: Place) -> Tensor | None:
    with _lock:
        if (found := passes.cached.get(place)) is not None:
            _order.move_to_end((ref(passes), place))
        return found


def put(passes: LeanPasses, values: dict[Place, Tensor], budget_bytes: int) -> None:
    global _total
    with _lock:
        for place, value in values.items():
            _total += value.nbytes - _order.pop((ref(passes), place), 0)
            _order[ref(passes), place] = value.nbytes
            passes.cached[place] = value
        while _total > budget_bytes:
            (owner, place), size = _order.popitem(last=False)
            _total -= size
            if (alive := owner()) is not None:
                del alive.cached[place]
