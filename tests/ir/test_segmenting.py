"""Programs on which nvFuser's segmenter fails, writes out of bounds or takes minutes, unless they are defined anew."""

import pytest
import torch
import triton
import triton.language as tl

from tests.deriving.oracle import real_kernels
from tests.support import assert_like_eager, compiled, randn
from thunder_ext import explain
from thunder_ext.ir.evaluate import evaluate
from thunder_ext.ir.expanding import mixes_expanded_dimensions
from thunder_ext.ir.graph import MOST_CHAINS
from thunder_ext.ir.repeated_rows import RepeatedRows
from thunder_ext.ir.templates import Template
from thunder_ext.ir.widening import needed_for_each_reader
from thunder_ext.kernels import general, making

pytestmark = pytest.mark.nvfuser


@pytest.fixture
def defined(monkeypatch):
    """Each region's definition, with its body and arguments."""
    found, real = [], making.define

    def define(body, args, *rest):
        found.append((real(body, args, *rest), body, args))
        return found[-1][0]

    monkeypatch.setattr(making, "define", define)
    return found


def for_the_segmenter(defined):
    """The first program as it is, and as the segmenter gets it."""
    definition, body, args = defined[0]
    stage = definition.stages[0]
    with stage.program.defined_again(automatic=True) as fd:
        graphs = stage.program.graph, fd.ops.graph
    torch.testing.assert_close(*(evaluate(graph, stage.arguments(args)[0], body.device) for graph in graphs))
    return graphs


def fuses_at_the_first_try(fn, *args):
    assert_like_eager(runner := compiled(fn, strict=True), fn, *args)
    assert [region.choice for region in explain(runner).regions] == [None]


def test_each_reader_gets_its_own_cast_of_a_squeeze(defined):
    def fn(x, weight):
        row = x.reshape(-1).float()
        return ((row * (row * row).mean().rsqrt()).to(x.dtype) * weight).reshape(x.shape)

    fuses_at_the_first_try(fn, randn(1, 1, 1000, dtype=torch.bfloat16), randn(1000, dtype=torch.bfloat16))
    before, after = for_the_segmenter(defined)
    assert needed_for_each_reader(before) and not needed_for_each_reader(after)


def test_no_tensor_is_expanded_over_part_of_a_reductions_rows(defined):
    def fn(x, weight):
        mean = x.sum((2, 3))[:, :, None]
        return x * weight[:, :, None] - mean[..., None], (mean * (weight + 1)).sum(2)

    def expanded(graph):
        results = (node.result for node in graph.needed())
        return [value.shape for value in results if any(value.shape[dim] > 1 for dim in value.broadcast)]

    fuses_at_the_first_try(fn, randn(50, 2, 3, 10) / 4, randn(2, 3) / 4)
    before, after = for_the_segmenter(defined)
    assert (50, 2, 3) in expanded(before) and not expanded(after)


def _returning_a_table(x, table):
    half = table * 0.5
    y = x * half
    return y - y.mean(-1, keepdim=True), half * 3


def _summing_a_table(x, table):
    half = table * 0.5
    y = x * half
    return (y - y.mean(-1, keepdim=True)) * half.mean(-1, keepdim=True) + (y * half).mean((0, 2), keepdim=True)


@pytest.mark.parametrize("fn", [_returning_a_table, _summing_a_table])
def test_a_reductions_kernel_writes_no_tensor_that_repeats_over_its_rows(defined, fn):
    x, table = randn(2, 300, 1000), randn(300, 1000)
    # Whatever is made in the table's size now has one of these right behind it.
    bystanders = [torch.ones_like(table) for _ in range(40)][::2]
    fuses_at_the_first_try(fn, x, table)
    assert torch.stack(bystanders).eq(1).all()
    before, after = map(RepeatedRows, for_the_segmenter(defined))
    assert before.copies and not after.tied
    assert all(any(step.op == "sum" for step in steps) for steps in after.copies.values())
    assert bool(before.tied) == (fn is _returning_a_table)
    assert not (before.tied and defined[0][0].stages[0].program.can_be_whole)


def test_a_sum_into_pairs_is_not_taken_for_interleaved(defined):
    def fn(x):
        return (x * torch.arange(10, device=x.device)).sum(2)

    fuses_at_the_first_try(fn, randn(5, 2, 10))
    assert all(graph.uses(["iota"]) for graph in for_the_segmenter(defined))


def test_a_tensor_that_is_unexpanded_keeps_the_sizes_that_vary(monkeypatch):
    made = []
    monkeypatch.setattr(general, "Template", lambda *given: made.append(Template(*given)) or made[-1])

    def fn(x, weight):
        spread = (weight + 1).expand(x.shape[0], -1, -1)
        return x * spread, (spread * 2).sum((0, 2)), (x * spread).sum(2)

    runner = compiled(fn, strict=True)
    for rows in (50, 37, 20):
        torch._dynamo.mark_dynamic(x := randn(rows, 2, 3), 0)
        assert_like_eager(runner, fn, x, randn(2, 3))
    assert any(mixes_expanded_dimensions(template.program.graph) for template in made)
    for template in made:
        with template.program.defined_again(automatic=True) as fd:
            assert not any(50 in value.shape for value in fd.ops.graph.values())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batches", "width"), [((500, 500), 1000), ((200, 200), 5000), ((300, 500, 700, 37), 1000)])
def test_a_group_norms_backward_leaves_other_tensors_alone(batches, width, dtype):
    function = pytest.importorskip("liger_kernel.ops.group_norm").LigerGroupNormFunction

    def fn(*args):
        return function.apply(*(x * 0.5 for x in args), 6, 2, 1e-5) * 2

    weights = [randn(6, dtype=dtype, grad=True) for _ in range(2)]
    # Whatever small tensor is made now has one of these right behind it.
    bystanders = [torch.ones(128, device="cuda") for _ in range(4000)][::2]
    runner = compiled(fn, strict=True)
    for batch in batches:
        (y := runner(randn(batch, 6, width, dtype=dtype, grad=True), *weights)).backward(torch.randn_like(y))
    assert torch.stack(bystanders).eq(1).all()
    assert {(call.fused, call.backward) for call in explain(runner).calls} == {(True, "fused")}


def test_many_mixed_sums_end_their_kernel(defined):
    def fn(query, *values):
        scores = [(x * (x * x).mean(-1, keepdim=True).rsqrt() * query).sum(-1, keepdim=True) for x in values]
        top = torch.maximum(torch.maximum(*scores[:2]), torch.maximum(*scores[2:]))
        weights = [(score - top).exp() for score in scores]
        return sum(weight / sum(weights) * x for weight, x in zip(weights, values))

    fuses_at_the_first_try(fn, randn(20000) / 2000, *(randn(3, 20000) for _ in range(4)))
    _, after = for_the_segmenter(defined)
    assert [node.op for node in after.needed()].count("segment_set") == 4


@triton.jit
def refining_kernel(X, Y, n, ROUNDS: tl.constexpr, B: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, B)
    guess = tl.sum(tl.load(X + row * n + c, c < n, other=0.0))
    for _ in tl.static_range(ROUNDS):
        guess = tl.sin(guess) * tl.cos(guess)
    tl.store(Y + row, guess)


@pytest.mark.parametrize(("rounds", "width", "fuses"), [(3, 30000, True), (30, 7, True), (30, 30000, False)])
def test_a_kernel_that_would_take_hours_to_compile_runs_as_it_is(rounds, width, fuses):
    def fn(x):
        y = x.new_empty(x.shape[0])
        refining_kernel[(x.shape[0],)](x * 0.5, y, x.shape[1], rounds, triton.next_power_of_2(width))
        return y * 2

    with real_kernels():
        assert_like_eager(runner := compiled(fn), fn, randn(5, width) / width)
    (call,) = explain(runner).calls
    assert call.fused if fuses else "too long to compile" in call.reason


def test_built_in_ops_that_would_take_hours_are_cut_into_stages(defined):
    def fn(x):
        guess = x.sum(0)
        for _ in range(20):
            guess = guess.sin() * guess.cos()
        return guess

    fuses_at_the_first_try(fn, randn(50, 70))
    chains = [stage.program.graph.chains for stage in defined[0][0].stages]
    assert len(chains) > 1 and max(chains) < 2**10 < MOST_CHAINS < 2**20
