"""How each of torch's operations is linearised. No rule changes a value; each only changes what flows backwards.

| Operation | Backwards |
|---|---|
| A gate or a scale, such as sigmoid, softmax, rsqrt or a divisor | Held at its value |
| An activation f, a clamp or a power | Its gain f(x) / x is held |
| A norm | Its scale is held |
| A product of two live values, cell by cell | Each factor gets half |
| A matrix product of two live values | The left one is a pattern, and is held |
| A constant that is added, joined on or written in | It is a bias |

So the model becomes linear in its input and its biases, and gradient × value is conserved from layer to layer. The
rules are of operations and not of modules, so they know no family. In a linear-attention layer, the rule for matrix
products holds the queries and keys, and that for gates holds the learning rate and the decay.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rikugan.engine.linear.nodes import InputTally, for_all_seeds, replaced
from rikugan.model.attention import widened

if TYPE_CHECKING:
    from rikugan.engine.linear.mode import Linearising

Function = Callable[..., Any]
Rule = Callable[..., Any]
"""Is given the mode, torch's function and its arguments, of which at least one is live."""
UNSEEN = "a kernel outside autograd"
_CUT, _GATE = "rikugan_cut_by", "rikugan_is_gate"


def cause_of(x: Tensor) -> str | None:
    """What cut this value off from the input, if it depends on it."""
    return vars(x).get(_CUT)


def cut_by(cause: str | None, made: Any) -> Any:
    """Mark the floating-point tensors in `made` that are outside the graph."""
    for x in () if cause is None else made if isinstance(made, list | tuple) else (made,):
        if isinstance(x, Tensor) and x.is_leaf and x.is_floating_point() and not isinstance(x, torch.nn.Parameter):
            setattr(x, _CUT, cause)
    return made


def is_gate(x: Tensor) -> bool:
    """Whether it is held, and in the graph only so that its gradient can be read."""
    return _GATE in vars(x)


def as_gate(made: Any) -> Any:
    for x in made if isinstance(made, list | tuple) else (made,):
        if isinstance(x, Tensor) and x.requires_grad:
            setattr(x, _GATE, True)
    return made


def _live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not is_gate(value)


def _promoted(mode: Linearising, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_promoted(mode, each) for each in value)
    constant = isinstance(value, Tensor) and value.is_floating_point() and not value.requires_grad
    return mode.constant(value) if constant else value


def written(mode: Linearising, rule: Rule, func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An operation that writes into `x`."""
    whole = x if x._base is None else x._base
    if rule in (_joined, _filled) or whole is not x:
        if whole.is_floating_point() and not whole.requires_grad:
            whole.copy_(mode.constant(cut_by(cause_of(whole), whole.clone())))
            x.grad_fn  # noqa: B018 - a view learns that its base has joined the graph only when it is asked
        if rule in (_joined, _filled):
            return rule(mode, func, x, *args, **kwargs)
    others = (each.clone() if isinstance(each, Tensor) and each._base is whole else each for each in args)
    y = rule(mode, lambda x, *rest, **named: func(x.clone(), *rest, **named), x, *others, **kwargs)
    with torch.set_grad_enabled(y.requires_grad):
        x.copy_(y)
    return x if y.requires_grad else y


def _held(name: str, mode: Linearising, func: Function, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return cut_by(name, func(*args, **kwargs))


def _size(mode: Linearising, func: Function, *args: Any, **kwargs: Any) -> Any:
    """A constant times a length, as in steering by the stream's norm, is still a bias."""
    with torch.no_grad():
        return func(*args, **kwargs)


def _scale(name: str, mode: Linearising, func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.ndim == 0 or x.shape[-1] == 1:
        return _size(mode, func, x, *args, **kwargs)
    return _held(name, mode, func, x, *args, **kwargs)


def _gain(mode: Linearising, func: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not _live(x) or any(map(_live, (*args, *kwargs.values()))):
        return func(x, *args, **kwargs)
    with torch.no_grad():
        y = func(x, *args, **kwargs)
        gain = (y / x).nan_to_num_(0, 0, 0)
    return replaced(x, y, torch.mul, gain)


def _power(mode: Linearising, func: Function, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent < 1:
        return _scale("pow", mode, func, x, exponent)
    return _gain(mode, func, x, exponent)


def _norm(
    mode: Linearising, x: Tensor, y: Tensor, shape: Any, weight: Any, bias: Any, eps: float, *, centred: bool
) -> Tensor:
    axes = tuple(range(-1 if isinstance(shape, int) else -len(shape), 0))
    wide, tally, block, dtype = widened(x.detach()), mode.tally, mode.block, x.dtype
    spread = (wide - wide.mean(axes, keepdim=True) if centred else wide).square().mean(axes, keepdim=True)

    def pull(gradient: Tensor, scale: Tensor) -> Tensor:
        wide = widened(gradient)
        if bias is not None:
            tally.add_bias(block, (wide * bias).sum())
        scaled = wide * scale if weight is None else wide * scale * weight
        return (scaled - scaled.mean(axes, keepdim=True) if centred else scaled).to(dtype)

    return replaced(x, y, pull, (spread + eps).rsqrt())


def _layer_norm(
    mode: Linearising, func: Function, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _norm(mode, x, func(x.detach(), shape, weight, bias, eps), shape, weight, bias, eps, centred=True)


def _rms_norm(mode: Linearising, func: Function, x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    y = func(x.detach(), shape, weight, eps)
    eps = torch.finfo(widened(x).dtype).eps if eps is None else eps
    return _norm(mode, x, y, shape, weight, None, eps, centred=False)


def _product(mode: Linearising, func: Function, a: Any, other: Any) -> Tensor:
    y: Tensor = func(a, other)
    if _live(a) and _live(other):
        y.register_hook(lambda gradient: None if gradient is None else gradient / 2)
    return y


def _quotient(mode: Linearising, func: Function, a: Any, other: Any, **kwargs: Any) -> Any:
    return func(a, other.detach() if _live(other) else other, **kwargs)


def _mixing(mode: Linearising, func: Function, *args: Any, **kwargs: Any) -> Any:
    """Of its live arguments, all but the last are held."""
    patterns = [index for index, x in enumerate(args) if _live(x)][:-1]
    return func(*(x.detach() if index in patterns else x for index, x in enumerate(args)), **kwargs)


def _attention(mode: Linearising, func: Function, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(query.detach(), key.detach(), *args, **kwargs)


def _grouped(mode: Linearising, func: Function, x: Tensor, weight: Tensor, offs: Any = None, **kwargs: Any) -> Any:
    """Each expert's rows by its matrix. Autograd's own backward would take the seeds one at a time."""
    if offs is None or x.ndim != 2 or _live(weight) or any(value is not None for value in kwargs.values()):
        return func(x, weight, offs=offs, **kwargs)

    def pull(gradient: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        def together(gradients: Tensor) -> Tensor:
            rows = gradients.transpose(0, 1).flatten(0, 1).contiguous()
            found: Tensor = func(rows, weight.mT, offs=ends * len(gradients))
            return found.unflatten(0, (-1, len(gradients))).transpose(0, 1)

        return for_all_seeds(together, gradient)

    return replaced(x, func(x.detach(), weight, offs=offs), pull, weight, offs)


def _joined(mode: Linearising, func: Function, *args: Any, **kwargs: Any) -> Any:
    """An operation that is linear in all its floating-point tensors together."""
    return func(*_promoted(mode, list(args)), **{name: _promoted(mode, x) for name, x in kwargs.items()})


def _filled(mode: Linearising, func: Function, *args: Any, **kwargs: Any) -> Any:
    """The same, where a number may stand for the last tensor."""
    *rest, last = args
    if isinstance(last, int | float) and last and math.isfinite(last):
        last = next(x for x in rest if _live(x)).new_full((), last)
    return _joined(mode, func, *rest, last, **kwargs)


def _chosen(mode: Linearising, func: Function, first: Any, second: Any, other: Any) -> Any:
    if isinstance(second, int | float) and second and math.isfinite(second):
        second = other.new_full((), second)
    return _filled(mode, func, first, second, other)


def _scattered(mode: Linearising, func: Function, x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """As an image's features join the text. Autograd's own backward would take the seeds one at a time."""
    if _live(source):
        return _joined(mode, func, x, mask, source)
    return mode.constant(cut_by(cause_of(source), func(x.detach(), mask, source))).where(mask, x)


def _windows(mode: Linearising, func: Function, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """The same values as a copy, since autograd's own backward would take the seeds one at a time."""
    axis, places = axis % x.ndim, func(torch.arange(x.shape[axis], device=x.device), 0, size, step)
    return x.index_select(axis, places.flatten()).unflatten(axis, places.shape).movedim(axis + 1, -1)


def _sum(mode: Linearising, func: Function, *args: Any, **kwargs: Any) -> Tensor:
    y: Tensor = _joined(mode, func, *args, **kwargs)
    if any(isinstance(x, int | float) and x for x in args):
        numbers = [None if isinstance(x, Tensor) else x for x in args]
        y.register_hook(partial(_count_number, mode.tally, mode.block, partial(func, **kwargs), numbers))
    return y


def _count_number(
    tally: InputTally, block: int, func: Function, numbers: Sequence[Any], gradient: Tensor | None
) -> None:
    if gradient is not None:
        zero = torch.zeros(())
        tally.add_bias(block, widened(gradient).sum() * float(func(*(zero if x is None else x for x in numbers))))


def _bias_third(mode: Linearising, func: Function, x: Any, weight: Any, bias: Any = None, *args: Any, **kw: Any) -> Any:
    return func(x, weight, _promoted(mode, bias), *args, **kw)


def _bias_first(mode: Linearising, func: Function, bias: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _mixing(mode, partial(func, _promoted(mode, bias)), *args, **kwargs)


def _addmm(mode: Linearising, func: Function, bias: Tensor, x: Tensor, weight: Tensor, **kwargs: Any) -> Any:
    """For a few rows on some CPUs, the default kernel takes three times as long as oneDNN over gradient @ weight.T."""
    suits = x.is_cpu and x.dtype == torch.float32 and weight.is_contiguous() and torch.backends.mkldnn.is_available()
    if kwargs or _live(bias) or _live(weight) or cause_of(bias) or not suits:
        return _bias_first(mode, func, bias, x, weight, **kwargs)
    tally, block = mode.tally, mode.block

    def pull(gradient: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        tally.add_bias(block, (gradient * bias).sum())
        return for_all_seeds(lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""), gradient)

    return replaced(x, func(bias, x.detach(), weight), pull, weight, bias)


_GATES = "sigmoid tanh erf softmax log_softmax softplus exp log log_sigmoid hardsigmoid logsumexp sign round floor"
_ACTIVATIONS = (
    "silu gelu relu relu6 leaky_relu prelu elu selu celu mish hardswish hardtanh softsign hardshrink softshrink "
    "threshold square expm1 log1p clamp clip clamp_min clamp_max maximum minimum normalize tanh_activation"
)
_JOINS = "cat concat concatenate stack hstack vstack copy index_add index_copy index_put scatter_add slice_scatter"

RULES: dict[str, Rule] = {
    **{name: partial(_held, name) for name in _GATES.split()},
    **{name: partial(_scale, name) for name in ("rsqrt", "sqrt", "reciprocal", "rdiv", "rtruediv")},
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm", "std", "var"], _size),
    **dict.fromkeys(_ACTIVATIONS.split(), _gain),
    **dict.fromkeys(["mul", "rmul", "multiply"], _product),
    **dict.fromkeys(["div", "truediv", "divide", "true_divide"], _quotient),
    **dict.fromkeys(["matmul", "mm", "bmm", "einsum", "linalg_solve_triangular"], _mixing),
    **dict.fromkeys(["grouped_mm", "grouped_mm_fallback"], _grouped),
    **dict.fromkeys(["add", "radd", "sub", "rsub", "subtract"], _sum),
    **dict.fromkeys(_JOINS.split(), _joined),
    **dict.fromkeys(["setitem", "masked_fill", "index_fill", "fill", "scatter"], _filled),
    **dict.fromkeys(["linear", "conv1d"], _bias_third),
    "addmm": _addmm,
    "baddbmm": _bias_first,
    "where": _chosen,
    "masked_scatter": _scattered,
    "unfold": _windows,
    "pow": _power,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    **dict.fromkeys(["scaled_dot_product_attention", "multi_head_attention_forward"], _attention),
}
"""By the name of torch's function, without its underscores. Any other operation keeps its own gradient."""
