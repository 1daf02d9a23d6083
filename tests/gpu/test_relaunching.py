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
from tests.support import assert_like_eager, define, kernel_names, randn
from thunder_ext.regions import columns
from thunder_ext.testing import assert_fused
from thunder_ext.upstream import driver, relaunching

pytestmark = pytest.mark.gpu


@pytest.fixture
def launched(monkeypatch):
    """For each call of a whole kernel: its relauncher, its arguments, and whether the driver launched it."""
    calls, verdicts, call, launch = [], [], relaunching.Relauncher.__call__, driver.Launch.__call__

    def noted(self, args):
        verdicts.clear()
        outputs = call(self, args)
        calls.append((self, args, verdicts == [True]))
        return outputs

    monkeypatch.setattr(driver.Launch, "__call__", lambda *args: verdicts.append(launch(*args)) or verdicts[-1])
    monkeypatch.setattr(relaunching.Relauncher, "__call__", noted)
    return calls


def dirty_the_allocator():
    blocks = [torch.full((2**size,), 0x7F, dtype=torch.uint8, device="cuda") for size in range(9, 26) for _ in range(4)]
    blocks.clear()


def assert_same_bits_as_nvfuser(calls):
    assert calls
    for relauncher, args, by_driver in [*calls]:
        assert by_driver
        dirty_the_allocator()
        got = [output.clone() for output in relauncher(args)]
        for position in relauncher._written:
            args[position].fill_(7)
        expected = relauncher._run(args)
        assert all(torch.equal(*pair) for pair in zip(got, expected, strict=True))


@pytest.mark.parametrize("name", ["qknorm_rope", "adaln", "bias_swiglu", "lltm_cell"])
def test_the_chains(name, launched):
    workload = Workload(name, True, argparse.Namespace(tokens=4 * 1031, hidden=2880 + 32, dtype="bfloat16"))
    call, _ = workload.checked(jitted := WAYS["fused"](workload.chain, "train"))
    assert {(c.fused, c.backward) for c in thunder_ext.explain(jitted).calls} == {(True, "fused")}
    launched.clear()
    call()
    assert_same_bits_as_nvfuser(launched)


def test_a_kernel_whose_blocks_wait_for_each_other(launched, monkeypatch):
    monkeypatch.setattr(columns, "_READ_TWICE", 0)
    monkeypatch.setattr("thunder_ext.regions.schedules.RowsAndColumns.untried", lambda self: self.start())
    workload = Workload("add_rms", True, argparse.Namespace(tokens=2048, hidden=4096, dtype="bfloat16"))
    workload.checked(jitted := WAYS["fused"](workload.chain, "train"))
    assert {(c.fused, c.backward) for c in thunder_ext.explain(jitted).calls} == {(True, "fused")}
    assert any("grid_sync::sync" in relauncher._source() for relauncher, _, _ in launched)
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
    assert [by_driver for _, _, by_driver in launched] == [True] * 3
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
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        jitted(total, x)
    assert launched[-1][2] != is_first_call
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


@pytest.mark.parametrize("failing", ["record", "launch"])
def test_nvfuser_launches_it_if_the_driver_will_not(in_place, failing, monkeypatch):
    def refuse(*args):
        raise driver.NotRepeatable

    if failing == "record":
        monkeypatch.setattr(driver, "_parameters", refuse)
    else:
        monkeypatch.setattr(driver.Launch, "__call__", lambda *args: False)
    width = 56 if failing == "record" else 64
    for _ in range(2):
        assert_like_eager(*in_place, randn(8, width), randn(8, width))
