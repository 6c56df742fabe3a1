"""How each of torch's operations is linearised. No rule changes a value; each only changes what flows backwards.

| Operation | Backwards |
|---|---|
| A gate or a scale, such as sigmoid, softmax or rsqrt | Held at its value |
| An activation f | Its gain f(x) / x is held |
| A norm | Its scale is held |
| A product of two values that both depend on the input | Each factor gets half |
| Adding a constant | It is a bias |

So the model becomes linear in its input and its biases, and gradient × value is conserved from layer to layer. The
rules are of operations and not of modules, so they know no family.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Operation = Callable[..., Any]


def _live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Replaced(torch.autograd.Function):
    """`compute(x)` forwards, and `pull(gradient, x, y)` backwards."""

    @staticmethod
    def forward(context: Any, x: Tensor, compute: Operation, pull: Operation) -> Tensor:
        y: Tensor = compute(x)
        context.save_for_backward(x, y)
        context.pull = pull
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return context.pull(gradient, *context.saved_tensors), None, None


class _Biased(torch.autograd.Function):
    """A value that holds `bias`. The gradient of `counter` gains what that bias adds."""

    @staticmethod
    def forward(context: Any, y: Tensor, counter: Tensor, bias: Tensor | float) -> Tensor:
        context.bias = bias
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        return gradient, (gradient.float() * context.bias).sum(), None


class Linearising(TorchFunctionMode):
    """Weights are constants here, so a tensor needs a gradient only if it depends on the input."""

    def __init__(self) -> None:
        super().__init__()
        self.counters: dict[torch.device, Tensor] = {}
        """Zeros whose gradients sum to what all the biases add."""

    def __torch_function__(self, func: Operation, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args = [x.detach() if isinstance(x, nn.Parameter) and x.requires_grad else x for x in args]
        kwargs = {name: x.detach() if isinstance(x, nn.Parameter) else x for name, x in (kwargs or {}).items()}
        rule = _RULES.get(func)
        if rule is None or not any(map(_live, args)):
            return func(*args, **kwargs)
        return rule(self, func, *args, **kwargs)

    def biased(self, y: Tensor, bias: Tensor | float | None) -> Tensor:
        if bias is None:
            return y
        if y.device not in self.counters:
            self.counters[y.device] = torch.zeros((), device=y.device, requires_grad=True)
        found: Tensor = _Biased.apply(y, self.counters[y.device], bias)
        return found


def _held(mode: Linearising, func: Operation, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return func(*args, **kwargs)


def _gain(mode: Linearising, func: Operation, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    def pull(gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return gradient * (y / x).nan_to_num(0, 0, 0)

    return _Replaced.apply(x, lambda x: func(x, *args, **kwargs), pull)


def _layer_norm(
    mode: Linearising, func: Operation, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    def pull(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
        scaled = gradient * torch.rsqrt(x.float().var(-1, correction=0, keepdim=True) + eps)
        scaled = scaled if weight is None else scaled * weight
        return (scaled - scaled.mean(-1, keepdim=True)).to(x.dtype)

    return mode.biased(_Replaced.apply(x, lambda x: func(x, shape, weight, bias, eps), pull), bias)


def _product(mode: Linearising, func: Operation, a: Any, b: Any) -> Tensor:
    y: Tensor = func(a, b)
    if _live(a) and _live(b):
        y.register_hook(lambda gradient: gradient / 2)
    return y


def _sum(mode: Linearising, func: Operation, a: Any, b: Any) -> Tensor:
    y: Tensor = func(a, b)
    return y if _live(a) and _live(b) else mode.biased(y, b if _live(a) else a)


def _linear(mode: Linearising, func: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return mode.biased(func(x, weight, bias), bias)


def _addmm(mode: Linearising, func: Operation, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return mode.biased(func(bias, x, weight), bias)


def _spellings(*names: str) -> list[Operation]:
    return [getattr(home, name) for name in names for home in (torch, Tensor, functional) if hasattr(home, name)]


_RULES: dict[Operation, Operation] = {
    **dict.fromkeys(_spellings("sigmoid", "tanh", "softmax", "rsqrt", "sqrt", "exp", "erf", "softplus"), _held),
    **dict.fromkeys(_spellings("silu", "gelu", "relu", "pow", "square"), _gain),
    **dict.fromkeys(_spellings("mul", "__mul__", "__rmul__", "matmul", "__matmul__", "bmm"), _product),
    **dict.fromkeys(_spellings("add", "__add__", "__radd__"), _sum),
    functional.layer_norm: _layer_norm,
    functional.linear: _linear,
    torch.addmm: _addmm,
}
