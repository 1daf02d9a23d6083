"""Writing a translator as its formula: upcasts, broadcasts and `fd` are taken care of."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import thunder
import torch

from thunder_ext import getnv, lcdtype_to_nvdtype, torch_dtype

__all__ = ["Expr", "cat", "formula", "iota", "where"]

Dims = int | Sequence[int] | None
Operand: TypeAlias = "Expr | float"


def formula(fn: Callable[..., object]) -> Callable[..., object]:
    """Make a translator of `fn(*op_args)`, which gets each tensor as an `Expr` and each dtype as torch's.

    One region is not always one kernel. To keep any translator from splitting its region:

    - Keep `cat`, `pad` and `gather` away from reductions. Pick an element with
      `where(iota(x, -1) == index, x, 0.0).sum(-1)`.
    - To swap or join halves, split the dimension into `(2, width // 2)`, and choose with `where` on an `iota`.
    - Slice and `index_select` the op's inputs, not computed tensors. Splitting a dimension and merging it is free.
    - Reduce over one set of dimensions.

    Multiply by a row's reciprocal, so that each row costs one division.
    """

    @functools.wraps(fn)
    def translator(*args: object, fd: Any, lc_to_nv_map: object, **kwargs: object) -> object:
        def wrap(value: object) -> object:
            if isinstance(value, thunder.TensorProxy):
                return Expr(fd, getnv(value, fd, lc_to_nv_map), tuple(value.shape), torch_dtype(value))
            return [*map(wrap, value)] if isinstance(value, (list, tuple)) else torch_dtype(value)

        def unwrap(value: object) -> object:
            if isinstance(value, (list, tuple)):
                return [*map(unwrap, value)]
            return value.stored if isinstance(value, Expr) else value

        return unwrap(fn(*map(wrap, args), **{name: wrap(value) for name, value in kwargs.items()}))

    signature = inspect.signature(fn)
    extras = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("fd", "lc_to_nv_map")]
    parameters = sorted([*signature.parameters.values(), *extras], key=lambda parameter: parameter.kind)
    translator.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return translator


def _unary(op: str) -> Callable[[Expr], Expr]:
    return lambda self: self.apply(op, self)


def _binary(op: str, *, swapped: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: self.apply(op, *((other, self) if swapped else (self, other)))


class Expr:
    """A tensor inside a kernel. Arithmetic broadcasts as in torch, and is done in float32 for narrower floats.

    `dtype` is the type in which the tensor is stored: the argument's, or the one last given to `to`.
    Methods are named as in torch, and `x.apply("atan2", x, y)` reaches the rest of `fd.ops`.
    """

    def __init__(self, fd: Any, stored: Any, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        self.fd, self.stored, self.shape = fd, stored, shape
        self.dtype: torch.dtype = dtype or _dtype_of(stored)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def value(self) -> Any:
        """The nvFuser tensor to compute with."""
        if self.dtype.itemsize >= 4 or self.dtype is torch.bool:
            return self.stored
        wide = torch.float32 if self.dtype.is_floating_point else torch.int32
        return self.fd.ops.cast(self.stored, lcdtype_to_nvdtype(wide))

    def apply(self, op: str, *operands: Operand) -> Expr:
        """Any elementwise `fd.ops.<op>`, on expressions and numbers."""
        exprs = [operand for operand in operands if isinstance(operand, Expr)]
        shape = tuple(torch.broadcast_shapes(*(expr.shape for expr in exprs)))
        numeric = exprs[1:] if op == "where" else exprs
        # nvFuser would compute an integer tensor with a float, or two floats, in float64.
        floats = op == "truediv" or any(isinstance(operand, float) for operand in operands)
        to_float = floats and not any(expr.dtype.is_floating_point for expr in numeric)

        def prepare(operand: Operand) -> object:
            if not isinstance(operand, Expr):
                return operand
            operand = operand.to(torch.float32) if to_float and any(operand is expr for expr in numeric) else operand
            missing = len(shape) - operand.ndim
            flags = [True] * missing + [False] * operand.ndim
            return self.fd.ops.broadcast(operand.value, flags) if missing else operand.value

        result = Expr(self.fd, getattr(self.fd.ops, op)(*map(prepare, operands)), shape)
        return result.to(torch.float32) if to_float and not numeric else result

    def to(self, dtype: torch.dtype) -> Expr:
        """Round to `dtype`, as storing the tensor would."""
        if dtype == self.dtype:
            return self
        value, wanted = self.value, lcdtype_to_nvdtype(dtype)
        return Expr(self.fd, value if value.dtype() == wanted else self.fd.ops.cast(value, wanted), self.shape, dtype)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", swapped=True)
    __pow__, __and__, __or__ = _binary("pow"), _binary("bitwise_and"), _binary("bitwise_or")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    maximum, minimum = _binary("maximum"), _binary("minimum")
    __neg__, __invert__, abs, reciprocal = _unary("neg"), _unary("bitwise_not"), _unary("abs"), _unary("reciprocal")
    exp, exp2, expm1 = _unary("exp"), _unary("exp2"), _unary("expm1")
    log, log1p = _unary("log"), _unary("log1p")
    sqrt, rsqrt, sigmoid, tanh, erf = _unary("sqrt"), _unary("rsqrt"), _unary("sigmoid"), _unary("tanh"), _unary("erf")
    sin, cos, round, floor, isnan = _unary("sin"), _unary("cos"), _unary("round"), _unary("floor"), _unary("isnan")

    def __bool__(self) -> bool:
        raise TypeError("An Expr has no value while the kernel is being built. Choose between values with where().")

    def square(self) -> Expr:
        return self * self

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Expr:
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def _dims(self, dim: Dims) -> list[int]:
        if dim is None:
            dim = range(self.ndim)
        given = [dim] if isinstance(dim, int) else dim
        return sorted(_axis(d, self.ndim) for d in given) if self.ndim else []

    def _reduce(self, op: str, dim: Dims, keepdim: bool) -> Expr:
        if not (dims := self._dims(dim)):
            return self
        kept = tuple(size for d, size in enumerate(self.shape) if d not in dims)
        result = Expr(self.fd, getattr(self.fd.ops, op)(self.value, dims), kept)
        return result._broadcast([d in dims for d in range(self.ndim)]) if keepdim else result

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Expr:
        return self._reduce("sum", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Expr:
        return self._reduce("max", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Expr:
        return self._reduce("min", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Expr:
        count = math.prod(self.shape[d] for d in self._dims(dim))
        return self.sum(dim, keepdim) * (1 / count if count else math.nan)

    def _broadcast(self, is_new: list[bool]) -> Expr:
        sizes = iter(self.shape)
        shape = tuple(1 if new else next(sizes) for new in is_new)
        return Expr(self.fd, self.fd.ops.broadcast(self.stored, is_new), shape, self.dtype)

    def unsqueeze(self, dim: int) -> Expr:
        return self._broadcast([d == _axis(dim, self.ndim + 1) for d in range(self.ndim + 1)])

    def squeeze(self, dim: int) -> Expr:
        dim = _axis(dim, self.ndim)
        shape = self.shape[:dim] + self.shape[dim + 1 :]
        return Expr(self.fd, self.fd.ops.squeeze(self.stored, [dim]), shape, self.dtype)

    def expand(self, shape: Sequence[int]) -> Expr:
        dims = list(range(len(shape) - self.ndim, len(shape)))
        return Expr(self.fd, self.fd.ops.broadcast_in_dim(self.stored, list(shape), dims), tuple(shape), self.dtype)

    def reshape(self, shape: Sequence[int]) -> Expr:
        """Splitting a dimension, and merging it again, costs nothing."""
        shape = torch.empty(self.shape, device="meta").reshape(shape).shape
        if tuple(shape) == self.shape:
            return self
        return Expr(self.fd, self.fd.ops.reshape(self.stored, list(shape)), tuple(shape), self.dtype)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Expr:
        dim = _axis(dim, self.ndim)
        return self.reshape([*self.shape[:dim], *sizes, *self.shape[dim + 1 :]])

    def narrow(self, dim: int, start: int, length: int) -> Expr:
        dim = _axis(dim, self.ndim)
        # nvFuser would clip a range that does not fit, and `shape` would be wrong from here on.
        shape = tuple(torch.empty(self.shape, device="meta").narrow(dim, start, length).shape)
        start += self.shape[dim] if start < 0 else 0
        if shape == self.shape:
            return self
        starts = [start if d == dim else 0 for d in range(self.ndim)]
        ends = [first + size for first, size in zip(starts, shape)]
        return Expr(self.fd, self.fd.ops.slice(self.stored, starts, ends), shape, self.dtype)

    def chunk(self, count: int, dim: int = -1) -> list[Expr]:
        length, rest = divmod(self.shape[dim], count)
        if rest:
            raise ValueError(f"a dimension of size {self.shape[dim]} does not split into {count} equal chunks")
        return [self.narrow(dim, index * length, length) for index in range(count)]

    def index_select(self, dim: int, index: Expr) -> Expr:
        """nvFuser can only look up in a kernel's input; anything else ends the kernel before it."""
        dim = _axis(dim, self.ndim)
        flat = index.reshape([math.prod(index.shape)])
        shape = (*self.shape[:dim], *flat.shape, *self.shape[dim + 1 :])
        rows = Expr(self.fd, self.fd.ops.index_select(self.stored, flat.stored, dim), shape, self.dtype)
        return rows.unflatten(dim, index.shape)


def _axis(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range for {ndim} dimensions")
    return dim % ndim


def _dtype_of(tensor: Any) -> torch.dtype:
    computed = (torch.float32, torch.float64, torch.bool, torch.int64, torch.int32, torch.complex64, torch.complex128)
    return next(dtype for dtype in computed if lcdtype_to_nvdtype(dtype) == tensor.dtype())


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    return condition.apply("where", condition, if_true, if_false)


def iota(like: Expr, dim: int) -> Expr:
    """0, 1, 2... along one dimension of `like`, with size 1 in the others."""
    dim = _axis(dim, like.ndim)
    positions = like.fd.ops.iota(like.shape[dim], 0, 1, lcdtype_to_nvdtype(torch.int64))
    line = Expr(like.fd, positions, (like.shape[dim],), torch.int64)
    return line._broadcast([d != dim for d in range(like.ndim)]) if like.ndim > 1 else line


def cat(parts: Sequence[Expr], dim: int = -1) -> Expr:
    """Beside a reduction this splits the region into several kernels; `where` on an `iota` does not."""
    first, dim = parts[0], _axis(dim, parts[0].ndim)
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    return Expr(first.fd, first.fd.ops.cat([part.value for part in parts], dim), shape)
