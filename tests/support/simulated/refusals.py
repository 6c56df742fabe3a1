"""What CUDA refuses in one operation."""

import torch

from .counts import note
from .settings import NAME
from .transfers import wait_for

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
_TAKE_SCALARS = {aten.masked_fill, aten.masked_fill_, aten.fill_, aten.index_fill, aten.index_fill_, aten.where}


def require_one_device(func, args, kwargs, tensors):
    """CPU indices are allowed, and so are the CPU's 0-d tensors as inputs of an elementwise operation."""
    operation = func.overloadpacket
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if operation in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        _send_indices(indices, args[0].device)
        tensors = [x for x in tensors if not any(x is index for index in indices)]
    if len({x.device for x in tensors}) < 2:
        return
    if torch.Tag.pointwise in func.tags or operation in _TAKE_SCALARS | _INDEXING or "_foreach" in str(operation):
        written = args[0] if func._schema.is_mutable else None
        tensors = [x for x in tensors if x is written or not (x.is_cpu and x.ndim == 0)]
    if len(places := sorted({str(x.device) for x in tensors})) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {' and '.join(places)} in {func}")


def _send_indices(indices, device):
    for index in indices:
        if not index.is_cpu and index.device != device:
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({device})"
            )
        if index.is_cpu:
            note("h2d_bytes", index.nbytes)
        if index.is_cpu or index.dtype == torch.bool:
            wait_for(device.index or 0)
