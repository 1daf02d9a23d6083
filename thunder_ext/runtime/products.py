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

from ..kernels import joining
from ..kernels.launch_list import Entry, LaunchList, Output
from ..kernels.relaunching import Form
from ..kernels.replaying import replay_of
from ..ops.layout import Layout
from ..upstream import cublas, fakes
from ..upstream.cublas import ALIGNMENT, Activation, Matrix, Problem, Product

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
def _replay_for(problem: Problem, shape: tuple[int, ...]) -> Callable[[Sequence[Tensor]], list[Tensor] | None] | None:
    try:
        with torch.cuda.device(problem.device):
            return replay_of(_list_of(Product(problem), shape), ALIGNMENT)
    except (cublas.Unsupported, OSError) as error:
        _log.debug("torch goes on making a matrix product itself: %s", error)
        return None


def _list_of(product: Product, shape: tuple[int, ...]) -> LaunchList:
    problem = product.problem
    count = 3 if problem.has_bias or problem.accumulates else 2
    form = Form(shape, Layout.contiguous(shape).strides, str(problem.dtype).removeprefix("torch."))
    third, new, workspace = (2, 0), (count + 1, 0), (count + 2, 0)
    result = third if problem.accumulates else new
    places = (0, 0), (1, 0), result, third if problem.has_bias else None, workspace if product.workspace_bytes else None
    buffers = Form.of_bytes(0), form, Form.of_bytes(product.workspace_bytes)
    return LaunchList(problem.device, count, [Entry(product.launcher, places)], buffers, [Output(result)])


class _Direct:
    """One line of a trace. It gives what `by_torch` gives, and leaves to that whatever is out of the ordinary."""

    by_torch: Callable[..., Tensor]
    # Whether a third tensor is added to. Otherwise it is a bias.
    accumulates = False
    activation: Activation | None = None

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
        return Problem(left, right, first.dtype, first.get_device(), *adds, self.activation)

    def _function_for(self, *tensors: Tensor) -> Callable[..., Tensor]:
        dtype, device = tensors[0].dtype, tensors[0].device
        are_alike = all(fakes.is_ordinary(x) and (x.dtype, x.device) == (dtype, device) for x in tensors)
        if not (are_alike and dtype in cublas.DTYPES and device.type == "cuda") or cublas.is_left_to_torch():
            return self.by_torch
        problem, by_torch = self.problem(*tensors), self.by_torch
        if problem is None or (replay := _replay_for(problem, tuple(self.shape(*tensors[:2])))) is None:
            return by_torch

        def run(*given: Tensor) -> Tensor:
            # A weight that is sharded or offloaded has no memory, and gets torch's error.
            return by_torch(*given) if (results := replay(given)) is None else results[0]

        return run


class Linear(_Direct):
    by_torch: Callable[..., Tensor] = staticmethod(functional.linear)

    def operands(self, x: Matrix, weight: Matrix) -> tuple[Matrix, Matrix]:
        return x, weight.transposed

    def shape(self, x: Tensor, weight: Tensor) -> Sequence[int]:
        return (*x.shape[:-1], weight.shape[0])


class ActivatedLinear(Linear):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        after = torch.relu if activation is Activation.RELU else functools.partial(functional.gelu, approximate="tanh")
        self.activation, self.by_torch = activation, lambda *given: after(functional.linear(*given))


class InputGradient(_Direct):
    accumulates = True

    @staticmethod
    def by_torch(grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        if total is None:
            return grad.contiguous().matmul(weight)
        joining.refuse("torch adds to a gradient")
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
