"""What only real nvFuser can show: which kernels run, and what they allocate."""

import argparse

import pytest
import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphTransform

import thunder_ext
from benchmarks.chains import CHAINS
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from examples import demo, mul, triton_ops
from tests.planning import test_mutation
from tests.support import assert_like_eager, define, kernel_names, launches, randn
from thunder_ext import translators
from thunder_ext.testing import assert_fused, assert_not_fused

pytestmark = pytest.mark.gpu


def test_the_defining_case_is_a_product_and_one_kernel():
    model, args = mul.Model().to("cuda", torch.bfloat16), randn(2, 8, 2, dtype=torch.bfloat16).unbind()
    thunder_ext.register(mul.mul, mul.mul_translator)
    jitted = thunder.jit(model)
    fused, linear = kernel_names(lambda: jitted(*args)), kernel_names(lambda: model.linear(args[0]))
    assert fused[:-1] == linear
    assert "nvfuser" in fused[-1]


def test_the_demos_own_kernels_are_launched_only_if_they_are_not_derived():
    block = demo.Block(256, 4).to("cuda", torch.bfloat16)
    inputs = [randn(2, 64, 256, dtype=torch.bfloat16) for _ in range(2)]
    before, after = demo.compiled(block, inputs, derive=False), demo.compiled(block, inputs, derive=True)
    own = {triton_ops.rms_norm_kernel.__name__, triton_ops.swiglu_kernel.__name__}
    assert own <= set(kernel_names(lambda: before(*inputs)))
    assert own.isdisjoint(kernel_names(lambda: after(*inputs)))


@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_is_one_kernel(name):
    workload = Workload(name, False, argparse.Namespace(tokens=512, hidden=4096, dtype="bfloat16"))
    call, error = workload.checked(WAYS["fused"](workload.chain, "forward"))
    assert error < 4e-2
    assert len(kernel_names(call)) == 1


@pytest.mark.parametrize(
    ("fn", "outputs"),
    [
        (test_mutation.into_empty, 1),
        (test_mutation.into_a_view_of_empty, 1),
        (test_mutation.on_intermediates, 2),
        (test_mutation.on_inputs, 1),
        (test_mutation.on_inputs_twice_with_no_result, 0),
    ],
)
def test_a_mutating_op_and_its_neighbours_are_one_kernel_that_allocates_only_its_outputs(fn, outputs):
    for op, reference in test_mutation.REFERENCES.items():
        thunder_ext.register(op, reference=reference)
    jitted, args = thunder.jit(fn), test_mutation.arguments()
    assert len(kernel_names(lambda: jitted(*args))) == 1
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    jitted(*args)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == outputs


@pytest.mark.parametrize("width", [4096, 7168, 250_000])
def test_a_large_norm_in_place_does_not_race(width):
    op = test_mutation.add_norm_
    thunder_ext.register(op, reference=test_mutation.REFERENCES[op])
    jitted = thunder.jit(test_mutation.on_inputs)
    assert_like_eager(jitted, test_mutation.on_inputs, randn(300, width), randn(300, width), randn(width))
    assert_fused(jitted, op)


def test_a_strided_destination_launches_only_the_originals_kernels():
    op = test_mutation.double_add_
    thunder_ext.register(op, reference=test_mutation.REFERENCES[op])
    fn = lambda x, y: op(x[:, 32:64], y)
    jitted, args = thunder.jit(fn), (randn(64, 96), randn(64, 32))
    assert kernel_names(lambda: jitted(*args)) == kernel_names(lambda: fn(*args))


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_more_than_two_to_the_31_elements(in_place):
    def reference(x):
        return x - x.amax(-1, keepdim=True)

    if in_place:
        op = define("(Tensor(a!) x) -> ()", lambda x: (x.copy_(reference(x)), None)[1])
    else:
        op = define("(Tensor x) -> Tensor", reference)
    thunder_ext.register(op, reference=reference)
    x = torch.randn(2**19 + 3, 4096, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 2**31
    expected, jitted = reference(x), thunder.jit(lambda x: op(x))
    result = jitted(x)
    assert all(map(torch.equal, (x if in_place else result).chunk(8), expected.chunk(8)))
    assert_fused(jitted, op)
    del x, expected, result
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("rows", "step", "kernels"), [(40, 1, 1), (1, 1, 2), (40, 2, None)])
def test_a_linear_family_is_one_kernel_or_leaves_its_product_to_cublas(rows, step, kernels):
    op = define("(Tensor x, Tensor weight, Tensor bias) -> Tensor", translators.linear_relu.reference)
    thunder_ext.register(op, translators.linear_relu)
    x, weight, bias = (randn(*shape, dtype=torch.float16) for shape in ((rows, 32 * step), (24, 32), (24,)))
    fn, args = lambda *args: op(*args), (x[:, ::step], weight, bias)
    assert_like_eager(jitted := thunder.jit(fn), fn, *args)
    assert_fused(jitted, op)
    assert kernels is None or len(kernel_names(lambda: jitted(*args))) == kernels


def test_a_real_failure_of_nvfuser_falls_back():
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())
    fn = lambda x: op(x) + 1
    jitted = thunder.jit(fn, nv_enable_options=["no_such_option"], thunder_ext_strict=False)
    with pytest.warns(thunder_ext.FallbackWarning, match=op.name()):
        assert_like_eager(jitted, fn, randn(8))
    assert_not_fused(jitted, op, "nvFuser failed")
    assert launches(op) == 1


def test_a_cpu_scalar_argument_is_declined():
    op = define("(Tensor x, Tensor by) -> Tensor", torch.mul)
    thunder_ext.register(op, reference=lambda x, by: x * by)
    fn = lambda x, by: op(x * by, by)
    jitted = thunder.jit(fn)
    assert_like_eager(jitted, fn, randn(4), torch.tensor(2.0))
    assert_not_fused(jitted, op, "`by` is on the CPU")


def test_under_thunders_cuda_graph_transform():
    thunder_ext.register(triton_ops.rms_norm, translators.rms_norm)
    fn = lambda x, weight: triton_ops.rms_norm(x.sin(), weight, 1e-6).relu()
    jitted = thunder.jit(fn, transforms=[CUDAGraphTransform()])
    for _ in range(3):
        assert_like_eager(jitted, fn, randn(16, 64, grad=True), randn(64, grad=True))
    assert_fused(jitted, triton_ops.rms_norm)
