"""`thunder_ext.derive` on whole launchers."""

import contextlib
import functools
import random
import sys
import threading

import pytest
import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tests.deriving import launchers
from tests.deriving.launchers import gate, norm, norm_backward, turn_
from tests.deriving.oracle import assert_derived, real_kernels
from tests.support import randn
from thunder_ext import DerivationError, ThunderExtError, derive
from thunder_ext.upstream import triton as adapter

SCALE = 2.0
TABLES = {}


def test_the_source_keeps_the_callers_shapes():
    source = assert_derived(gate, randn(3, 5, 7), randn(3, 5, 7), 0.5)
    assert source.startswith("def gate(x, g, scale")
    assert "reshape" not in source and "arange" not in source
    assert "reshape" not in assert_derived(lambda x, w: norm(x, w)[0], randn(3, 5, 7), randn(7))


def test_a_size_that_needs_no_mask_gives_the_same_source():
    assert derive(gate).source(randn(4, 64), randn(4, 64)) == derive(gate).source(randn(5, 7), randn(5, 7))


def test_partial_sums_become_one_sum():
    source = assert_derived(norm_backward, randn(10, 7), randn(10, 7), randn(7), randn(10))
    assert "pad" not in source and source.count(".sum(") == 2


@pytest.mark.parametrize("dims", [0, (0, 2), None, 1])
def test_partial_sums_that_leave_gaps(dims):
    source = assert_derived(launchers.moments, randn(14, 19), 0, dims)
    # Only a sum that keeps the programs apart has to tell the longer sums from the shorter ones.
    assert "pad" not in source and (source.count(".sum(") > 2) == (dims == 1)
    assert_derived(launchers.moments, randn(14, 19), 2.5, dims)


@pytest.mark.parametrize(("first", "count"), [(0, 4), (0, 3), (1, 3)])
def test_partial_sums_that_a_second_kernel_adds_up(first, count):
    source = assert_derived(launchers.moments_in_two_launches, randn(14, 19), first, count)
    assert "pad" not in source and (source.count(".sum(") == 2) == (count == 4)


def _with_a_placeholder(x, has_bias):
    y = torch.empty_like(x)
    launchers.shift_kernel[(1,)](x, x.new_empty(0), y, *x.shape, has_bias, 8)
    return y


def test_a_tensor_with_no_elements_may_be_passed_and_not_touched():
    assert_derived(_with_a_placeholder, randn(3, 5), 0)
    with pytest.raises(DerivationError, match="`shift_kernel` touches `Bias`, which has no elements"):
        derive(_with_a_placeholder)(randn(3, 5), 1)


def test_strides_are_the_real_ones():
    assert_derived(norm, randn(5, 12)[:, 2:9], randn(7))
    assert_derived(gate, randn(7, 5).t(), randn(7).expand(5, 7))
    assert_derived(turn_, randn(5, 12)[:, 2:8], randn(3))
    # This launcher takes its input to be contiguous, and what it then computes is kept.
    assert_derived(launchers.centred, randn(6, 4).t())


def test_an_argument_that_is_returned_is_the_same_tensor():
    x = randn(5, 6)
    assert derive(turn_)(x, randn(3)) is x


def test_autotune_and_heuristics():
    for shape in ((3, 7), (2, 32)):
        assert_derived(launchers.tripled, randn(*shape))
        assert_derived(launchers.centred, randn(*shape))


def test_launches_and_torch_calls_share_memory():
    def launcher(x, w):
        work = torch.zeros(2, *x.shape, device=x.device)
        work[0] = gate(x, x.cos())
        row = work[1]
        row += x * 2
        turn_(row, w[:3])
        work[:, 1:3].mul_(3)
        torch.add(work[0], 1, out=x)
        return {"normed": norm(work, w)[0].transpose(0, 1), "count": len(x), "top": work.max(-1).values}

    assert_derived(launcher, randn(5, 6), randn(6))


def test_one_tensor_twice_is_derived_and_an_overlap_is_refused():
    def into(x, y):
        launchers.gate_kernel[(1,)](x, x, y, x.numel(), 1.0, 16)

    x = randn(12)
    assert_derived(into, x, x)
    assert_derived(into, x[:6], x[6:])
    with pytest.raises(DerivationError, match="writes an argument that shares memory with another"):
        derive(into)(x[:8], x[4:])


def test_a_global_is_read_at_each_call(monkeypatch):
    derived, x = derive(lambda x: gate(x, x, SCALE)), randn(5)
    before = derived(x)
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    torch.testing.assert_close(derived(x), 2 * before)


def _with_a_short_cut(x, factor, otherwise=torch.mul):
    y = gate(x.cos(), x)
    return y + 1 if torch.equal(factor, torch.tensor(1.0, device=x.device)) else otherwise(y, factor)


@pytest.mark.parametrize("factor", [1.0, 3.0, float("nan"), [1.0], [1.0] * 5])
def test_a_short_cut_for_a_factor_of_one(factor):
    source = assert_derived(_with_a_short_cut, x := randn(5), torch.tensor(factor, device=x.device))
    assert source.count("cos") == source.count("exp") == 1


def test_a_number_that_the_launcher_computes_in_a_tensor():
    assert_derived(lambda x: gate(x, x, float(torch.tensor(1.0) / torch.tensor(float(len(x))))), randn(5))


def _reading_back(x):
    number = torch.tensor([1.0], device=x.device)
    launchers.gate_kernel[(1,)](x, x, number.view(1, 1), 1, 1.0, 16)
    return gate(x, x, number.item())


@functools.cache
def _cached_ones(count, device):
    return torch.ones(count, device=device)


def _with_a_table(x):
    TABLES[len(x)] = x * 2
    return gate(x, x)


def _counting(x):
    global SCALE
    SCALE += 1
    return gate(x, x)


@torch.library.custom_op("deriving::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def _behind_a_function(x):
    """As the functions of torch.distributed are: one call to a function mode, with a dispatcher op inside."""
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(_behind_a_function, (x,), x)
    return opaque(x)


OUTSIDE = randn(5)


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [
        (lambda x: gate(x, x, x.sum().item()), "reads the values in a tensor, at .*test_launchers.py"),
        (_reading_back, "reads the values in a tensor"),
        (lambda x: gate(x, x, 1.0 + torch.equal(x, x + 1)), "reads the values in a tensor"),
        (lambda x: gate(x, x, 1.0 + torch.equal(x[0], x[1])), "reads the values in a tensor"),
        (lambda x: _with_a_short_cut(x, x[0], lambda y, _: y.double()), "reads the values in a tensor"),
        (lambda x: _with_a_short_cut(x, x[0], lambda y, _: x.add_(y) * 1), "reads the values in a tensor"),
        (lambda x: _with_a_short_cut(x, x[0], lambda y, _: _with_a_short_cut(y, x[1])), "reads the values in a tensor"),
        (lambda x: gate(x, OUTSIDE), "uses a tensor that is not among its arguments"),
        (lambda x: gate(x, _cached_ones(5, x.device)), "keeps a tensor in the cache of `_cached_ones`"),
        (_with_a_table, "keeps something in `TABLES`"),
        (lambda x: gate(x, x, random.random()), "uses `random`, which gives something else at each call"),
        (lambda x: gate(x, _behind_a_function(x)), "calls deriving::opaque, whose effect cannot be followed"),
        (lambda x: gate(x, opaque(x)), "calls deriving::opaque, which launches no Triton kernel"),
        (_counting, "changes the variable `SCALE`"),
        (lambda x: gate(x.view(torch.int32), x), "sees memory of torch.float32 as torch.int32"),
        (lambda x: gate(x, x) if x.data_ptr() % 16 else x, "calls `data_ptr"),
        (lambda x: gate(x, x.view(2, -1)), "fails on tensors without data"),
        (lambda x: (gate(x, x), x.new_empty(0)), "has a tensor with no elements"),
    ],
)
def test_what_a_launcher_may_not_do(launcher, reason):
    with pytest.raises(DerivationError, match=f"its launcher {reason}"):
        derive(launcher)(randn(5))
    assert (TABLES, SCALE, _cached_ones.cache_info().currsize) == ({}, 2.0, 0)


def _remembering(x, keeps):
    y = gate(x, x)
    with contextlib.suppress(Exception):
        if keeps:
            TABLES[len(x)] = y
    return y


def test_state_is_no_matter_on_a_path_that_is_not_taken():
    before = sys.gettrace()
    assert_derived(_remembering, randn(5), False)
    line = _remembering.__code__.co_firstlineno + 4
    # With another dtype, Triton's front end runs between the start and that line.
    with pytest.raises(DerivationError, match=f"keeps something in `TABLES`, at {__file__}:{line}"):
        derive(_remembering)(randn(5, dtype=torch.float64), True)
    assert not TABLES and sys.gettrace() is before


def _filling_once(x):
    if "first" not in TABLES:
        TABLES["first"] = x
    return gate(x, x)


def _stepping(step):
    global SCALE
    SCALE += step


def _restoring(x):
    try:
        _stepping(1)
        return gate(x, x)
    finally:
        _stepping(-1)


def test_state_that_cannot_be_guarded_decides_no_path(monkeypatch):
    monkeypatch.setitem(TABLES, "first", randn(5))
    with pytest.raises(DerivationError, match="keeps something in `TABLES`"):
        derive(_filling_once)(randn(5))


def test_a_launcher_is_not_stopped_where_it_would_undo_what_it_has_not_done():
    with pytest.raises(DerivationError, match="changes the variable `SCALE`"):
        derive(_restoring)(randn(5))
    assert SCALE == 2.0


@pytest.mark.parametrize("given", [launchers.gate_kernel, launchers.Norm, 3, torch.ops.aten.add.Tensor])
def test_only_a_launcher_can_be_derived(given):
    with pytest.raises(ThunderExtError, match="cannot be derived: .* Pass the Python function"):
        derive(given)


def test_another_threads_launches_run_and_nothing_stays_patched():
    x, seen, results = randn(5), [], []
    with real_kernels():
        before = JITFunction.run, Autotuner.run
        with adapter.launches_go_to(seen.append):
            thread = threading.Thread(target=lambda: results.append(gate(x, x)))
            thread.start()
            thread.join()
            assert not seen
            gate(x, x)
        with pytest.raises(DerivationError):
            derive(launchers.halved)(randn(2, 5))
        assert (JITFunction.run, Autotuner.run) == before
    assert [launch.name for launch in seen] == ["gate_kernel"]
    torch.testing.assert_close(results, [x * x.sigmoid()])
