"""What a kernel really does: compiled Triton with a GPU, and Triton's interpreter without one."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

import thunder_ext
from tests.support import ON_GPU, copies, tensors_in

_LIBDEVICE = {
    "tanh": np.tanh,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "exp": np.exp,
    "rint": np.rint,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    "fma_rn": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.copysign(np.floor(np.abs(x.astype(np.float64)) + 0.5), x).astype(x.dtype),
}
_interpreted = functools.cache(InterpretedFunction)


def _through_numpy(name):
    return lambda x, *more: tl.tensor(
        TensorHandle(_LIBDEVICE[name](*(each.handle.data for each in (x, *more))), x.handle.dtype), x.type
    )


@contextlib.contextmanager
def _with_libdevice(kernel):
    """The interpreter has none."""
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        for name in _LIBDEVICE:
            if getattr(kernel.fn.__globals__.get(name), "__module__", None) == libdevice.__name__:
                patch.setitem(kernel.fn.__globals__, name, _through_numpy(name))
            patch.setattr(libdevice, name, _through_numpy(name))
        yield


def _launch(kernel, *args, grid, warmup, **kwargs):
    grid = grid(dict(zip(kernel.arg_names, args)) | kwargs) if callable(grid) else grid
    with _with_libdevice(kernel), torch.no_grad():
        _interpreted(kernel.fn).run(*args, grid=tuple(grid), warmup=warmup, **kwargs)


def _call(kernel, *args, **kwargs):
    scope = interpreter._patch_lang(kernel.fn)
    try:
        with _with_libdevice(kernel):
            return _interpreted(kernel.fn).rewrite()(*args, **kwargs)
    finally:
        scope.restore()


def _typed(argument, stock=interpreter._implicit_cvt):
    if isinstance(argument, float):
        return tl.tensor(TensorHandle(np.float32([argument]), tl.float32), tl.float32)
    return stock(argument)


def _indexable(tensor, scope, stock=interpreter._patch_lang_tensor):
    stock(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def real_kernels():
    """Without a GPU, launches go to the interpreter, mended where it differs from compiled Triton."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setattr(JITFunction, "run", _launch)
            patch.setattr(JITFunction, "__call__", _call)
            patch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [0.0])
            patch.setattr(interpreter, "_implicit_cvt", _typed)
            patch.setattr(interpreter, "_patch_lang_tensor", _indexable)
            patch.setattr(InterpreterBuilder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax))
            patch.setattr(InterpreterBuilder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin))
        yield


def outcome(fn, args):
    """Its results, and the whole memory of its arguments afterwards."""
    args = copies(args)
    result = fn(*args)
    return result, [x.new_empty(0).set_(x.untyped_storage()) for x in tensors_in(args)]


def assert_same(got, expected):
    coarsest = max([2e-5, *(4 * torch.finfo(x.dtype).eps for x in tensors_in(expected) if x.is_floating_point())])
    torch.testing.assert_close(got, expected, rtol=coarsest, atol=coarsest, equal_nan=True)


def assert_derived(launcher, *args):
    """The derived function, and its source, do what the kernels do. Returns that source."""
    derived = thunder_ext.derive(launcher)
    got, source = outcome(derived, args), derived.source(*args)
    with real_kernels():
        expected = outcome(launcher, args)
    assert_same(got, expected)
    exec(source, scope := {"torch": torch})
    assert_same(outcome(scope[source[4 : source.index("(")]], args), expected)
    return source
