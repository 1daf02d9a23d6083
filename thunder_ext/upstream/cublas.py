"""cuBLASLt's matrix product, set up once for its sizes. Torch sets it up anew on every call."""

from __future__ import annotations

import ctypes
import enum
import functools
import weakref
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from . import driver

# In bytes, of every address and of the step between rows.
ALIGNMENT = 16

# The numbers of cublasLt.h and library_types.h.
DTYPES = {torch.float16: 2, torch.bfloat16: 14}
_FLOAT32, _COMPUTE_IN_FLOAT32, _PARTIAL_SUMS_IN_FLOAT32 = 0, 68, 2
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_ADDRESS = 3, 4, 7, 8
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_ADD_BIAS = 4
_WORKSPACE_BYTES = 2**25
_ZERO, _ONE = c_float(0), c_float(1)


class Unsupported(RuntimeError):
    """cuBLASLt has refused."""


class Activation(enum.IntEnum):
    """Its bit in an epilogue. Both keep a NaN."""

    RELU = 2
    GELU = 32


@dataclass(frozen=True)
class Matrix:
    """`step` elements lie between two of its rows in memory, or between two of its columns."""

    rows: int
    columns: int
    step: int
    is_by_columns: bool = False

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.columns, self.rows, self.step, not self.is_by_columns)


@dataclass(frozen=True)
class Problem:
    """`left @ right`, into a dense result. That is added to if it `accumulates`."""

    left: Matrix
    right: Matrix
    dtype: torch.dtype
    device: int
    has_bias: bool = False
    accumulates: bool = False
    activation: Activation | None = None


class _Algorithm(ctypes.Structure):
    _fields_ = (
        ("choice", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that torch has loaded."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise Unsupported(f"cublasLt{name} answered {status}")


def _created(kind: str, *args: object) -> c_void_p:
    _call(f"{kind}Create", byref(made := c_void_p()), *args)
    weakref.finalize(made, _call, f"{kind}Destroy", c_void_p(made.value)).atexit = False
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _handle(device: int) -> c_void_p:
    _call("Create", byref(handle := c_void_p()))
    return handle


class Product:
    """Made and launched with the problem's device as the current one. Its sums are all in float32."""

    def __init__(self, problem: Problem) -> None:
        driver.thread.take_context(problem.device)
        self.problem = problem
        # Its matrices are by columns, so it is given the transpose of the whole product.
        left, right = problem.left, problem.right
        self._layouts = [*map(self._layout, (right, left, Matrix(left.rows, right.columns, right.columns)))]
        self._algorithm = self._best_algorithm()
        self.workspace_bytes: int = self._algorithm.workspace_bytes

    def _layout(self, matrix: Matrix) -> c_void_p:
        sizes = (matrix.rows, matrix.columns) if matrix.is_by_columns else (matrix.columns, matrix.rows)
        return _created("MatrixLayout", DTYPES[self.problem.dtype], *map(c_uint64, sizes), c_int64(matrix.step))

    def _description(self) -> c_void_p:
        description = _created("MatmulDesc", _COMPUTE_IN_FLOAT32, _FLOAT32)
        for attribute, matrix in ((_TRANSPOSE_A, self.problem.right), (_TRANSPOSE_B, self.problem.left)):
            _set("MatmulDesc", description, attribute, c_int32(matrix.is_by_columns))
        if epilogue := _ADD_BIAS * self.problem.has_bias | (self.problem.activation or 0):
            _set("MatmulDesc", description, _EPILOGUE, c_int32(epilogue))
        return description

    def _best_algorithm(self) -> _Algorithm:
        """By cuBLASLt's own estimate."""
        found, number, preference = _Algorithm(), c_int32(), _created("MatmulPreference")
        _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        _set("MatmulPreference", preference, _REDUCTIONS, c_int32(_PARTIAL_SUMS_IN_FLOAT32))
        for attribute in _ALIGNMENTS:
            _set("MatmulPreference", preference, attribute, c_int32(ALIGNMENT))
        given = _handle(self.problem.device), self._description(), *self._layouts, self._layouts[-1], preference
        _call("MatmulAlgoGetHeuristic", *given, 1, byref(found), byref(number))
        if not number.value:
            raise Unsupported("cuBLASLt has no algorithm for it")
        return found

    def launcher(self, stream: driver.Stream) -> driver.Launcher:
        """Its parameters are the left matrix, the right one, the result, the bias and the workspace."""
        memory, description = (c_uint64 * 5)(), self._description()
        left, right, result, bias, workspace = (c_void_p.from_buffer(memory, 8 * word) for word in range(5))
        of_right, of_left, of_result = self._layouts
        multiply = functools.partial(
            _library().cublasLtMatmul,
            *(_handle(self.problem.device), description),
            *(byref(_ONE), right, of_right, left, of_left),
            *(byref(_ONE if self.problem.accumulates else _ZERO), result, of_result, result, of_result),
            *(byref(self._algorithm), workspace, c_size_t(self.workspace_bytes), stream),
        )
        point_to_bias = functools.partial(
            _library().cublasLtMatmulDescSetAttribute, description, _BIAS_ADDRESS, byref(bias), c_size_t(8)
        )
        start = (lambda: point_to_bias() or multiply()) if self.problem.has_bias else multiply
        return driver.Launcher(f"cuBLASLt's {self.problem}", memoryview(memory).cast("B").cast("Q"), range(5), start)


def is_left_to_torch() -> bool:
    """Whether a mode is to see each product, or the user has said how torch is to make them."""
    matmul = torch.backends.cuda.matmul
    may_split = (
        matmul.allow_bf16_reduced_precision_reduction_split_k and matmul.allow_fp16_reduced_precision_reduction_split_k
    )
    is_watched = torch._C._len_torch_dispatch_stack() > 0
    return is_watched or not may_split or matmul.allow_fp16_accumulation or torch.cuda.tunable.is_enabled()
