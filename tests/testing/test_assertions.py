"""The assertions for users' suites, each passing and failing."""

import pytest
import torch

import thunder_ext
from tests import report_models
from tests.report_models import DOUBLE, double, negate
from tests.support import define
from thunder_ext import explain, testing
from thunder_ext.kernels.making import Maker
from thunder_ext.testing import (
    assert_backward,
    assert_fused,
    assert_fused_with,
    assert_kernel_count,
    assert_not_fused,
    assert_region_count,
    assertions,
)

pytestmark = pytest.mark.nvfuser


def model(x):
    return negate(double(double(x + 1)).relu()).sin()


@pytest.fixture
def run(jit, jit_device):
    def call(fn, *, grad=False, **options):
        jitted = jit(fn, **options)
        result = jitted(torch.randn(4, 8, device=jit_device, requires_grad=grad))
        if grad:
            result.sum().backward()
        return jitted

    return call


def test_fused_with(run):
    report_models.register()
    jitted = run(model)
    assert_fused_with(jitted, double, "add", torch.relu, DOUBLE)
    for neighbour in (double, double.overloadpacket, torch.add, torch.Tensor.relu):
        assert_fused_with(jitted, double, neighbour)
    with pytest.raises(AssertionError, match=f"did not fuse with sin. nvFusion0 holds it and add, {DOUBLE}, relu"):
        assert_fused_with(jitted, double, "add", "sin")
    for twice in ("add", double):
        with pytest.raises(AssertionError, match="did not fuse with"):
            assert_fused_with(jitted, double, twice, twice)
    with pytest.raises(AssertionError, match="did not fuse: it has no translator"):
        assert_fused_with(jitted, negate, "sin")
    with pytest.raises(TypeError, match="at least one neighbour"):
        assert_fused_with(jitted, double)
    with pytest.raises(TypeError, match="3 is not an op"):
        assert_fused_with(jitted, double, 3)


def test_fused_with_holds_for_every_call(run):
    report_models.register()
    with pytest.raises(AssertionError, match="nvFusion1 holds it and no other op"):
        assert_fused_with(run(lambda x: double(negate(double(x.sin())))), double, "sin")


def test_region_count(run):
    report_models.register()
    jitted = run(lambda x: negate(double(x + 1)).sin(), grad=True)
    assert_region_count(jitted, 2, backward=1)
    assert_region_count(jitted, backward=1)
    with pytest.raises(AssertionError, match="count of forward regions is 2, not 1") as caught:
        assert_region_count(jitted, 1)
    assert str(explain(jitted)) in str(caught.value)
    with pytest.raises(AssertionError, match="count of backward regions is 1, not 0"):
        assert_region_count(jitted, 2, backward=0)
    for wrong, message in (((), "needs a count"), (("2",), "whole number"), ((True,), "whole number")):
        with pytest.raises(TypeError, match=message):
            assert_region_count(jitted, *wrong)
    with pytest.raises(TypeError, match="Expected a report or a compiled function"):
        assert_region_count(model, 1)


def test_backward(run):
    report_models.register(backward="fused")
    jitted = run(model, grad=True)
    assert_backward(jitted, double, "fused")
    assert_backward(jitted, negate, "original")
    assert_backward(inference := run(model), double, None)
    with pytest.raises(AssertionError, match="is 'original', not 'fused'"):
        assert_backward(jitted, negate, "fused")
    with pytest.raises(AssertionError, match="is None, not 'fused': no gradient is needed"):
        assert_backward(inference, double, "fused")
    with pytest.raises(ValueError, match="'fast' is not a kind of backward"):
        assert_backward(jitted, double, "fast")


def test_a_backward_that_could_not_fuse_says_why(run):
    thunder_ext.register(negate, backward="fused")
    with pytest.raises(AssertionError, match="not 'fused': the forward is not fused"):
        assert_backward(run(lambda x: negate(x), grad=True), negate, "fused")


def test_a_region_that_fell_back_passes_no_assertion(run, monkeypatch):
    report_models.register(backward="fused")
    monkeypatch.setattr(Maker, "candidates", lambda *args, **kwargs: [lambda: 1 / 0])
    monkeypatch.delenv("THUNDER_EXT_STRICT")
    with pytest.raises(thunder_ext.CompilationError):
        run(lambda x: double(x.sin()))
    with pytest.warns(thunder_ext.FallbackWarning):
        jitted = run(lambda x: double(x.sin()), grad=True, thunder_ext_strict=False)
    assert_not_fused(jitted, double, "nvFuser failed")
    for failing in (
        lambda: assert_fused_with(jitted, double, "sin"),
        lambda: assert_region_count(jitted, 1),
        lambda: assert_backward(jitted, double, "fused"),
    ):
        with pytest.raises(AssertionError, match="nvFuser failed"):
            failing()


@pytest.mark.thunder_gpu
def test_kernel_count(jit, jit_device):
    report_models.register()
    jitted, x = jit(model), torch.randn(64, 64, device=jit_device)
    assert_kernel_count(lambda: model(x), 6)
    assert_kernel_count(lambda: jitted(x), 3)
    with pytest.raises(AssertionError, match=r"(?s)count of kernels is 3, not 1.*nvfuser"):
        assert_kernel_count(lambda: jitted(x), 1)


def test_kernel_count_lists_the_kernels(monkeypatch):
    monkeypatch.setattr(assertions, "kernel_names", lambda call: ["gemm", "nvfuser_pointwise"])
    assert_kernel_count(print, 2)
    with pytest.raises(AssertionError, match="is 2, not 1\n  gemm\n  nvfuser_pointwise"):
        assert_kernel_count(print, 1)


def test_kernel_count_never_passes_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(thunder_ext.ThunderExtError, match="thunder_gpu"):
        assert_kernel_count(lambda: None, 0)
    with pytest.raises(TypeError, match="not a Tensor. Pass lambda"):
        assert_kernel_count(torch.ones(1), 1)


def test_isolation_undoes_whatever_was_done_to_the_registry():
    new = define("(Tensor x) -> Tensor", torch.cos)
    outer, x = thunder_ext.register(double, reference=lambda x: x * 2), torch.randn(4)
    symbol = thunder_ext.register_custom_op(negate)
    with pytest.raises(ZeroDivisionError), testing.isolated_registrations():
        thunder_ext.register(new)
        outer.remove()
        thunder_ext.register(double)
        thunder_ext.register_nvfuser_translator(symbol, lambda x, fd, lc_to_nv_map: fd.ops.neg(lc_to_nv_map[x]))
        assert_fused(explain(model, x), negate)
        raise ZeroDivisionError
    jitted = testing.simulate(model)
    jitted(x)
    assert_fused(jitted, double)
    assert_not_fused(jitted, negate, "no translator")
    assert_not_fused(explain(lambda x: new(x), x), new, "not registered")
    outer.remove()
    assert_not_fused(explain(model, x), double, "not registered")
