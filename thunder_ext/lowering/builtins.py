"""Torch's own functions as Thunder lines. References and replayed graphs share this table."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ..upstream import steps, traces
from ..upstream.proxies import TensorProxy, TensorSpec, tensors, to_thunder, torch_dtype
from ..upstream.sizes import Size
from ..upstream.traces import ltorch, prims

Bound: TypeAlias = TensorProxy | float | None

_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_OPERATORS |= {f"{name}_": f"bitwise_{name}" for name in ("and", "or")} | {"xor": "bitwise_xor"}
_ASSIGNING = {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"}

# These take a tensor of no dimensions wherever they take a number.
ARITHMETIC = frozenset(
    "add sub mul div true_divide floor_divide remainder eq ne lt le gt ge where masked_fill clamp".split()  # noqa: SIM905
)


def name_of(func: Any) -> str:
    """Torch's name for a function, method, property or operator: `x += y` is `add_`."""
    name = str(getattr(func, "__name__", type(func).__name__))
    if name == "__get__":
        return str(func.__self__.__name__)
    if getattr(operator, name, None) is not func:
        return name
    if name.startswith("i") and (stem := name[1:]) in _ASSIGNING:
        return f"{_OPERATORS.get(stem) or _OPERATORS.get(f'{stem}_', stem)}_"
    return _OPERATORS.get(name, name)


def trace_builtin(
    func: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    dtype: torch.dtype | None,
    device: torch.device,
) -> Any:
    """Trace the call on proxies. `dtype` and `device` are those of torch's result."""
    name = name_of(func)
    if name.removesuffix("_") in ARITHMETIC:
        args = [_as_tensor(x, device) if type(x) is Size else x for x in args]
        kwargs = {key: _as_tensor(x, device) if type(x) is Size else x for key, x in kwargs.items()}
    if name in _FACTORIES:
        return _FACTORIES[name](dtype, device, *args, **kwargs)
    if name in _CASTS:
        return ltorch.to(args[0], dtype)
    if name in _REPAIRED:
        return _REPAIRED[name](*args, **kwargs)
    if (function := traces.thunder_function(func)) is not None:
        return function(*args, **kwargs)
    if vars(operator).get(func.__name__, operator) == func:
        return func(*args)
    attribute = getattr(args[0], name)
    return attribute if func.__name__ == "__get__" else attribute(*args[1:], **kwargs)


def _as_tensor(size: Size, device: torch.device) -> TensorProxy:
    """Thunder would convert a number for the op, and so read its value."""
    one = prims.iota(1, start=size, step=1, device=to_thunder(device), dtype=to_thunder(torch.int64))
    return prims.squeeze(one, (0,))


def _relu(x: TensorProxy, inplace: bool = False) -> TensorProxy:
    """Thunder's own turns NaN into zero."""
    result = RELU(x) if torch_dtype(x).is_floating_point else ltorch.relu(x)
    return ltorch.copy_(x, result) if inplace else result


RELU = steps.composite(
    "relu", lambda x: ltorch.where(ltorch.gt(0.0, x), 0.0, x), lambda grad, y, x: ltorch.where(y <= 0, 0.0, grad)
)


def _in_float32(formula: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    """As torch computes an activation, or its gradient, of 16-bit tensors."""

    def apply(first: TensorProxy, *rest: object) -> TensorProxy:
        wide = torch.promote_types(torch_dtype(first), torch.float32)
        given = (ltorch.to(x, wide) if isinstance(x, TensorProxy) else x for x in (first, *rest))
        return ltorch.to(formula(*given), torch_dtype(first))

    return apply


def _silu_gradient(grad: TensorProxy, y: TensorProxy, x: TensorProxy) -> TensorProxy:
    gate = ltorch.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


# Thunder differentiates through `exp`, and gets NaN where that overflows.
_SIGMOID = steps.composite("sigmoid", ltorch.sigmoid, _in_float32(lambda grad, y, x: grad * (1 - y) * y))
_SILU = steps.composite("silu", _in_float32(lambda x: x * ltorch.sigmoid(x)), _in_float32(_silu_gradient))


def _silu(x: TensorProxy, inplace: bool = False) -> TensorProxy:
    return ltorch.copy_(x, _SILU(x)) if inplace else _SILU(x)


def _clamp_gradient(grad: TensorProxy, y: TensorProxy, x: TensorProxy, min: Bound, max: Bound) -> TensorProxy:
    return ltorch.where(x == y, grad, 0.0)


# At a bound Thunder's gradient is not torch's.
_CLAMP = steps.composite("clamp", ltorch.clamp, _clamp_gradient)


def _clamp(x: TensorProxy, min: Bound = None, max: Bound = None) -> TensorProxy:
    is_between_numbers = torch_dtype(x).is_floating_point and not tensors([min, max])
    return (_CLAMP if is_between_numbers else ltorch.clamp)(x, min, max)


def _log_shares(x: TensorProxy, dim: int) -> TensorProxy:
    shifted = x - ltorch.amax(x, dim, True)
    return shifted - ltorch.log(ltorch.sum(ltorch.exp(shifted), dim, True))


# Thunder subtracts `logsumexp`, which is rounded away beside large values, and gives no NaN beside an infinity.
_LOG_SOFTMAX = steps.composite(
    "log_softmax",
    _in_float32(_log_shares),
    _in_float32(lambda grad, y, x, dim: grad - ltorch.exp(y) * ltorch.sum(grad, dim, True)),
)


def _log_softmax(
    x: TensorProxy, dim: int, *more: object, dtype: torch.dtype | None = None, **options: object
) -> TensorProxy:
    dtype = dtype or next((given for given in more if isinstance(given, torch.dtype)), None)
    return _LOG_SOFTMAX(x if dtype is None else ltorch.to(x, dtype), operator.index(dim))


def _pow(base: TensorProxy | float, exponent: TensorProxy | float) -> TensorProxy:
    """Torch takes a root for these, which is NaN at minus infinity."""
    if type(exponent) is float and abs(exponent) == 0.5:
        return ltorch.sqrt(base) if exponent > 0 else ltorch.rsqrt(base)
    return ltorch.pow(base, exponent)


def _in_steps(name: str) -> Callable[..., TensorProxy]:
    """Its gradient is zeros. Thunder has none, and an optimizer treats a weight with none differently."""
    stock = getattr(ltorch, name)
    symbol = steps.composite(name, stock, lambda grad, y, x: ltorch.where(y > math.inf, grad, 0.0))
    return lambda x, **options: symbol(x) if torch_dtype(x).is_floating_point and not options else stock(x, **options)


def _mean(
    x: TensorProxy, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorProxy:
    shape = TensorSpec.of(x).shape
    count = math.prod(shape if dim in (None, (), []) or not shape else (shape[d] for d in _listed(dim)))
    if type(count) is not Size:
        return ltorch.mean(x, dim, keepdim, dtype=dtype)
    dtype = dtype or torch_dtype(x)
    total = ltorch.sum(ltorch.to(x, dtype), dim, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return ltorch.to(total / _as_tensor(count, TensorSpec.of(x).device), dtype)


def _sum(x: TensorProxy, /, *args: object, dtype: torch.dtype | None = None, **options: object) -> TensorProxy:
    """nvFuser gives any sum of integers 64 bits, and Thunder takes it to have the type that was asked for."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return ltorch.sum(x, *args, dtype=dtype, **options)
    return ltorch.to(ltorch.sum(ltorch.to(x, dtype), *args, **options), dtype)


def _listed(dims: int | Sequence[int]) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims


def _cat(tensors: Sequence[TensorProxy], dim: int = 0) -> TensorProxy:
    """Torch lets an empty vector stand for an empty tensor of any rank, and a key-value cache starts as one."""
    rest = [tensor for tensor in tensors if tensor.ndim != 1 or tensor.shape[0] != 0]
    if not rest or len(rest) == len(tensors) or rest[0].ndim == 1:
        return ltorch.cat(tensors, dim)
    shape = list(rest[0].shape)
    shape[dim] = 0
    # It still takes part in type promotion.
    others = {tensor.dtype for tensor in tensors} - {tensor.dtype for tensor in rest}
    return ltorch.cat([*rest, *(ltorch.zeros(shape, dtype=d, device=rest[0].device) for d in others)], dim)


_REPAIRED: dict[str, Callable[..., TensorProxy]] = {
    "relu": _relu,
    "relu_": functools.partial(_relu, inplace=True),
    "sigmoid": _SIGMOID,
    "sigmoid_": lambda x: ltorch.copy_(x, _SIGMOID(x)),
    "silu": _silu,
    "log_softmax": _log_softmax,
    "pow": _pow,
    "pow_": lambda x, exponent: ltorch.copy_(x, _pow(x, exponent)),
    # Thunder's tensors have no `%`.
    "remainder": lambda input, other: ltorch.remainder(input, other),
    "sum": _sum,
    "mean": _mean,
    # Dynamo gives `torch.rms_norm`, and Thunder knows only the one in `functional`.
    "rms_norm": ltorch.rms_norm,
    "cat": _cat,
    "concat": _cat,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "detach": traces.detach,
    # `1 / x` and `1 % x` in a reference, as torch computes them.
    "__rdiv__": lambda x, other: ltorch.mul(ltorch.reciprocal(x), other),
    "__rmod__": lambda x, other: ltorch.remainder(other, x),
    **{name: _in_steps(name) for name in ("ceil", "floor", "round", "sign", "trunc")},
}
_CASTS = frozenset({"half", "bfloat16", "float", "double", "long", "int", "short", "char", "byte", "bool"})


def _filled(
    dtype: torch.dtype, device: torch.device, size: Sequence[int], fill_value: object, /, **options: object
) -> TensorProxy:
    if options.keys() - {"dtype", "device"} or tensors(fill_value) or isinstance(fill_value, (list, tuple)):
        raise NotImplementedError("only a number, a dtype and a device can be given")
    return ltorch.full(tuple(size), fill_value, dtype=dtype, device=device)


def _size_among(sizes: Sequence[Any], options: dict[str, Any]) -> Sequence[int]:
    """It is given as several ints, as one sequence, or as the keyword `size`, which is taken out of the options."""
    if not sizes:
        return options.pop("size")
    return sizes if isinstance(sizes[0], int) else sizes[0]


def _new_filled(fill_value: int) -> Callable[..., TensorProxy]:
    def make(
        dtype: torch.dtype, device: torch.device, like: TensorProxy, /, *sizes: object, **options: object
    ) -> TensorProxy:
        size = _size_among(sizes, options)
        return _filled(dtype, device, size, fill_value, **options)

    return make


def _new_empty(
    dtype: torch.dtype, device: torch.device, like: TensorProxy, /, *sizes: object, **options: object
) -> TensorProxy:
    size = _size_among(sizes, options)
    if options.keys() - {"dtype", "device"}:
        raise NotImplementedError("only a dtype and a device can be given")
    return ltorch.empty(tuple(size), dtype=dtype, device=device)


def _scalar(dtype: torch.dtype, device: torch.device, value: object, /, **options: object) -> TensorProxy:
    return _filled(dtype, device, (), value)


# Each takes its result's dtype and device, and then the call's arguments.
_FACTORIES: dict[str, Callable[..., TensorProxy]] = {
    "tensor": _scalar,
    "as_tensor": _scalar,
    "scalar_tensor": _scalar,
    "new_empty": _new_empty,
    "new_zeros": _new_filled(0),
    "new_ones": _new_filled(1),
    "new_full": lambda t, d, like, /, size, fill_value, **options: _filled(t, d, size, fill_value),
}
