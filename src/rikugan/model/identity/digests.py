"""Digests of every bit of a weight: as it is, and as it would be in each half precision. One read gives all three."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from rikugan.model.precision import HALVES

_PIECE = 2**18
"""Values that stay in the processor's cache while they are rounded and hashed."""
_TRANSFER = 2**24
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLES = 1024
_SCRAMBLE = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)


class Digests(NamedTuple):
    exact: bytes
    bfloat16: bytes
    float16: bytes
    sample: bytes
    """Evenly spaced values in bfloat16, which is all that files of format version 1 know of a weight."""
    sums: bytes | None
    """For a weight on an accelerator: what tells, with no copy to the host, that it is still the same."""


def digests_of(weight: Tensor) -> Digests:
    totals = [xxhash.xxh3_128(str(list(weight.shape)).encode()) for _ in range(3)]
    for piece in _pieces(weight):
        rounds = piece.is_floating_point() and piece.itemsize > 1
        forms = (piece, *(piece.to(getattr(torch, half)) if rounds else piece for half in HALVES))
        for total, form in zip(totals, forms, strict=True):
            total.update(_bytes(form))
    exact, bfloat16, float16 = (total.digest() for total in totals)
    flat = next(_plain(weight)).reshape(-1)
    sample = flat[:: max(1, len(flat) // _SAMPLES) | 1].to("cpu", torch.bfloat16, copy=True)
    return Digests(exact, bfloat16, float16, bytes(_bytes(sample)), None if weight.is_cpu else sums_of(weight))


def still_has(weight: Tensor, known: Digests) -> bool:
    """Whether a weight has the bits that it had. This costs a third of taking its digests."""
    if known.sums is not None and not weight.is_cpu:
        return sums_of(weight) == known.sums
    total = xxhash.xxh3_128(str(list(weight.shape)).encode())
    for piece in _pieces(weight):
        total.update(_bytes(piece))
    return total.digest() == known.exact


def sums_of(weight: Tensor) -> bytes:
    """A digest of each row's and each column's bits, summed as whole numbers. Only its 8 bytes leave the device."""
    sums = []
    for part in _plain(weight):
        rows = torch.atleast_2d(part).flatten(0, -2).view(_INTEGERS[part.itemsize])
        for block in rows.split(max(1, _TRANSFER // max(1, rows.shape[1]))):
            sums += [block.sum(axis, dtype=torch.int64) for axis in (0, 1)]
    joined = torch.cat(sums)
    place = torch.arange(1, len(joined) + 1, device=joined.device)
    factors = (place * _SCRAMBLE[0] ^ place * place * _SCRAMBLE[1]) | 1  # odd, so no change of one sum wraps to zero
    return bytes(_bytes((joined * factors).sum().cpu()[None]))


def combined(parts: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(parts))


def _pieces(weight: Tensor) -> Iterator[Tensor]:
    for part in _plain(weight):
        for transferred in part.reshape(-1).split(_TRANSFER):
            yield from transferred.cpu().split(_PIECE)


def _plain(weight: Any) -> Iterator[Tensor]:
    """The tensor itself, or the ones that a quantised tensor wraps."""
    if hasattr(weight, "__tensor_flatten__"):
        for name in weight.__tensor_flatten__()[0]:
            yield from _plain(getattr(weight, name))
        return
    yield weight


def _bytes(flat: Tensor) -> memoryview:
    packed = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return packed.view(torch.uint8).numpy().data
