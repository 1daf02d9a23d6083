"""Computing a recorded definition with torch. nvFuser has already chosen the dtype of every result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from ..errors import ThunderExtError
from ..upstream import nvfuser
from ..upstream.nvfuser_types import NvDataType
from ..upstream.proxies import leaves, map_leaves
from .graph import ELEMENTWISE, Graph, Node, TensorOrNumber, Value, view_source


class NotEvaluable(ThunderExtError):
    """Only nvFuser can compute the definition."""


def evaluate(graph: Graph, inputs: Sequence[TensorOrNumber], device: torch.device) -> list[torch.Tensor]:
    """The outputs. As on a GPU, one that only rearranges a tensor may share its memory."""
    known, nodes = dict(zip(graph.inputs, inputs)), graph.needed()
    last_readers = {value: node for node in nodes for value in node.operands}
    kept = {*graph.outputs, *leaves(graph.writes)}

    def read(leaf: object) -> Any:
        if isinstance(leaf, Value) and leaf not in known:
            raise NotEvaluable("The simulator cannot evaluate a value that was made outside `fd.ops`.")
        return known[leaf] if isinstance(leaf, Value) else leaf

    with torch.no_grad():
        for node in nodes:
            args, kwargs = map_leaves(read, node.args), {k: map_leaves(read, v) for k, v in node.kwargs.items()}
            for value, result in zip(leaves(node.results), leaves(_apply(node, args, kwargs, device))):
                known[value] = _cast(result.detach(), value.dtype) if value.dtype is not None else _number(result)
            for value in (value for value in {*node.operands} - kept if last_readers[value] is node):
                del known[value]
        outputs = [read(value) for value in graph.outputs]
        if graph.writes:
            outputs = [
                output if view_source(value) in graph.inputs else output.clone()
                for value, output in zip(graph.outputs, outputs)
            ]
            for value, target in [(read(value).clone(), read(target)) for value, target in graph.writes]:
                target.copy_(value)
    return outputs


def _apply(node: Node, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> object:
    result = next(leaves(node.results))
    if node.op == "define_scalar":
        return args[0] if args else kwargs["value"]
    if node.op == "cast":
        operand = _argument(args, kwargs, 0, "arg")
        return operand if result.dtype else torch.tensor(operand, dtype=_dtype_argument(args, kwargs))
    if node.op == "full":
        shape, value = _argument(args, kwargs, 0, "shape"), _argument(args, kwargs, 1, "fill_value")
        return torch.full(tuple(shape), value, dtype=_wide(result.dtype), device=device)
    if node.op == "iota":
        length, start, step = (_argument(args, kwargs, *place) for place in enumerate(("length", "start", "step")))
        return torch.arange(length, device=device).to(_wide(result.dtype)) * (step or 1) + (start or 0)
    if node.op in ("uniform", "normal"):
        low_or_mean, high_or_deviation = args[:2]
        blank = torch.empty(tuple(_argument(args, kwargs, 2, "shape")), dtype=_wide(result.dtype), device=device)
        return getattr(blank, f"{node.op}_")(low_or_mean, high_or_deviation)
    if node.op in ELEMENTWISE:
        return _elementwise(node.op, args, result.dtype, device)
    if node.op not in _OTHERS:
        raise NotEvaluable(f"The simulator does not know fd.ops.{node.op}. Test this translator on a GPU.")
    return _OTHERS[node.op](*args, **kwargs)


def _argument(args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


def _dtype_argument(args: Sequence[object], kwargs: dict[str, object]) -> torch.dtype:
    return nvfuser.torch_dtype(_argument(args, kwargs, 1, "dtype"))


def _number(value: TensorOrNumber) -> TensorOrNumber:
    return value.item() if isinstance(value, torch.Tensor) else value


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which a kernel computes values of `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_wide(tensor.dtype))


def _widen_fp8(tensor: torch.Tensor) -> torch.Tensor:
    """Torch has few ops for it."""
    return _widen(tensor) if tensor.element_size() == 1 else tensor


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point and dtype.itemsize == 1 and tensor.dtype != dtype:
        # The GPU's conversion to fp8 saturates; torch's overflows.
        tensor = tensor.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return tensor.to(dtype)


def _elementwise(op: str, args: Sequence[object], dtype: torch.dtype | None, device: torch.device) -> torch.Tensor:
    def as_tensor(x: object) -> torch.Tensor:
        wide = {float: torch.float64, complex: torch.complex128}.get(type(x))
        return _widen(x) if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=wide, device=device)

    operands = [as_tensor(x) for x in args]
    condition = [operands.pop(0).bool()] if op == "where" else []
    if dtype is None or dtype is torch.bool:
        # A comparison is made in the tensors' type, unless that would cut a fraction off a number.
        typed = [t for t, x in zip(operands, args[len(condition) :]) if isinstance(x, torch.Tensor)]
        deciding = typed if any(t.is_floating_point() for t in typed) else operands
        dtype = functools.reduce(torch.promote_types, (t.dtype for t in deciding))
        dtype = torch.float64 if op in ("truediv", "reciprocal") and not dtype.is_floating_point else dtype
    if op == "abs":
        dtype = operands[0].dtype  # Of a complex number, the result is real.
    fn = _RENAMED.get(op) or getattr(torch, op)
    return fn(*condition, *(t.to(_wide(dtype)) for t in operands))


def _squeeze(arg: torch.Tensor, dims: Sequence[int], squeeze_expanded: bool = False) -> torch.Tensor:
    return arg[tuple(0 if d in dims or d - arg.ndim in dims else slice(None) for d in range(arg.ndim))]


def _reduction(fn: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def reduce(
        arg: torch.Tensor,
        dims: int | Sequence[int] | NvDataType | None = None,
        keepdim: bool = False,
        dtype: NvDataType | None = None,
        dim: int | None = None,
    ) -> torch.Tensor:
        dims = dim if dims is None else dims
        types = nvfuser.api().DataType
        if isinstance(dims, types):
            dims, dtype = None, dims
        if dtype is not None and dtype != types.Null:
            # nvFuser casts the elements, not their total.
            arg = _cast(arg, nvfuser.torch_dtype(dtype))
        if isinstance(dims, int):
            dims = [dims]
        elif not isinstance(dims, (list, tuple)):
            dims = range(arg.ndim)
        arg = _widen(arg)
        for axis in sorted((d % arg.ndim for d in dims), reverse=True):
            arg = fn(arg, axis, keepdim=bool(keepdim))
        return arg

    return reduce


def _broadcast_in_dim(arg: torch.Tensor, shape: Sequence[int], broadcast_dims: Sequence[int]) -> torch.Tensor:
    return arg[tuple(slice(None) if d in broadcast_dims else None for d in range(len(shape)))].expand(*[shape])


def _slice(
    arg: torch.Tensor,
    start_indices: Sequence[int],
    end_indices: Sequence[int],
    strides: Sequence[int] | None = None,
    manual_normalization: bool = False,
) -> torch.Tensor:
    return arg[tuple(map(slice, start_indices, end_indices, strides or [1] * arg.ndim))]


def _var_mean(
    arg: torch.Tensor, dims: Sequence[int], correction: int = 1, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.var_mean(_widen(arg), list(dims), correction=correction, keepdim=keepdim)


def _welford(arg: torch.Tensor, dims: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    variance, mean = _var_mean(arg, dims, 0)
    count = arg.numel() // max(mean.numel(), 1)
    return mean, variance * count, torch.full_like(mean, count)


def _stride_order(arg: torch.Tensor, stride_order: Sequence[int]) -> torch.Tensor:
    outermost_first = sorted(range(arg.ndim), key=lambda dim: -stride_order[dim])
    return arg.permute(outermost_first).contiguous().permute([outermost_first.index(d) for d in range(arg.ndim)])


_RENAMED: dict[str, Callable[..., torch.Tensor]] = {
    "div": lambda a, b: a / b if a.is_floating_point() or a.is_complex() else torch.div(a, b, rounding_mode="trunc"),
    "erfcinv": lambda a: torch.erfinv(1 - a),
    "mod": torch.fmod,
    "silu": functional.silu,
    "threshold": lambda a, threshold, value: torch.where(a <= threshold, value, a),
    "truediv": torch.true_divide,
}

_OTHERS: dict[str, Callable[..., object]] = {
    "argsort": lambda arg, dim, descending=False, stable=False: arg.argsort(
        dim=dim, descending=descending, stable=stable
    ),
    "broadcast": lambda arg, is_broadcast_dim: arg[
        tuple(None if is_new else slice(None) for is_new in is_broadcast_dim)
    ],
    "broadcast_in_dim": _broadcast_in_dim,
    "cat": lambda tensors, dim=0: torch.cat([*map(_widen_fp8, tensors)], dim),
    "complex": torch.complex,
    "cummax": lambda arg, dim: _widen(arg).cummax(dim).values,
    "cummin": lambda arg, dim: _widen(arg).cummin(dim).values,
    "cumprod": lambda arg, dim: _widen(arg).cumprod(dim),
    "cumsum": lambda arg, dim: _widen(arg).cumsum(dim),
    "embedding_fwd": lambda input, weight, *options, **named: weight[input],
    "expand": lambda arg, shape: arg.expand(*[shape]),
    "gather": lambda arg, index, dim: _widen(arg).gather(dim, index.long()),
    "imag": torch.imag,
    "index_select": lambda arg, index, dim: _widen(arg).index_select(dim, index.flatten()),
    "linear": lambda arg1, arg2, bias=None: functional.linear(arg1, arg2, bias),
    "matmul": torch.matmul,
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "pad": lambda arg, pad_widths, value=None: functional.pad(_widen_fp8(arg), list(pad_widths), value=value),
    "permute": lambda arg, dims: arg.permute(list(dims)),
    "prod": _reduction(torch.prod),
    "rand_like": lambda arg: torch.rand_like(arg),
    "randn_like": lambda arg: torch.randn_like(arg),
    "real": torch.real,
    "reshape": lambda arg, new_shape: arg.reshape(tuple(new_shape)),
    "scatter": lambda arg, index, src, dim: arg.scatter(dim, index.long(), src),
    "segment_set": torch.clone,
    "select": lambda arg, index, dim: arg.select(dim, index),
    "set": lambda arg: arg,
    "size": lambda arg, dim: arg.shape[dim],
    "slice": _slice,
    "squeeze": _squeeze,
    "stride_order": _stride_order,
    "sum": _reduction(torch.sum),
    "take_along_axis": lambda arg, index, dim: torch.take_along_dim(_widen(arg), index.long(), dim),
    "topk": lambda arg, k, dim=-1, largest=True, sorted=False: tuple(arg.topk(k, dim, largest, sorted)),
    "triu": lambda arg, diagonal=0: arg.triu(diagonal),
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "var_mean": _var_mean,
    "welford": _welford,
}
