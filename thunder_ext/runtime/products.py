"""A linear and its gradients in half precision, with little work for the host. A training step has hundreds."""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..upstream import cublas, driver, fakes
from ..upstream.cublas import ALIGNMENT, Matrix, Problem, Product

_log = logging.getLogger("thunder_ext.launch")

_REMEMBERED_PROBLEMS = 2048
# cuBLASLt counts in 32 bits in places.
_MOST_SIZE = 2**31 - 1


def matrix_of(tensor: Tensor) -> Matrix | None:
    """With all dimensions but the last as its rows. None if they are not evenly spaced, or not aligned."""
    if tensor.ndim < 2 or not 0 < tensor.numel() <= _MOST_SIZE:
        return None
    *outer, (columns, across) = zip(tensor.shape, tensor.stride())
    outer = [(size, stride) for size, stride in outer if size > 1]
    if any(stride != size * step for (_, stride), (size, step) in itertools.pairwise(outer)):
        return None
    rows, down = math.prod(size for size, _ in outer), outer[-1][1] if outer else columns
    if across == 1 and down >= columns:
        matrix = Matrix(rows, columns, down)
    elif down == 1 and across >= rows:
        matrix = Matrix(rows, columns, across, is_by_columns=True)
    else:
        return None
    return matrix if matrix.step * tensor.itemsize % ALIGNMENT == 0 else None


@functools.lru_cache(_REMEMBERED_PROBLEMS)
def _product_for(problem: Problem) -> Product | None:
    try:
        with torch.cuda.device(problem.device):
            return Product(problem)
    except (cublas.Unsupported, OSError) as error:
        _log.debug("torch goes on making a matrix product itself: %s", error)
        return None


class _Direct:
    """One line of a trace. It gives what `by_torch` gives, and leaves to that whatever is out of the ordinary."""

    by_torch: Callable[..., Tensor]
    # Whether a third tensor is added to. Otherwise it is a bias.
    accumulates = False

    def __init__(self) -> None:
        self.run = fakes.specializing(self._function_for)

    def operands(self, first: Matrix, second: Matrix) -> tuple[Matrix, Matrix]:
        raise NotImplementedError

    def shape(self, first: Tensor, second: Tensor) -> Sequence[int]:
        raise NotImplementedError

    def problem(self, first: Tensor, second: Tensor, *third: Tensor) -> Problem | None:
        one, other = matrix_of(first), matrix_of(second)
        if one is None or other is None:
            return None
        left, right = self.operands(one, other)
        shape = self.shape(first, second) if self.accumulates else (right.columns,)
        fits = left.columns == right.rows and all(x.shape == shape and x.is_contiguous() for x in third)
        if not fits or right.columns * first.itemsize % ALIGNMENT or left.rows * right.columns > _MOST_SIZE:
            return None
        adds = bool(third) and not self.accumulates, bool(third) and self.accumulates
        return Problem(left, right, first.dtype, first.get_device(), *adds)

    def _function_for(self, *tensors: Tensor) -> Callable[..., Tensor]:
        dtype, device = tensors[0].dtype, tensors[0].device
        are_alike = all(fakes.is_ordinary(x) and (x.dtype, x.device) == (dtype, device) for x in tensors)
        if not (are_alike and dtype in cublas.DTYPES and device.type == "cuda") or cublas.is_left_to_torch():
            return self.by_torch
        if (problem := self.problem(*tensors)) is None or (product := _product_for(problem)) is None:
            return self.by_torch
        return _function_of(product, tuple(self.shape(*tensors[:2])), self.by_torch)


def _function_of(product: Product, shape: tuple[int, ...], by_torch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    problem, start, empty, current_device = product.problem, product.run, driver.empty_strided, driver.current_device
    dtype, device, accumulates = problem.dtype, problem.device, problem.accumulates

    def run(first: Tensor, second: Tensor, third: Tensor | None = None) -> Tensor:
        left, right, added = first.data_ptr(), second.data_ptr(), 0 if third is None else third.data_ptr()
        # A weight that is sharded or offloaded has no memory, and gets torch's error.
        if (left | right | added) % ALIGNMENT or not (left and right) or current_device() != device:
            return by_torch(first, second) if third is None else by_torch(first, second, third)
        if accumulates and third is not None:
            start(left, right, added)
            return third
        result = empty(shape, strides, dtype)
        start(left, right, result.data_ptr(), added)
        return result

    return run


class Linear(_Direct):
    by_torch = staticmethod(functional.linear)

    def operands(self, x: Matrix, weight: Matrix) -> tuple[Matrix, Matrix]:
        return x, weight.transposed

    def shape(self, x: Tensor, weight: Tensor) -> Sequence[int]:
        return (*x.shape[:-1], weight.shape[0])


class InputGradient(_Direct):
    accumulates = True

    @staticmethod
    def by_torch(grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        if total is None:
            return grad.contiguous().matmul(weight)
        rows = grad.flatten(0, -2)
        total.view(rows.shape[0], weight.shape[1]).addmm_(rows, weight)
        return total

    def operands(self, grad: Matrix, weight: Matrix) -> tuple[Matrix, Matrix]:
        return grad, weight

    def shape(self, grad: Tensor, weight: Tensor) -> Sequence[int]:
        return (*grad.shape[:-1], weight.shape[1])


class WeightGradient(_Direct):
    @staticmethod
    def by_torch(grad: Tensor, x: Tensor) -> Tensor:
        return grad.flatten(0, -2).t().mm(x.flatten(0, -2))

    def operands(self, grad: Matrix, x: Matrix) -> tuple[Matrix, Matrix]:
        return grad.transposed, x

    def shape(self, grad: Tensor, x: Tensor) -> Sequence[int]:
        return grad.shape[-1], x.shape[-1]
