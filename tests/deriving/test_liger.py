"""Liger's Functions with the bindings off, against its real kernels."""

import collections
import importlib
import sys

import pytest

from tests.deriving.oracle import real_kernels
from tests.support import ON_GPU, assert_like_eager, compiled, randn
from thunder_ext import bindings, explain

pytest.importorskip("liger_kernel")
pytestmark = [pytest.mark.nvfuser, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _without_bindings(monkeypatch):
    monkeypatch.setattr(bindings, "known", dict)
    with real_kernels():
        yield


# A tuple is the shape of a tensor that is trained, and a list that of one that is not.
CASES = {
    "rms_norm.LigerRMSNormFunction": [(2, 5, 21), (21,), 1e-6],
    "fused_add_rms_norm.LigerFusedAddRMSNormFunction": [(5, 21), (5, 21), (21,), 1e-6],
    "layer_norm.LigerLayerNormFunction": [(5, 21), (21,), (21,), 1e-5],
    "swiglu.LigerSiLUMulFunction": [(5, 21), (5, 21)],
    "geglu.LigerGELUMulFunction": [(5, 21), (5, 21)],
    "rope.LigerRopeFunction": [(2, 3, 5, 12), (2, 1, 5, 12), [1, 5, 12], [1, 5, 12]],
    "softmax.LigerSoftmaxFunction": [(5, 21)],
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_fuses_both_ways(name):
    module, _, attribute = name.partition(".")
    function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), attribute)

    def model(*args):
        results = function.apply(*[x * 0.5 if getattr(x, "requires_grad", False) else x for x in args])
        return [y * 2 for y in (results if isinstance(results, tuple) else [results])]

    args = [x if isinstance(x, float) else randn(*x, grad=isinstance(x, tuple)) for x in CASES[name]]
    assert_like_eager(fn := compiled(model), model, *args)
    (call,) = explain(fn).calls
    assert (call.fused, call.backward, call.unconfirmed) == (True, "fused", None) and call.derived, call


def test_a_patched_model_trains():
    from liger_kernel import transformers as liger

    from tests.tiny_models import NORMS, assert_same, batch, build, outcome

    model, inputs = build("qwen3").train(), batch()
    expected = outcome(model, model, inputs)
    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    try:
        liger.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
        assert_same(outcome(fn := compiled(model), model, inputs), expected)
    finally:
        names.update(before)
    report = explain(fn)
    fused = collections.Counter(call.op.partition("::")[2] for call in report.calls if call.backward == "fused")
    if not ON_GPU:
        assert all(call.fused for call in report.calls), report
        assert fused["LigerRopeFunction"] == 1 and fused["LigerRMSNormFunction"] == NORMS["qwen3"], report
        return
    # Here a kernel that has no neighbour can run as it is. The rope then overwrites what such a kernel has made.
    assert all(call.fused or "no neighbour" in call.reason or "Rope" in call.op for call in report.calls), report
    assert fused["LigerRMSNormFunction"] == 2, report
