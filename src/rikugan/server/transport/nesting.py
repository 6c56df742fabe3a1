"""How deeply a client's JSON is nested, found before anything recurses into it."""

from __future__ import annotations

import numpy as np

from rikugan.core.limits import MOST_DEPTH, too_deep
from rikugan.server.errors import MessageError

_OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"'))


def require_shallow_json(data: bytes) -> None:
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _OTHER_BYTES)
    if len(marks) <= MOST_DEPTH:
        return
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    brackets = codes[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    if steps.cumsum(dtype=np.int32).max(initial=0) > MOST_DEPTH:
        raise MessageError(too_deep("The message"))
