"""A batch as binary WebSocket messages, as described in docs/protocol.md."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from rikugan.views.batches import Batch

CHUNK_BYTES = 512 * 1024
CHUNK_HEADER = struct.Struct("<4I")  # batch id, chunk index, chunks in all, byte offset


def payload(batch: Batch) -> bytes:
    """Length, JSON, floats. Spaces pad the JSON so that the floats begin at a multiple of 8, as typed arrays need."""
    header = batch.header.model_dump_json().encode()
    header += b" " * (-(4 + len(header)) % 8)
    return struct.pack("<I", len(header)) + header + batch.data.numpy().astype("<f4", copy=False).tobytes()


def chunks(batch_id: int, whole: bytes) -> Iterator[bytes]:
    offsets = range(0, len(whole), CHUNK_BYTES)
    for index, offset in enumerate(offsets):
        yield CHUNK_HEADER.pack(batch_id, index, len(offsets), offset) + whole[offset : offset + CHUNK_BYTES]
