"""A custom op between a linear layer and a ReLU."""

import pytest
import thunder
import torch
from thunder.core.dtypes import to_dtype

import thunder_ext
from examples.mul import Model, mul, mul_translator
from tests.support import DEVICE, jit, randn, top_level
from thunder_ext.upstream import nvfuser

pytestmark = pytest.mark.nvfuser


def run(compile_):
    model = Model().to(DEVICE, torch.bfloat16)
    x, y = randn(8, 2, dtype=torch.bfloat16, grad=True), randn(8, 2, dtype=torch.bfloat16, grad=True)
    jitted = compile_(model)
    outputs = jitted(x, y), model(x, y)
    torch.testing.assert_close(*outputs)
    cotangent = torch.randn_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(out, [x, y, model.linear.weight], cotangent) for out in outputs))
    return thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]


def assert_defining_traces(forward, backward, symbol):
    assert top_level(forward) == ["linear", "nvFusion0"]
    (fusion,) = (line for line in forward.bound_symbols if line.sym.is_fusion)
    assert [line.sym.name for line in fusion.subsymbols] == ["my_custom_op_mul", "gt", "where"]
    assert fusion.subsymbols[0].sym is symbol
    assert top_level(backward).count("my_custom_op_mul_backward") == 1


def test_the_forward_fuses_and_the_backward_is_the_ops_own():
    with thunder_ext.register(mul, mul_translator) as registration:
        assert_defining_traces(*run(jit), registration.symbol)


def test_thunders_two_call_form_with_a_translator_written_for_its_private_hook():
    private = nvfuser.impl()

    def translator(a, b, *, fd, lc_to_nv_map):
        assert isinstance(fd, nvfuser.api().FusionDefinition)
        product = fd.ops.mul(private.getnv(a, fd, lc_to_nv_map), lc_to_nv_map[b])
        return fd.ops.cast(product, private.lcdtype_to_nvdtype(to_dtype(a.dtype)))

    symbol = thunder_ext.register_custom_op(mul)
    thunder_ext.register_nvfuser_translator(symbol, translator)
    assert_defining_traces(*run(jit), symbol)


def test_a_reference_gives_the_same_traces():
    with thunder_ext.register(mul, reference=lambda a, b, c: a * b) as registration:
        assert_defining_traces(*run(jit), registration.symbol)


@pytest.mark.parametrize("executors", [None, []])
def test_on_a_cpu_the_original_runs_inside_the_trace(executors):
    model, x, y = Model(), torch.randn(8, 2), torch.randn(8, 2)
    with thunder_ext.register(mul, mul_translator):
        jitted = thunder.jit(model, executors=executors)
        torch.testing.assert_close(jitted(x, y), model(x, y))
    assert "my_custom_op_mul" in top_level(thunder.last_traces(jitted)[-1])
    thunder_ext.testing.assert_not_fused(jitted, mul, "CPU")
