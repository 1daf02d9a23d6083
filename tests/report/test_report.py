"""`explain`, the assertions, and `python -m thunder_ext`."""

import subprocess
import sys

import pytest
import torch

import thunder_ext
from tests.support import define, jit, launches, randn
from thunder_ext import explain
from thunder_ext.testing import assert_fused, assert_not_fused

pytestmark = pytest.mark.nvfuser
double = define("(Tensor x) -> Tensor", lambda x: x * 2, backward=lambda ctx, grad: grad * 2)
other = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)


@pytest.fixture(autouse=True)
def _registered(_isolated):
    wide = lambda x: x.shape[-1] > 2 or thunder_ext.Decline("too narrow")
    thunder_ext.register(double, checker=wide, reference=lambda x: x * 2)
    thunder_ext.register(other)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("offset", torch.ones(4))

    def forward(self, x, *, again=False):
        h = other(double(self.linear(x) + self.offset).relu())
        return double(h[:, :2]) if again else h


def test_a_plan_needs_no_gpu_runs_nothing_and_leaves_the_model_alone():
    model, x = Model(), torch.randn(3, 4)
    weight = model.linear.weight
    launches(other)
    report = explain(model, x, again=True)
    assert [(call.op, call.fused, call.reason) for call in report.calls] == [
        (double.name(), True, None),
        (other.name(), False, "it has no translator or reference"),
        (double.name(), False, "too narrow"),
    ]
    assert launches(other) == 0
    assert model.linear.weight is weight
    assert weight.device.type == "cpu"
    for expected in ("1 of 3 custom-op calls fused (planned for CUDA)", "fused in nvFusion0", "NOT fused: too narrow"):
        assert expected in str(report)
    assert f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}" == report.calls[0].source


def test_a_plan_takes_the_branch_for_cuda():
    fn = lambda x: double(x + torch.arange(4, device="cuda")) if x.is_cuda else other(x)
    assert_fused(explain(fn, torch.randn(4)), double)


def test_a_plan_for_a_function_that_holds_cpu_tensors():
    model = Model()
    assert_fused(explain(lambda x: model(x), torch.randn(3, 4)), double)


def test_a_plan_for_a_jitted_function_uses_its_executors():
    thunder_ext.unregister(other)
    assert_not_fused(explain(Model(), torch.randn(3, 4)), other, "not registered")
    jitted = jit(Model(), executors=thunder_ext.Plugin().executors())
    assert [call.reason for call in explain(jitted, torch.randn(3, 4)).calls] == [
        None,
        "it has no translator or reference",
    ]


def test_a_jitted_function_is_described_by_its_last_call():
    jitted = jit(lambda x: double(x) + 1)
    with pytest.raises(thunder_ext.ThunderExtError, match="has not been called yet"):
        explain(jitted)
    for width, grad in ((4, True), (2, False), (4, True)):
        jitted(randn(width, grad=grad))
        (call,) = explain(jitted).calls
        assert (call.fused, call.backward) == (width == 4, "original" if grad else None)


def test_the_assertions_show_the_report_when_they_fail():
    report = explain(Model(), torch.randn(3, 4))
    for spelling in (double, double.overloadpacket, double.name()):
        assert_fused(report, spelling)
    assert_not_fused(report, other, "no translator")
    for failing, message in (
        (lambda: assert_fused(report, other), "did not fuse: it has no translator"),
        (lambda: assert_not_fused(report, double), "was expected not to"),
        (lambda: assert_not_fused(report, other, "strided"), "not because of 'strided'"),
        (lambda: assert_not_fused(report, "scratch::absent"), "was never called"),
    ):
        with pytest.raises(AssertionError, match=message) as caught:
            failing()
        assert str(report) in str(caught.value)
    with pytest.raises(AssertionError, match="too narrow"):
        assert_fused(explain(Model(), torch.randn(3, 4), again=True), double)


@pytest.mark.slow
def test_the_module_prints_versions_and_fuses_a_sample():
    printed = subprocess.run([sys.executable, "-m", "thunder_ext"], check=True, capture_output=True, text=True).stdout
    assert torch.__version__ in printed
    assert "1 of 1 custom-op calls fused" in printed


def test_simulation_does_a_built_in_write():
    x = torch.zeros(3)
    thunder_ext.testing.simulate(lambda x: x.add_(1) * 2)(x)
    assert x.tolist() == [1, 1, 1]


def test_simulation_draws_for_dropout():
    kept = thunder_ext.testing.simulate(lambda x: torch.nn.functional.dropout(x, 0.5) + 0)(torch.ones(1000))
    assert set(kept.tolist()) == {0, 2}
