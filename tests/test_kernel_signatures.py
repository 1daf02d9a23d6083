"""Reading a kernel's parameters, to launch it again."""

import struct

import pytest

from thunder_ext.upstream.driver import NotRepeatable
from thunder_ext.upstream.relaunching import scratch_bytes, tensor_parameters


def kernel(parameters, attribute=""):
    return f"__global__ void {attribute}CUDAGeneratedKernel({parameters}) {{\n  f(Tensor<float, 1, 1> T9) {{}}\n}}"


@pytest.mark.parametrize("attribute", ["", "__launch_bounds__(/*maxThreadsPerBlock=*/128, 1) "])
def test_tensors_are_read(attribute):
    source = kernel("Tensor<__bfloat, 4, 4> T0, Tensor<float, 0, 0> T1, Tensor<int64_t, 1, 1> T12", attribute)
    assert tensor_parameters(source) == [("__bfloat", 4), ("float", 0), ("int64_t", 1)]


@pytest.mark.parametrize("other", ["double d3", " CpuScalarTensor<float> T3", "const __grid_constant__ TensorMap var0"])
@pytest.mark.parametrize("place", range(3))
def test_a_kernel_that_takes_anything_else_is_refused(other, place):
    parameters = ["Tensor<float, 2, 2> T0", "Tensor<float, 2, 2> T1"]
    parameters.insert(place, other)
    with pytest.raises(NotRepeatable):
        tensor_parameters(kernel(", ".join(parameters)))


@pytest.mark.parametrize("index", "iq")
def test_the_size_of_a_scratch_buffer(index):
    assert scratch_bytes("float", 2, struct.pack(f"Q4{index}", 2**40, 3, 5, 5, 1)) == 60
    assert scratch_bytes("int64_t", 1, struct.pack(f"Q2{index}", 2**40, 7, 1)) == 56
    with pytest.raises(NotRepeatable):
        scratch_bytes("__half", 1, struct.pack(f"Q2{index}", 2**40, 7, 1))
