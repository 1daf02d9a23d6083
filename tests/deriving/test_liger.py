"""Liger's Functions with the bindings off, against its real kernels."""

import importlib
import sys

import pytest
import torch

from tests.deriving.oracle import real_kernels
from tests.support import ON_GPU, assert_like_eager, compiled, randn
from thunder_ext import bindings, explain
from thunder_ext.planning import launches

pytest.importorskip("liger_kernel")
pytestmark = [pytest.mark.nvfuser, pytest.mark.slow]
KNOWN = bindings.known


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
    "swiglu.LigerFusedGateUpSiLUMulFunction": [(5, 42)],
    "kl_div.LigerKLDivLossFunction": [(5, 21), [5, 21]],
    "tvd.LigerTVDLossFunction": [(5, 21), [5, 21]],
    "jsd.LigerJSDFunction": [(5, 21), [5, 21]],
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


def test_a_patched_model_gets_the_plan_that_its_bindings_give(monkeypatch):
    from liger_kernel import transformers as liger

    from tests.tiny_models import assert_same, batch, build, outcome

    # As on a GPU, a kernel that gains nothing runs as it is.
    monkeypatch.setattr(launches, "device_of", lambda invocation: torch.device("cuda"))
    model, inputs = build("qwen3", layers=2).train(), batch(length=5)
    expected, reports = outcome(model, model, inputs), []
    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    try:
        liger.apply_liger_kernel_to_qwen3(model=model, fused_linear_cross_entropy=False)
        for known, options in ((dict, {}), (KNOWN, {"backward": "fused"})):
            monkeypatch.setattr(bindings, "known", known)
            assert_same(outcome(fn := compiled(model, **options), model, inputs), expected)
            reports.append(explain(fn))
            if not ON_GPU:  # The interpreter has no bfloat16 to check a binding with.
                monkeypatch.setattr(bindings, "_verdict", lambda *args: None)
    finally:
        names.update(before)
    derived, bound = reports
    first, *others = derived.calls
    assert "no neighbour" in first.reason and all(call.derived and call.backward == "fused" for call in others), derived
    assert all(call.fused and not call.derived for call in bound.calls), bound
    assert [region.ops for region in derived.regions] == [
        x.ops for x in bound.regions if x.name != bound.calls[0].region
    ]
    assert len(derived.backward_regions) == len(bound.backward_regions) - 1


def test_a_heads_norms_and_their_rope_fuse_at_any_length(monkeypatch):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction

    monkeypatch.setattr(launches, "device_of", lambda invocation: torch.device("cuda"))

    def model(x, weights, scale, cos, sin):
        def heads(weight):
            projected = torch.nn.functional.linear(x, weight).unflatten(-1, (2, 12))
            return LigerRMSNormFunction.apply(projected, scale, 1e-6).transpose(1, 2)

        q, k = heads(weights[0]), heads(weights[1])
        return torch.nn.functional.linear(x, weights[2]), *LigerRopeFunction.apply(q, k, cos, sin)

    fn, weights = compiled(model), [randn(24, 10) for _ in range(3)]
    for length in (5, 7, 9):
        assert_like_eager(fn, model, randn(3, length, 10), weights, randn(12), *randn(2, 1, length, 12))
        assert [call.fused for call in explain(fn).calls] == [True] * 3
