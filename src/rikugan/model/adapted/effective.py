"""The matrix that a layer really multiplies by, whatever its class: an adapter's wrapper, a quantised layer, or both.

Row i is (f(s eᵢ) - f(0)) / s, where eᵢ is a row of the identity. The layer must then give what that matrix gives on
random inputs, or it is refused. Nothing is kept. Where the layer multiplies the identity by a dense weight, the product
is taken as a slice, so a LoRA costs what merging it would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.memory import raise_if_out_of_memory, rows_at_once
from rikugan.model.placement import execution_device
from rikugan.model.precision import linear_in_float32, rounding_of, without_autocast

_PROBES = 8
_TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_TOLERANCE_IF_QUANTISED = 0.1
"""Some quantised layers round their inputs too, which in FP8 moves an output by about 4%."""
_ROUNDS_AS_BFLOAT16 = 1.5e-3
_HEADROOM = 1024
"""How many times the usual weight the largest may be, without overflowing once it is scaled."""


def wrapped_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, then the one that it wraps, and so on down to the layer that transformers built."""
    yield module
    for name in ("base_layer", "original_module"):
        if name in module._modules or isinstance(getattr(type(module), name, None), property):
            yield from wrapped_layers(getattr(module, name))
            return


def innermost(module: nn.Module) -> nn.Module:
    return list(wrapped_layers(module))[-1]


def widths(module: nn.Module) -> tuple[int, int] | None:
    """Of its input and its output. None for a module that doesn't say that it is a projection."""
    layer = innermost(module)
    for names in (("in_features", "out_features"), ("nx", "nf"), ("infeatures", "outfeatures")):
        n_in, n_out = (getattr(layer, name, None) for name in names)
        if isinstance(n_in, int) and isinstance(n_out, int):
            return n_in, n_out
    return None


def is_packed(weight: Tensor) -> bool:
    """Whether a tensor holds codes, or wraps others that do, and not the numbers that are multiplied by."""
    wraps = hasattr(weight, "__tensor_flatten__") or hasattr(weight, "quant_state")
    return wraps or not weight.is_floating_point() or weight.element_size() < 2


def is_quantised(module: nn.Module) -> bool:
    return any(map(is_packed, _tensors(module)))


def _tensors(module: nn.Module) -> list[Tensor]:
    layer = innermost(module)
    return [*layer.parameters(), *layer.buffers()]


def _precision(module: nn.Module) -> torch.dtype:
    """What it is given. A layer that holds only codes says so itself, or takes any."""
    numbers = (x.dtype for x in _tensors(module) if x.is_floating_point() and x.dtype.itemsize >= 2)
    return next(numbers, None) or getattr(innermost(module), "compute_dtype", None) or torch.float32


@torch.inference_mode(False)
@torch.no_grad()
def measured(path: str, module: nn.Module) -> tuple[Tensor, Tensor | None]:
    """A new weight [in, out] and its bias, on the device where the layer computes. Hold the model meanwhile."""
    refusal = f"The weights of {path}, a {type(module).__name__}, can't be read: "
    if (sizes := widths(module)) is None:
        raise UnsupportedModelError(refusal + "it is not one projection. Activations and edits work as it is.")
    try:
        with without_autocast():
            weight, bias, error = _by_identity(module, *sizes)
    except Exception as failure:  # someone else's kernel may refuse these inputs in any way
        raise_if_out_of_memory(failure)
        raise UnsupportedModelError(refusal + f"calling it alone failed with {failure!r:.200}.") from failure
    exact = _TOLERANCE[rounding_of(str(weight.dtype).removeprefix("torch."), weight.device)]
    if not error <= (_TOLERANCE_IF_QUANTISED if is_quantised(module) else exact):
        raise UnsupportedModelError(
            refusal + f"it is not linear. A matrix misses its output by {error:.2%}. "
            "Activations and edits work as it is."
        )
    return weight, bias if getattr(innermost(module), "bias", None) is not None or bias.any() else None


def _by_identity(module: nn.Module, n_in: int, n_out: int) -> tuple[Tensor, Tensor, float]:
    """The weight, the bias, and the share of the layer's output that they miss."""
    device, dtype = execution_device(module), _precision(module)

    def through(rows: Tensor) -> Tensor:
        given: Tensor = module.forward(rows[None])  # not called, or the hooks of a pass under way would see it
        return given[0].to(device)

    probes = torch.randn(_PROBES, n_in, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    outputs = through(torch.cat([torch.zeros_like(probes[:1]), probes]))
    bias, wide = outputs[0].clone(), torch.promote_types(dtype, torch.float32)
    scale = _scale(bias.float(), (outputs[1:].float() - bias).square().mean().div(n_in).sqrt(), dtype)
    weight = torch.empty(n_in, n_out, dtype=dtype, device=device)
    step = rows_at_once(max(n_in, n_out), device)
    step = max(step, n_in // 8)  # a quantised layer unpacks all of its weights at each call
    for first in range(0, n_in, step):
        rows = slice(first, min(first + step, n_in))
        identity = torch.zeros(rows.stop - first, n_in, dtype=dtype, device=device)
        identity.diagonal(first).fill_(scale)
        with _Slicing(identity, rows, scale):
            given = through(identity)
        weight[rows] = (given.to(wide) - bias) / scale
    product = probes @ weight if wide == torch.float64 else linear_in_float32(probes, weight.T)
    missed = (product + bias - outputs[1:]).norm()
    return weight, bias, float(missed / outputs[1:].to(wide).norm().clamp(min=1e-30))


@torch.no_grad()
def coarse_rounding(layers: Iterable[nn.Module]) -> str | None:
    """The half precision that the first quantised layer rounds as, where that is coarser than what it is given.

    Some round their inputs to 8 bits, and some multiply in half precision. Either shows in f(a) + f(b) - f(a + b).
    """
    layer = next((x for x in layers if isinstance(x, nn.Linear) and any(map(is_packed, x.parameters(False)))), None)
    if layer is None or (dtype := _precision(layer)) == torch.bfloat16:
        return None
    a, b = torch.randn(2, _PROBES, layer.in_features, generator=torch.Generator().manual_seed(0), device="cpu")
    rows = torch.stack([a, b, a + b, 0 * a]).to(execution_device(layer), dtype)
    of_a, of_b, of_both, of_zero = layer.forward(rows).float()
    error = float((of_a + of_b - of_both - of_zero).norm() / of_both.norm().clamp(min=1e-30))
    return "bfloat16" if error > _ROUNDS_AS_BFLOAT16 else "float16" if error > _TOLERANCE["float32"] else None


def _scale(bias: Tensor, usual: Tensor, dtype: torch.dtype) -> float:
    """A power of two that lifts the weights above the bias, whose rounding would otherwise swallow them."""
    largest, usual_weight = torch.stack([bias.abs().max(), usual]).tolist()
    if not 0 < usual_weight < largest < math.inf:
        return 1.0
    most = torch.finfo(dtype).max / max(2.0, _HEADROOM * usual_weight)
    return float(2 ** max(0, math.floor(math.log2(min(8 * largest / usual_weight, most)))))


class _Slicing(TorchFunctionMode):
    """Takes the product of these rows of the scaled identity and a dense matrix as what it is: some rows of that."""

    def __init__(self, identity: Tensor, rows: slice, scale: float) -> None:
        super().__init__()
        self._identity, self._rows, self._scale = identity, rows, scale
        self._writes = identity._version

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) == 3 and not kwargs and self._suits(args[0], args[1]):
            return self._product(args[0], args[1].T, args[2])
        if func is torch.addmm and len(args) == 3 and not kwargs and self._suits(args[1], args[2]):
            return self._product(args[1], args[2], args[0])
        return func(*args, **(kwargs or {}))

    def _suits(self, x: Tensor, matrix: Tensor) -> bool:
        own = self._identity
        same = x._base is own and x.shape[-2:] == own.shape and x.is_contiguous() and x._version == self._writes
        return same and matrix.ndim == 2 and matrix.dtype == x.dtype and not is_packed(matrix)

    def _product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        rows = matrix[self._rows] * self._scale
        return (rows if bias is None else rows + bias).contiguous().view(*x.shape[:-1], -1)
