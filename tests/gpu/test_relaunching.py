"""A kernel that is launched through the driver does what it does when nvFuser launches it."""

import argparse
import concurrent.futures
import functools

import pytest
import thunder
import torch

import thunder_ext
from benchmarks.run import Workload
from benchmarks.ways import WAYS
from tests.support import assert_like_eager, compiled, define, kernel_names, randn
from thunder_ext.ir.passes import column_sums
from thunder_ext.kernels import repeating
from thunder_ext.testing import assert_fused
from thunder_ext.upstream import driver

pytestmark = pytest.mark.gpu


@pytest.fixture
def launched(monkeypatch):
    """For each call of a compiled program: its repeater, its arguments, and whether the driver launched it."""
    calls, call = [], repeating.Repeater.__call__

    def noted(self, args):
        calls.append((self, args, self.replay is not None))
        return call(self, args)

    monkeypatch.setattr(repeating.Repeater, "__call__", noted)
    # A stored kernel has nothing of nvFuser's to be compared with.
    monkeypatch.setenv("THUNDER_EXT_CACHE_MB", "0")
    return calls


def dirty_the_allocator():
    blocks = [torch.full((2**size,), 0x7F, dtype=torch.uint8, device="cuda") for size in range(9, 26) for _ in range(4)]
    blocks.clear()


def assert_same_bits_as_nvfuser(calls):
    assert calls
    for repeater, args, by_driver in [*calls]:
        assert by_driver
        dirty_the_allocator()
        got = [output.clone() for output in repeater(args)]
        for position in repeater._written:
            args[position].fill_(7)
        expected = repeater._run(args)
        assert all(torch.equal(*pair) for pair in zip(got, expected, strict=True))


@pytest.mark.parametrize("name", ["qknorm_rope", "adaln", "bias_swiglu", "lltm_cell"])
def test_the_chains(name, launched):
    workload = Workload(name, True, argparse.Namespace(tokens=4 * 1031, hidden=2880 + 32, dtype="bfloat16"))
    call, _ = workload.checked(jitted := WAYS["fused"](workload.chain, "train"))
    assert {(c.fused, c.backward) for c in thunder_ext.explain(jitted).calls} == {(True, "fused")}
    launched.clear()
    call()
    # One list of launches for each region, whatever its stages and views.
    report = thunder_ext.explain(jitted)
    assert len(launched) <= len(report.regions) + len(report.backward_regions)
    assert_same_bits_as_nvfuser(launched)


def test_a_kernel_whose_blocks_wait_for_each_other(launched, monkeypatch):
    monkeypatch.setattr(column_sums, "_READ_TWICE", 0)
    monkeypatch.setattr("thunder_ext.kernels.schedules.RowsAndColumns.untried", lambda self: self.start())
    workload = Workload("add_rms", True, argparse.Namespace(tokens=2048, hidden=4096, dtype="bfloat16"))
    call, _ = workload.checked(jitted := WAYS["fused"](workload.chain, "train"))
    assert {(c.fused, c.backward) for c in thunder_ext.explain(jitted).calls} == {(True, "fused")}
    launched.clear()
    call()
    assert any("grid_sync::sync" in "".join(repeater._sources()) for repeater, _, _ in launched)
    assert_same_bits_as_nvfuser(launched)


@pytest.fixture
def in_place():
    """A write in place is always scheduled whole. The width gives each test a kernel of its own."""
    op = define("(Tensor(a!) total, Tensor x) -> ()", lambda total, x: (total.add_(x), None)[1])
    thunder_ext.register(op, reference=lambda total, x: total + x)

    def fn(total, x):
        op(total, x.sin())
        return x * 2

    yield (jitted := thunder.jit(fn)), fn
    assert_fused(jitted, op)


def test_learning_a_launch_runs_nothing_and_draws_nothing(in_place, launched):
    (jitted, fn), args = in_place, (randn(8, 16), randn(8, 16))
    for _ in range(3):
        assert_like_eager(jitted, fn, *args)
    assert torch.equal(torch.cuda.get_rng_state(), torch.Generator("cuda").manual_seed(1).get_state())
    # The first call also runs it twice, to compare it.
    assert [by_driver for _, _, by_driver in launched] == [False, True, True, True, True]
    assert len(kernel_names(functools.partial(jitted, *args))) == 1


def test_it_runs_on_the_current_stream(in_place, launched):
    (jitted, _), total, x = in_place, randn(8, 24), randn(8, 24)
    jitted(total, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        jitted(total.zero_(), x)
        torch.testing.assert_close(total, x.sin())
    assert launched[-1][2]


@pytest.mark.parametrize("is_first_call", [False, True])
def test_inside_a_capture(in_place, launched, is_first_call):
    (jitted, _), x = in_place, randn(8, 32 + 8 * is_first_call)
    total = torch.zeros_like(x)
    if not is_first_call:
        jitted(total.clone(), x)
        launched.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        jitted(total, x)
    # At a first call the op cannot be compared, so its original is recorded.
    assert [by_driver for _, _, by_driver in launched] == [True] * (not is_first_call)
    # Its addresses must not reach the graph.
    jitted(total.clone(), x + 1)
    graph.replay(), graph.replay()
    torch.testing.assert_close(total, 2 * x.sin())


def test_on_many_threads(in_place):
    (jitted, _), inputs = in_place, [randn(8, 48) for _ in range(4)]
    jitted(randn(8, 48), inputs[0])

    def add_up(x, total):
        for _ in range(200):
            jitted(total, x)
        return total

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        totals = [*pool.map(add_up, inputs, [*map(torch.zeros_like, inputs)])]
    torch.testing.assert_close(totals, [200 * x.sin() for x in inputs], rtol=1e-4, atol=1e-4)


def test_nvfuser_launches_it_if_it_cannot_be_recorded(in_place, launched, monkeypatch):
    def refuse(*args):
        raise driver.NotRepeatable

    monkeypatch.setattr(driver, "_parameters", refuse)
    for _ in range(2):
        assert_like_eager(*in_place, randn(8, 56), randn(8, 56))
    assert [by_driver for _, _, by_driver in launched] == [False] * 4


def test_a_region_of_several_kernels_that_hand_on_buffers(launched):
    def fn(x, y):
        z = (x * x.sum(0)).sin()
        return (z - z.amax(1, keepdim=True)).sum(0) + y, x.t(), z.cos()

    runner = compiled(fn)
    for _ in range(3):
        launched.clear()
        assert_like_eager(runner, fn, randn(300, 40) / 10, randn(40))
    assert max(len(repeater._sources()) for repeater, _, _ in launched) > 1
    assert_same_bits_as_nvfuser(launched)


def test_kernels_for_any_size_become_one_list_at_a_size_that_keeps_coming(launched, monkeypatch):
    monkeypatch.setattr("thunder_ext.kernels.general._PATIENCE", 1)

    def fn(x, cos, sin):
        x = (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).transpose(1, 2)
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    runner = compiled(fn, dynamic=True)
    for length in (37, 50, 37, 50, 37, 50):
        args = randn(3, length, 5, 64), randn(length, 64), randn(length, 64)
        for arg in args:
            torch._dynamo.mark_static(arg, arg.ndim - 1)
        launched.clear()
        assert_like_eager(runner, fn, *args)
    # It takes the region's own arguments, and no views of them.
    ((_, given, _),) = launched
    assert sorted(arg.shape for arg in given) == sorted(arg.shape for arg in args)
    assert_same_bits_as_nvfuser(launched)
