"""Registering the device, as a PrivateUse1 backend written in Python. That holds in other threads and in backward."""

from functools import partial

import accelerate.utils.offload
import safetensors
import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from .memory import allocators
from .settings import DEVICE_COUNT, NAME
from .tensor import OnDevice, dispatch
from .transfers import wait_for

aten = torch.ops.aten
_WITHOUT_A_WRAPPER = [
    *(aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default, aten._local_scalar_dense.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default, aten.randperm.default),
    *(aten.eye.default, aten.eye.m, aten.triu_indices.default, aten.tril_indices.default),
]
"""Operations that reach the backend with no tensor of ours to dispatch on."""
_library = torch.library.Library("aten", "IMPL")
_module_to = torch.nn.Module.to


def _index(device):
    return device if isinstance(device, int) else torch.device(device or NAME).index or 0


class _DeviceModule(_DummyBackendModule):
    """`torch.fake`, which has what `torch.cuda` has."""

    def device_count(self):
        return DEVICE_COUNT

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        wait_for(_index(device))

    def mem_get_info(self, device=None):
        return allocators[_index(device)].free_and_total()

    def memory_allocated(self, device=None):
        return allocators[_index(device)].allocated

    def memory_reserved(self, device=None):
        return allocators[_index(device)].reserved

    def max_memory_allocated(self, device=None):
        return allocators[_index(device)].peak

    def reset_peak_memory_stats(self, device=None):
        allocators[_index(device)].reset_peak()

    def empty_cache(self):
        for allocator in allocators:
            allocator.empty_cache()


def register():
    module = _DeviceModule()
    _setup_privateuseone_for_python_backend(NAME, module)
    for func in _WITHOUT_A_WRAPPER:
        _library.impl(func, partial(dispatch, func), "PrivateUse1")
    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.accelerator.get_memory_info, torch.accelerator.empty_cache = module.mem_get_info, module.empty_cache
    torch.accelerator.synchronize = torch.cuda.synchronize = module.synchronize
    # The autograd engine has a queue for only one device of a Python backend, so backward stays in the calling thread.
    in_this_thread = torch.autograd.set_multithreading_enabled(False).clone()
    torch.autograd._engine_run_backward = in_this_thread(torch.autograd._engine_run_backward)
    # safetensors knows only real devices. accelerate moves what it has read to the right one in any case.
    accelerate.utils.offload.safe_open = lambda file, framework, device: safetensors.safe_open(file, framework)
    torch.nn.Module.to = _to
    torch.nn.Module.cpu = lambda module: _to(module, "cpu")


def _to(module, *args, **kwargs):
    """`Module.to` would untie tied weights here, since a wrapper can't take another's place in a parameter."""
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if not (device and device.type == NAME) and not any(isinstance(each, OnDevice) for each in module.parameters()):
        return _module_to(module, *args, **kwargs)

    def convert(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    moved = {old: torch.nn.Parameter(convert(old.detach()), old.requires_grad) for old in module.parameters()}
    for part in module.modules():
        part._parameters.update({name: moved[old] for name, old in part._parameters.items() if old is not None})
        part._buffers.update({name: convert(old) for name, old in part._buffers.items() if old is not None})
    return module
