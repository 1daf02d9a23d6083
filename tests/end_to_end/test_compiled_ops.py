"""Ops from a C++ library, and `triton_op`."""

import pathlib
import shutil
import subprocess

import pytest
import torch
import triton

import thunder_ext
from examples.triton_ops import swiglu_kernel
from tests.support import assert_like_eager, compiled, jit, kernel_names, randn, save_inputs


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    library, torch_folder = tmp_path_factory.mktemp("native") / "native.so", pathlib.Path(torch.__file__).parent
    source = pathlib.Path(__file__).with_name("native_ops.cpp")
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
    subprocess.run([compiler, source, *flags, "-ltorch_cpu", "-lc10", "-o", library], check=True)
    torch.ops.load_library(library)
    return torch.ops.native


@pytest.mark.slow
def test_cpp_ops_with_a_cpp_autograd_kernel_and_an_out_argument(way, native):
    way.register("native::cube", lambda x: x**3)
    way.register("native::scale_into", lambda out, x, by: x * by)

    def fn(x, y):
        out = torch.empty_like(y)
        native.scale_into(out, y.cos(), 2.0)
        return native.cube(x.sin()) * out

    jitted, args = jit(fn), (randn(3, 4, grad=True), randn(3, 4))
    assert_like_eager(jitted, fn, *args)
    way.verify(jitted)
    native.take_launches()
    jitted(*args).sum().backward()
    assert native.take_launches() == (0 if way.fused else 2)


def formula(gate, up):
    return gate * gate.sigmoid() * up


@torch.library.triton_op("scratch_triton::swiglu", mutates_args=())
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = gate.new_empty(gate.shape)
    grid = (triton.cdiv(out.numel(), 1024),)
    torch.library.wrap_triton(swiglu_kernel)[grid](gate.contiguous(), up.contiguous(), out, out.numel(), 1024)
    return out


swiglu.register_kernel("cpu")(formula)
swiglu.register_autograd(lambda ctx, g: (g * ctx.saved_tensors[1], g + ctx.saved_tensors[0]), setup_context=save_inputs)


def chain(gate, up):
    return swiglu(gate.sin(), up).relu()


def test_triton_op(way):
    way.register(swiglu, formula)
    jitted = compiled(chain, derive=False)
    assert_like_eager(jitted, chain, randn(5, 7, grad=True), randn(5, 7, grad=True))
    way.verify(jitted)


@pytest.mark.gpu
def test_a_fused_triton_ops_kernel_is_not_launched():
    thunder_ext.register(swiglu, reference=formula)
    jitted, args = jit(chain), (randn(64, 64), randn(64, 64))
    assert any("swiglu_kernel" in name for name in kernel_names(lambda: chain(*args)))
    assert ["nvfuser" in name for name in kernel_names(lambda: jitted(*args))] == [True]
