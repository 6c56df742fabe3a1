"""A tensor of the simulated device wraps one of the CPU, on which each operation is carried out."""

from contextlib import nullcontext
from functools import cache

import torch

from .counts import PRODUCTS, flops, note
from .memory import allocators
from .refusals import require_one_device
from .settings import NAME, rules
from .transfers import copied, wait_for

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WAITS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select}
_WAITS |= {aten._unique2, aten.unique_consecutive, aten.unique_dim, aten.bincount}
_CPU = torch.device("cpu")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device=None, requires_grad=False):
        if device is None:  # accelerate rebuilds a parameter as type(old)(value, requires_grad=...)
            return torch.nn.Parameter(inner.detach(), requires_grad)
        if inner.dtype == torch.float64 and rules.mps:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        allocators[device.index].take(inner)
        with _in_the_mode_of(inner):
            self = torch.Tensor._make_wrapper_subclass(
                cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=device
            )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, *args, **kwargs or {})

    @property
    def is_cuda(self):
        return not rules.mps

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, value):
        self.inner = value.inner

    def __repr__(self):
        return f"{self.inner!r} on {self.device}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return OnDevice, (self.inner, self.device)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device} | options)

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()


def dispatch(func, *args, **kwargs):
    operation = func.overloadpacket
    if operation is aten._has_compatible_shallow_copy_type:
        return False
    if _is_composite(func):  # in inference mode these arrive whole
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    if operation is aten._copy_from:
        return dispatch(aten.copy_.default, args[1], args[0], *args[2:])
    if operation is aten.copy_:
        result = _on_the_cpu(func, args, kwargs)
        copied(result, args[1].device, args[0].device, kwargs.get("non_blocking") or args[2:] == (True,))
        return args[0]
    tensors = list(_tensors_in((*args, *kwargs.values())))
    ours = [x for x in tensors if isinstance(x, OnDevice)]
    device = kwargs.get("device") or ours[0].device
    if device.type == NAME:
        device = torch.device(NAME, device.index or 0)
        kwargs |= {"device": _CPU} if "device" in kwargs else {}
    if operation is not aten._to_copy:
        require_one_device(func, args, kwargs, tensors)
    if operation in _WAITS:
        wait_for(device.index)
    result = _on_the_cpu(func, args, kwargs)
    if operation is aten._to_copy and device.type != "meta":
        copied(result, args[0].device, device, kwargs.get("non_blocking"))
    if device.type != NAME:
        return result
    return _wrapped(result, device, {id(x.inner): x for x in ours} if func._schema.is_mutable else {})


@cache
def _is_composite(func):
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def _in_the_mode_of(tensor):
    inference = tensor.is_inference()
    return nullcontext() if inference == torch.is_inference_mode_enabled() else torch._C._InferenceMode(inference)


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _plain(value):
    if isinstance(value, OnDevice):
        return value.inner
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _on_the_cpu(func, args, kwargs):
    operation = func.overloadpacket
    with torch._C._DisableTorchDispatch():
        args, kwargs = _plain(args), {name: _plain(value) for name, value in kwargs.items()}
        if func.is_view:
            with _in_the_mode_of(args[0]):
                return func(*args, **kwargs)
        if "empty" not in func.__name__:
            note("launches")
        if operation is aten.histc and not args[0].is_floating_point():  # only CUDA has it for integers
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if operation in PRODUCTS:
            if not args[0].is_floating_point():
                raise NotImplementedError(f"CUDA has no {operation} for {args[0].dtype}.")
            note("device_flops", flops(operation, args))
            if (rules.rounding or rules.tf32) and not kwargs:
                return _rounded_product(func, args)
        return func(*args, **kwargs)


def _rounded_product(func, args):
    at = PRODUCTS[func.overloadpacket]
    left, right = args[at : at + 2]
    if left.dtype != right.dtype or right.ndim == 1 or left.dtype == torch.float64:
        return func(*args)
    x, y = left.float(), right.float()
    if rules.tf32:
        x, y = (((each.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for each in (x, y))
    pieces = 2 + left.shape[-2].bit_length() % 3 if rules.rounding else 1
    total = sum(a @ b for a, b in zip(x.tensor_split(pieces, -1), y.tensor_split(pieces, -2), strict=True))
    return (total + args[0] if at else total).to(left.dtype)


def _wrapped(result, device, written):
    """`written` has the arguments that the operation may have changed in place, by their inner tensors."""
    if isinstance(result, list | tuple):
        return type(result)([_wrapped(each, device, written) for each in result])
    if not isinstance(result, torch.Tensor):
        return result
    if (outer := written.get(id(result))) is None:
        return OnDevice(result, device)
    if (outer.shape, outer.stride()) != (result.shape, result.stride()):  # squeeze_, resize_, out=
        with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard(), torch.no_grad():
            torch._C._set_meta_in_tls_dispatch_include(True)
            layout = result.storage_offset(), result.shape, result.stride()
            aten.set_.source_Storage_storage_offset(outer, torch.Tensor.untyped_storage(outer), *layout)
    return outer
