"""Regions that run with a block or a thread for each row, without nvFuser's schedulers."""

import dataclasses
import random

import pytest
import torch
import triton
import triton.language as tl

from tests.deriving.oracle import assert_derived, real_kernels
from tests.support import DEVICE, ON_GPU, assert_like_eager, compiled, randn
from thunder_ext import explain
from thunder_ext.ir import lanes
from thunder_ext.ir.definition import as_written
from thunder_ext.ir.graph import MOST_CHAINS
from thunder_ext.ir.templates import Template
from thunder_ext.kernels import general, making, ways
from thunder_ext.lowering import derived
from thunder_ext.upstream import nvfuser, spreading
from thunder_ext.upstream.proxies import TensorSpec

pytestmark = pytest.mark.nvfuser


@pytest.fixture
def programs(monkeypatch):
    """Of the last definition that a region has tried to run."""
    found, real = [], making.Maker._way

    def way(maker, definition, *rest):
        found[:] = [stage.program for stage in definition.stages]
        return real(maker, definition, *rest)

    monkeypatch.setattr(making.Maker, "_way", way)
    return found


def run_in_one_kernel(programs, fn, *args, **options):
    """Returns how that is spread. A kernel that failed, or gave other results, would leave a choice on record."""
    with real_kernels():
        assert_like_eager(runner := compiled(fn, strict=True, **options), fn, *args)
    report = explain(runner)
    assert all(call.fused for call in report.calls)
    assert [(region.choice, region.kernel_count) for region in report.regions] == [(None, 1 if ON_GPU else None)]
    (program,) = programs
    assert program.lanes is not None
    return program.lanes


@triton.jit
def sinkhorn_kernel(X, Y, HISTORY, ROUNDS: tl.constexpr, B: tl.constexpr):
    row, cells = tl.program_id(0), tl.arange(0, B)[:, None] * B + tl.arange(0, B)
    x = tl.exp(tl.load(X + row * B * B + cells))
    for turn in tl.static_range(ROUNDS):
        x /= tl.sum(x, 1)[:, None] + 1e-6
        x /= tl.sum(x, 0)[None, :] + 1e-6
        tl.store(HISTORY + (row * ROUNDS + turn) * B * B + cells, x)
    # Its lanes change places after they were named.
    tl.store(Y + row * B * B + cells, tl.trans(x) - tl.sum(tl.sum(x, 1)))


def sinkhorn(x, rounds=20):
    y, history = torch.empty_like(x), x.new_empty(x.shape[0], rounds, *x.shape[1:])
    sinkhorn_kernel[(x.shape[0],)](x, y, history, rounds, x.shape[1])
    return y, history


def test_rows_and_columns_in_turn_are_derived_in_steps_that_do_not_double():
    short, long = (assert_derived(sinkhorn, randn(3, 4, 4), rounds).count(".sum(") for rounds in (10, 20))
    assert long - short == 2 * 10


def balanced(x, rounds):
    for _ in range(rounds):
        x = x / x.sum(-1, keepdim=True)
        x = x / x.sum(-2, keepdim=True)
    return x


@pytest.mark.parametrize("shape", [(37, 4, 4), (3, 70, 3, 5), (4, 4)])
def test_a_small_matrix_gets_one_thread(programs, shape):
    spread = run_in_one_kernel(programs, lambda x: balanced(x.exp(), 6), randn(*shape))
    assert (len(spread.blocks), len(spread.shared)) == (len(shape) - 2, 0)


def test_twenty_rounds_and_their_history_are_one_kernel(programs):
    run_in_one_kernel(programs, lambda x: [y * 2 for y in sinkhorn(x * 0.5)], randn(5, 4, 4), require=True)
    assert programs[0].graph.chains > MOST_CHAINS


@pytest.mark.parametrize(("rows", "enough"), [(5, 6), (6, 6)])
def test_many_rounds_fuse_only_with_rows_enough_to_fill_the_gpu(rows, enough, monkeypatch):
    monkeypatch.setattr(derived, "device_of", lambda invocation: torch.device("cuda:0"))
    monkeypatch.setattr(lanes, "_MANY_ROWS", enough)

    def fn(x):
        return sinkhorn(x * 0.5)[0] * 2

    with real_kernels():
        assert_like_eager(runner := compiled(fn), fn, randn(rows, 4, 4))
    (call,) = explain(runner).calls
    assert call.fused if rows == enough else "too few rows" in call.reason


def test_nvfusers_schedulers_are_never_given_so_many_chains(monkeypatch):
    found, real = [], making.define
    monkeypatch.setattr(
        making, "define", lambda body, args, *rest: found.append((body, args)) or real(body, args, *rest)
    )
    with real_kernels():
        compiled(lambda x: sinkhorn(x * 0.5, 12))(randn(5, 2, 2))
    body, args = found[0]
    with pytest.raises(RuntimeError, match="too long"):
        ways.Builder(as_written(body, args), body, args, fast_math=False, aligned=True)
    fallback = real(dataclasses.replace(body, may_use_lanes=False), args)
    assert all(stage.program.graph.chains <= 200 for stage in fallback.stages)
    torch.testing.assert_close(*(ways.by_torch(each, body)(args) for each in (fallback, as_written(body, args))))


def test_neighbours_that_do_not_fit_get_stages_of_their_own(programs):
    def fn(x, streams):
        mix, _ = sinkhorn(x - x.mean(0), 12)
        return mix, (mix.sum(-1)[:, :, None] * streams).sum(0)

    with real_kernels():
        assert_like_eager(runner := compiled(fn, strict=True), fn, randn(40, 2, 2), randn(40, 2, 50) / 100)
    assert [region.choice for region in explain(runner).regions] == [None]
    assert len(programs) > 1 and all(x.lanes or x.graph.chains <= 200 for x in programs)
    assert max(x.graph.chains for x in programs) > MOST_CHAINS


def test_one_kernel_serves_any_number_of_rows(monkeypatch):
    def fn(x):
        return [y * 2 for y in sinkhorn(x * 0.5, 3)]

    made = []
    monkeypatch.setattr(general, "Template", lambda *given: made.append(Template(*given)) or made[-1])
    runner = compiled(fn, strict=True, dynamic=True)
    with real_kernels():
        for rows in (5, 70, 33):
            assert_like_eager(runner, fn, randn(rows, 4, 4))
            monkeypatch.setattr(spreading, "spread", None)
    assert [template.program.lanes is not None for template in made] == [True]
    report = explain(runner)
    assert [call.fused for call in report.calls] == [True] and not report.recompilations
    assert [(x.choice, x.kernel_count) for x in report.regions] == [("a kernel for any size", 1 if ON_GPU else None)]


def test_rows_of_any_length_are_left_to_nvfuser():
    runner = compiled(fn := lambda x: balanced(x.exp(), 2), strict=True, dynamic=True)
    for length in (5, 7, 40):
        assert_like_eager(runner, fn, randn(9, 3, length))
        assert [region.choice for region in explain(runner).regions] == ["a kernel for any size"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "offset"), [(100, 0), (1000, 0), (1000, 1), (1001, 0), (4000, 0)])
def test_many_sums_of_a_long_row_share_a_block(programs, width, offset, dtype):
    def fn(query, *values):
        values = [x.float() for x in values]
        scores = [(x * (x * x).mean(-1, keepdim=True).rsqrt() * query).sum(-1, keepdim=True) for x in values]
        top = torch.maximum(torch.maximum(*scores[:2]), scores[2])
        weights = [(score - top).exp() for score in scores]
        return sum(weight / sum(weights) * x for weight, x in zip(weights, values)).to(dtype), top

    values = (randn(3, 7, width + offset, dtype=dtype)[..., offset:] for _ in range(3))
    spread = run_in_one_kernel(programs, fn, randn(width) / width, *values)
    assert len(spread.blocks) == 2 and spread.shared


@triton.jit
def exclusive_kernel(X, TOTAL, n, B: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, B)
    x = tl.load(X + row * n + c, c < n, other=0)
    tl.store(X + row * n + c, tl.cumsum(x, 0) - x, c < n)
    tl.store(TOTAL + row, tl.sum(x))


@pytest.mark.parametrize("n", [6, 13, 100, 1000])
def test_a_thread_may_overwrite_the_row_that_it_scans(programs, n):
    def fn(x):
        exclusive_kernel[(6,)](x, total := x.new_empty(6), n, triton.next_power_of_2(n))
        return total * 2

    run_in_one_kernel(programs, fn, torch.randint(9, (6, n), dtype=torch.int32, device=DEVICE))
    assert len(programs[0].graph.writes) == 1


def test_no_thread_overwrites_what_another_reads(programs):
    def fn(x):
        return x.copy_(balanced(x.exp(), 3).permute(1, 0, 2) + x.sum(0).amax()) * 2

    assert_like_eager(compiled(fn, strict=True), fn, randn(40, 40, 3))
    assert programs and not any(program.graph.writes for program in programs)

    def turned(x):
        return x.copy_(balanced(x.exp(), 3).permute(1, 0, 2, 3)) * 2

    assert_like_eager(compiled(turned, strict=True), turned, randn(40, 40, 3, 3))
    assert [(program.lanes is not None, program.graph.writes) for program in programs] == [(True, [])]


def _random_program(seed):
    """Reductions of all but the leading dimensions, each spread over its tensor again, and some joined as a result."""
    rng = random.Random(seed)
    rows = rng.choice([(), (5,), (45,), (2, 33)])
    own = rng.choice([(3, 4), (2, 3, 2), (5, 1, 3), (100,), (3, 260), (2, 1, 77), (1030,)])
    steps = [
        (rng.choice(["sum", "amax", "amin"]), rng.sample(range(-len(own), 0), rng.randint(1, min(2, len(own)))))
        for _ in range(8)
    ]
    steps = [(op, dims if any(own[dim] > 1 for dim in dims) else [-1]) for op, dims in steps]
    kept, weight_shape = rng.randrange(8), own[rng.randrange(len(own)) :]

    def fn(x, weight):
        results = []
        for op, dims in steps:
            results.append(getattr(x * weight, op)(dims, keepdim=True).tanh())
            x = (x - results[-1]).sin()
        return x, results[kept], torch.stack([x.sum(-1), x.amax(-1)], -1)

    return fn, randn(*rows, *own), randn(*weight_shape) / own[-1]


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(programs, seed):
    run_in_one_kernel(programs, *_random_program(seed))


def test_two_kinds_of_reduction_may_read_one_tensor(programs):
    def fn(x):
        return (x := balanced(x.exp(), 3)).sum(2) + x.amax(2) + x.amin(2)

    run_in_one_kernel(programs, fn, randn(45, 3, 3))


def test_no_thread_reads_a_result_that_another_writes(programs):
    def fn(x):
        tops = []
        for _ in range(6):
            tops.append(x.amax(-1, keepdim=True).tanh())
            x = (x - tops[-1]).sin()
        return x, *tops

    run_in_one_kernel(programs, fn, randn(7, 64))
    with programs[0].defined_on_copies() as (fd, _):
        assert len(fd.fusion.outputs()) == 7 and not any(output.uses() for output in fd.fusion.outputs())


def test_sums_across_rows_take_what_the_rows_kernel_leaves(programs):
    def fn(x, grad, weight):
        centred = x - x.mean((2, 3), keepdim=True)
        scaled = grad * weight[:, :, None]
        for_x = scaled - (scaled * centred).mean((2, 3), keepdim=True) * weight.sum(1)[:, None, None]
        return for_x, (grad * centred).sum((0, 3)), grad.sum((0, 3))

    args = randn(50, 2, 3, 100), randn(50, 2, 3, 100) / 100, randn(2, 3)
    assert_like_eager(runner := compiled(fn, strict=True), fn, *args)
    assert [region.choice for region in explain(runner).regions] == [None]
    assert [program.lanes is not None for program in programs] == [True, True]


@pytest.mark.gpu
def test_tuning_keeps_the_lanes(programs):
    def fn(x):
        return balanced(x.exp(), 3)

    for _ in range(2):
        torch.compiler.reset()
        assert_like_eager(runner := compiled(fn, strict=True, tune=True, require=True), fn, randn(45, 3, 3))
        (region,) = explain(runner).regions
        assert region.kernel_count == 1 and "lanes" in region.choice


def test_nvfuser_takes_the_schedule_and_prints_it_as_expected():
    with nvfuser.defining() as fd:
        x = fd.ops.set(nvfuser.define_tensor(fd, TensorSpec((7, 1000), torch.float32, DEVICE), (1000, 1)))
        scanned = fd.ops.cumsum(x, 1)
        total = fd.ops.broadcast(summed := fd.ops.sum(scanned, [1]), [False, True])
        fd.add_output(fd.ops.set(fd.ops.div(scanned, total)))
        spreading.spread(fd, [[(x, 0)]], [(x, 1)], threads=128, run=4, vectors={x: 4})
    assert [spreading._kinds(tensor) for tensor in (x, scanned, summed, total)] == [
        ["iblockIdx.x", "ithreadIdx.x", "iS", "iS", "iV"],
        ["iblockIdx.x", "ithreadIdx.x", "iG"],
        ["iblockIdx.x", "rthreadIdx.x"],
        ["iblockIdx.x", "bthreadIdx.x"],
    ]
