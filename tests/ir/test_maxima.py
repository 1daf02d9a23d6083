"""The maximum before `exp` gets cheaper only where no result can tell."""

import math

import pytest
import torch

import thunder_ext
from tests.support import assert_like_eager, compiled, define, randn
from thunder_ext import explain, translators
from thunder_ext.ir.graph import REDUCTIONS
from thunder_ext.ir.widening import needed_for_each_reader
from thunder_ext.kernels import making

pytestmark = pytest.mark.nvfuser


def extremes():
    """Square, so that rows and columns can be mixed up."""
    x = randn(8, 8) * 3
    x[0, 2], x[1], x[2], x[3, 1], x[4], x[4, 5] = math.nan, math.nan, -math.inf, math.inf, -1e3, 1e3
    return x


def graph_of(fn, monkeypatch):
    made, real = [], making.define
    monkeypatch.setattr(making, "define", lambda *args: made.append(real(*args)) or made[-1])
    jitted, x = compiled(fn, strict=True), extremes()
    torch.testing.assert_close(jitted(x), fn(x), rtol=1e-5, atol=1e-5, equal_nan=True)
    assert len(explain(jitted).regions) == 1
    return [node for stage in made[0].stages for node in stage.program.graph.needed()]


def top_of(x):
    return torch.where(x != x, -math.inf, x).amax(-1, keepdim=True)


def total_of(x, top):
    return (x - top).exp().sum(-1, keepdim=True)


# Each takes the elements and their maximum. With it, whether that maximum has to skip NaN.
USES = {
    "softmax": (lambda x, top: (x - top).exp() / total_of(x, top), False),
    "log-sum-exp": (lambda x, top: top + total_of(x, top).log(), False),
    "the maximum too": (lambda x, top: (top, total_of(x, top)), True),
    "the weights too": (lambda x, top: ((x - top).exp(), total_of(x, top)), True),
    "a masked sum": (lambda x, top: torch.where(x > 0, (x - top).exp(), 0.0).sum(-1), True),
    "a sum of columns": (lambda x, top: (x - top).exp().sum(0), True),
    "another row's sum": (lambda x, top: (x - top).exp() / total_of(x, top).t(), True),
    "a choice by the sum": (lambda x, top: torch.where(total_of(x, top) > 0, 1.0, top), True),
}


@pytest.mark.parametrize("use", USES)
def test_a_maximum_skips_nan_only_where_that_shows(use, monkeypatch):
    formula, skips = USES[use]
    nodes = graph_of(lambda x: formula(x, top_of(x)), monkeypatch)
    assert any(node.op == "ne" for node in nodes) == skips


def waits_for_the_maximum(nodes):
    later = {node for node in nodes if node.op == "max"}
    for node in nodes:
        if any(operand.node in later for operand in node.operands):
            later.add(node)
    return any(node.op == "sum" for node in later)


SUMS = {
    "capped": (lambda x: x.tanh() * 30, total_of, False),
    "capped and masked": (
        lambda x: x.tanh() * 30,
        lambda z, top: torch.where(z > 29, 0.0, (z - top).exp()).sum(-1).log(),
        False,
    ),
    "in base two": (lambda x: x.tanh() * 30, lambda z, top: ((z - top) * 1.44).exp2().sum(-1), False),
    "at a higher rate": (lambda x: x.tanh() * 30, lambda z, top: ((z - top) * 9.0).exp2().sum(-1), True),
    "a high cap": (lambda x: x.tanh() * 100, total_of, True),
    "no cap": (lambda x: x * 30, total_of, True),
    "another row's maximum": (lambda x: x.tanh() * 30, lambda z, top: total_of(z, top.t()), True),
    "weights that are needed": (lambda x: x.tanh() * 30, lambda z, top: (z - top).exp() / total_of(z, top), True),
}


@pytest.mark.parametrize("kind", SUMS)
def test_a_sum_of_capped_weights_does_not_wait_for_the_maximum(kind, monkeypatch):
    cap, formula, waits = SUMS[kind]
    nodes = graph_of(lambda x: formula(z := cap(x), z.amax(-1, keepdim=True)), monkeypatch)
    assert waits_for_the_maximum(nodes) == waits
    assert sum(node.op in REDUCTIONS for node in nodes) == 2


def test_a_row_with_one_weight_that_counts_sums_to_one():
    x = torch.full_like(randn(64, 8), -1e3)
    x[:, 3] = randn(64).abs()
    fn = compiled(lambda x: total_of(z := x.tanh() * 30, z.amax(-1, keepdim=True)), strict=True)
    assert fn(x).eq(1).all()


def test_equal_results_keep_their_own_memory():
    op = define("(Tensor x) -> Tensor", lambda x: x.softmax(-1))
    thunder_ext.register(op, translators.softmax)
    first, second = compiled(lambda x: (op(x), op(x)[None]), strict=True)(randn(4, 8))
    assert first.data_ptr() != second.data_ptr()


def test_a_batch_of_one_in_half_precision_keeps_its_first_way(monkeypatch):
    """nvFuser fails on a squeeze and a cast that several steps read, and a slower way would hide that."""

    def fn(x, mask):
        rows = (x * 0.125 + mask).reshape(x.shape[1:]).float()
        weights = (rows - top_of(rows)).exp()
        return (weights / weights.sum(-1, keepdim=True)).to(x.dtype).reshape(x.shape)

    made, real = [], making.define
    monkeypatch.setattr(making, "define", lambda *args: made.append(real(*args)) or made[-1])
    jitted = compiled(fn, strict=True)
    assert_like_eager(jitted, fn, randn(1, 64, 64, dtype=torch.bfloat16), randn(64, 64, dtype=torch.bfloat16))
    assert [region.choice for region in explain(jitted).regions] == [None]
    program = made[0].stages[0].program
    with program.defined_again(automatic=True) as fd:
        assert needed_for_each_reader(program.graph) and not needed_for_each_reader(fd.ops.graph)
