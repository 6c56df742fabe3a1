"""Copies between devices, and waiting for them."""

import torch

from .counts import note
from .settings import DEVICE_COUNT, rules

_in_flight = [[] for _ in range(DEVICE_COUNT)]


def wait_for(index):
    """The host waits for one device, whose copies then arrive."""
    note("syncs")
    arriving, _in_flight[index] = _in_flight[index], []
    with torch._C._DisableTorchDispatch():
        for target, values in arriving:
            with torch.inference_mode(target.is_inference()):
                target.data.copy_(values)


def copied(result, source, target, non_blocking):
    """Count a copy, whose values are now in the CPU tensor `result`."""
    if source == target:
        return
    if rules.mps and result.dtype == torch.float64:
        raise TypeError("MPS can't convert to float64, not even in a copy to the host. Use .cpu().double().")
    way = "d2h" if target.type == "cpu" else "h2d" if source.type == "cpu" else "d2d"
    note(f"{way}_bytes", result.nbytes)
    note(f"{way}_copies")
    if way == "h2d" and not non_blocking:
        wait_for(target.index)
    elif way == "d2h" and (rules.mps or not non_blocking):
        wait_for(source.index)
    elif way == "d2h":
        _in_flight[source.index].append((result, result.clone()))
        result.data.fill_(torch.nan if result.is_floating_point() else 111)
