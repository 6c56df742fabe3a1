"""Bringing tensors to the host. Each copy waits for the device, so many small tensors go as one.

Copies block and land in ordinary memory. Pinned memory is rounded up to a power of two, and never given back.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU, by one copy from each device. Each that was copied has memory of its own."""
    found = list(tensors)
    by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            by_device.setdefault(tensor.device, []).append(index)
    for indices in by_device.values():
        indices.sort(key=lambda index: -tensors[index].element_size())  # so that each begins aligned
        for index, copied in zip(indices, _copied([tensors[index] for index in indices]), strict=True):
            found[index] = copied
    return found


def _copied(tensors: Sequence[Tensor]) -> list[Tensor]:
    if len(tensors) == 1:
        return [tensors[0].contiguous().cpu()]
    packed = torch.cat([tensor.contiguous().unsqueeze(-1).view(torch.uint8).view(-1) for tensor in tensors]).cpu()
    pieces = zip(packed.split([tensor.nbytes for tensor in tensors]), tensors, strict=True)
    return [piece.view(tensor.dtype).view(tensor.shape).clone() for piece, tensor in pieces]
