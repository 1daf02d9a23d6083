"""Importing this supplies what Triton 3.6's CPU interpreter lacks for Liger's kernels, which stay as they are."""

import importlib

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_binary_op, _cast, _sum = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl, interpreter.ReduceOps.sum
_convert, _patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor


# It stores bfloat16 as uint16, computes on those integers, and truncates when it converts.
def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bfloat16(handle):
    rounded = torch.tensor(handle.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def binary_op(self, lhs, rhs, op):
    result = _binary_op(self, _widened(lhs), _widened(rhs), op)
    return _as_bfloat16(result) if lhs.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result


def cast(self, source, to):
    return _as_bfloat16(_widened(source)) if to.scalar == tl.bfloat16 else _cast(self, _widened(source), to)


def total(self, values):
    if values.dtype != tl.bfloat16:
        return _sum(self, values)
    widened = TensorHandle(np.sum(_widened(values.handle).data, axis=self.axis, keepdims=self.keep_dims), tl.float32)
    return self.to_tensor(_as_bfloat16(widened).data, tl.bfloat16)


def convert(argument):
    if isinstance(argument, float):
        return tl.tensor(TensorHandle(np.array([argument], dtype=np.float32), tl.float32), tl.float32)
    return _convert(argument)


def patch_tensor(tensor, scope):
    _patch_tensor(tensor, scope)
    # NumPy no longer turns an array of one element into an int.
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl, interpreter.ReduceOps.sum = binary_op, cast, total
InterpreterBuilder.get_bf16 = lambda self, value: _as_bfloat16(self.get_fp32(value))
interpreter._implicit_cvt, interpreter._patch_lang_tensor = convert, patch_tensor


# It has no libdevice.
def _through_numpy(fn):
    return lambda x: tl.tensor(TensorHandle(fn(x.handle.data), x.handle.dtype), x.type)


for module in ("rms_norm", "fused_add_rms_norm", "layer_norm"):
    importlib.import_module(f"liger_kernel.ops.{module}").rsqrt = _through_numpy(lambda x: 1 / np.sqrt(x))
for module in ("geglu", "cross_entropy"):
    importlib.import_module(f"liger_kernel.ops.{module}").tanh = _through_numpy(np.tanh)
