"""`explain` on a function that `torch.compile` has compiled."""

import functools

import pytest
import torch

import thunder_ext
from tests import report_models
from tests.report_models import DOUBLE, Layer, Net, arguments, double, expected_ops, source
from tests.support import DEVICE, compiled, define, randn
from thunder_ext import explain
from thunder_ext.testing import assert_fused, assert_fused_with, assert_not_fused

pytestmark = pytest.mark.nvfuser


@pytest.fixture(autouse=True)
def _registered(_isolated):
    report_models.register()
    torch.compiler.reset()


def test_ops_and_inputs_have_the_users_names():
    fn = compiled(Net().to(DEVICE))
    with pytest.raises(thunder_ext.ThunderExtError, match="has not been called yet"):
        explain(fn)
    fn(*arguments(DEVICE)).sum().backward()
    report = explain(fn)
    assert_fused_with(fn, double, "mul", "tanh")
    assert [(op.name, op.module, op.source) for op in report.ops] == expected_ops()
    assert [op.id for op in report.ops if op.removed] == [0]
    assert [op.id for op in report.ops if op.is_output] == [14]
    assert all(op.has_gradient for op in report.ops[1:])
    assert [call.source for call in report.calls] == [op.source for op in report.ops if "::" in op.name]
    assert {given.name: (given.kind, given.used) for given in report.inputs} == {
        "tokens": ("argument", True),
        "extras['gate']": ("argument", True),
        "spare": ("argument", False),
        "layers.0.proj.weight": ("parameter", True),
        "layers.1.proj.weight": ("parameter", True),
        "scale": ("constant", None),
        "idle": ("parameter", False),
        "offset": ("buffer", True),
    }
    assert "extras['gate']" in [value.name for value in report.regions[0].inputs]
    assert (report.name, report.notes) == ("Net", [])
    assert "l_self" not in report.to_html() + report.to_text(full=True)
    assert explain(fn, *arguments(DEVICE)).mode == "planned"


def test_names_reach_through_a_decorator():
    def decorated(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)

        return wrapper

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Layer(8)

        @decorated
        def forward(self, hidden, gate=None):
            return self.inner(hidden, gate)

    fn = compiled(Outer().to(DEVICE))
    fn(randn(4, 8), gate=randn(8))
    assert_fused(report := explain(fn), double)
    assert {(given.name, given.used) for given in report.inputs} == {
        (name, True) for name in ("hidden", "gate", "inner.proj.weight")
    }
    assert [op.module for op in report.ops[:2]] == ["inner.proj", "inner"]


def test_only_the_graphs_of_the_last_call_count():
    def fn(x):
        y = double(x.sin())
        torch._dynamo.graph_break()
        return double(y).exp()

    fn = compiled(fn)
    for rows in (4, 6, 4):
        fn(randn(rows))
        report = explain(fn)
        assert_fused(report, double)
        assert [op.results for op in report.ops] == [(f"float32[{rows}]",)] * 4
    assert [region.name for region in report.regions] == ["nvFusion0", "nvFusion1"]
    assert "Dynamo made 2 graphs" in str(report)


def test_an_op_between_two_regions_is_listed():
    unknown = define("(Tensor x, Tensor y) -> (Tensor, Tensor)", lambda x, y: (x + y, x - y))

    def fn(x, y):
        first, second = unknown(double(x), y)
        return double(first * second)

    traced = compiled(fn)
    traced(randn(4), randn(4))
    report = explain(traced)
    assert [(op.name, op.forward, op.reads, op.inputs) for op in report.ops] == [
        (DOUBLE, ("nvFusion0",), (), ("x",)),
        (unknown.name(), ("torch",), (0,), ("y",)),
        ("mul", ("nvFusion1",), (1,), ()),
        (DOUBLE, ("nvFusion1",), (2,), ()),
    ]
    assert_not_fused(report, unknown, "no translator")
    assert report.calls[1].source == source(fn, "unknown")
    assert "register it" in report.calls[1].remedy
    assert {value.name for value in report.regions[1].inputs} == {f"{unknown.name()}#1"}
    assert [(given.name, given.forward) for given in report.inputs] == [
        ("x", ("nvFusion0",)),
        ("y", ("torch",)),
    ]


@pytest.mark.parametrize("simulate", [False, True])
def test_built_ins_on_the_cpu_are_told_why_they_do_not_fuse(simulate):
    fn = torch.compile(lambda x: x.sin() + 1, backend="thunder_ext", options={"simulate": simulate})
    fn(torch.ones(4))
    assert ("Nothing fuses on the CPU" in str(thunder_ext.explain(fn))) != simulate
