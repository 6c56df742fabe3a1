"""A batch as it lies in a replay, and how many bytes a part of a replay takes."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from rikugan.views.batches import Batch
from rikugan.views.schema import ReplayArray

REPLAY_ID = "replay"
HEADER_BYTES = 700


def pack(batch: Batch, *, half: bool) -> ReplayArray:
    values = batch.data.numpy()
    half = half and not (np.isfinite(values) & (np.abs(values) > np.finfo(np.float16).max)).any()
    packed = zlib.compress(values.astype("<f2" if half else "<f4").tobytes(), 1)
    return ReplayArray(
        header=batch.header, stored_as="float16" if half else "float32", data=base64.b64encode(packed).decode()
    )


def script_safe(json_text: str) -> str:
    """JSON that can't end the script element that holds it."""
    return json_text.replace("<", "\\u003c")


def size_of(part: BaseModel) -> int:
    return len(script_safe(part.model_dump_json()).encode())


def size_of_arrays(arrays: Mapping[str, ReplayArray]) -> int:
    return sum(len(name) + 4 + size_of(array) for name, array in arrays.items())
