"""Partial sums of uneven length, sums into bins and running sums."""

import pytest
import torch
import triton
import triton.language as tl

from tests.deriving.oracle import assert_derived, real_kernels
from tests.support import DEVICE, assert_like_eager, compiled, randn
from thunder_ext import DerivationError, derive, explain
from thunder_ext.planning import launches


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """There a kernel with no neighbour runs as it is."""
    monkeypatch.setattr(launches, "device_of", lambda invocation: torch.device("cuda"))


@triton.jit
def partial_kernel(X, Out, rows, n, each, ORDER: tl.constexpr, IS_MAX: tl.constexpr, B: tl.constexpr):
    program, programs, c = tl.program_id(0), tl.num_programs(0), tl.arange(0, B)[None, :]
    TILE: tl.constexpr = 4 if ORDER == "tiles" else 1
    total = tl.zeros([TILE, B], tl.float32)
    for trip in range(each):
        tile = program * each + trip if ORDER == "stretches" else trip * programs + program
        row = tile * TILE + tl.arange(0, TILE)[:, None]
        # A row past the end counts too, as `other`.
        x = tl.load(X + row * n + c, (row < rows) & (c < n), other=0.25)
        total = tl.maximum(total, x) if IS_MAX else total + x * tl.sum(x, 1)[:, None]
    tl.store(Out + program * n + c, (tl.max(total, 0) if IS_MAX else tl.sum(total, 0))[None, :], c < n)


def partials(x, order, is_max=False, programs=6):
    out, each = x.new_empty(programs, x.shape[1]), triton.cdiv(x.shape[0], programs * (4 if order == "tiles" else 1))
    partial_kernel[(programs,)](x, out, *x.shape, each, order, is_max, 8)
    return out


ORDERS = ["stretches", "strided", "tiles"]


@pytest.mark.parametrize("is_max", [False, True])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.mostly_slow
def test_partial_results_of_uneven_length_need_no_pad(order, is_max):
    for rows in (1, 5, 7, 13, 24, 25, 29, 47, 59):
        source = assert_derived(partials, randn(rows, 5), order, is_max)
        assert "pad" not in source and "index_select" not in source, rows


@pytest.mark.nvfuser
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.mostly_slow
def test_partial_sums_fuse_at_each_length(order, dynamic):
    def model(x):
        return partials(x * 0.5, order, False, 6).sin()

    fn = compiled(model, dynamic=dynamic, require=True)
    with real_kernels():
        for rows in (59, 24, 25, 31):
            assert_like_eager(fn, model, randn(rows, 5))
            assert [call.fused for call in explain(fn).calls] == [True]


@triton.jit
def bins_kernel(X, Bin, Out, n, bins, WHICH: tl.constexpr, B: tl.constexpr):
    program, lane = tl.program_id(0), tl.arange(0, B)
    at = program * B + lane
    x, index = tl.load(X + at, at < n), tl.load(Bin + at, at < n, other=-1)
    if WHICH == "shared":
        tl.atomic_add(Out + index, x, (at < n) & (x > -1))
    elif WHICH == "stored":
        tl.store(Out + index, x, at < n)
    else:
        tl.store(Out + lane * tl.num_programs(0) + program, 1.0, lane < bins)
        tl.debug_barrier()
        column = program if WHICH == "own" else tl.num_programs(0) - 1
        tl.atomic_add(Out + index * tl.num_programs(0) + column, x, at < n)


def binned(x, index, bins, which):
    programs = triton.cdiv(x.shape[0], 8)
    out = x.new_ones(bins, 1 if which in ("shared", "stored") else programs)
    bins_kernel[(programs,)](x, index, out, x.shape[0], bins, which, 8)
    return out


def _values_and_bins(n, bins):
    return randn(n), torch.randint(bins, (n,), device=DEVICE), bins


@pytest.mark.parametrize("which", ["shared", "own"])
def test_lanes_may_add_to_one_bin(which):
    for n in (3, 8, 11, 21):
        assert_derived(binned, *_values_and_bins(n, 5), which)


@pytest.mark.nvfuser
def test_counts_in_bins_fuse_with_their_total():
    def model(x, index):
        return binned(x + 1, index, 5, "own").sum(1, dtype=torch.int32) + 1

    x, index, _ = _values_and_bins(21, 5)
    with real_kernels():
        assert_like_eager(fn := compiled(model), model, (x * 9).int(), index)
    assert [call.fused for call in explain(fn).calls] == [True]


@pytest.mark.parametrize(
    ("which", "n", "bins", "reason"),
    [
        ("stored", 21, 5, "writes `Out` at addresses that depend on the data"),
        ("another's", 21, 5, "may touch one element of `Out` from two programs"),
        ("shared", 3000, 3000, "adds to `Out` at too many addresses that depend on the data"),
    ],
)
def test_bins_that_are_refused(which, n, bins, reason):
    with pytest.raises(DerivationError, match=reason):
        derive(binned)(*_values_and_bins(n, bins), which)


@triton.jit
def running_kernel(X, Y, n, B: tl.constexpr):
    c = tl.arange(0, B)
    at = tl.program_id(0) * n + c
    x = tl.load(X + at, c < n, other=0)
    tl.store(Y + at, tl.cumsum(x, 0) - x, c < n)


def running(x):
    running_kernel[(x.shape[0],)](x, y := torch.empty_like(x), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@pytest.mark.parametrize("is_short", [True, False])
def test_a_short_running_sum_is_a_masked_sum(is_short):
    x = randn(3, 11 if is_short else 41)
    x[0, 7], x[1, 4] = torch.nan, torch.inf
    for values in (x, torch.randint(-(2**30), 2**30, x.shape, dtype=torch.int32, device=DEVICE)):
        assert ("cumsum" in assert_derived(running, values)) != is_short


@pytest.mark.nvfuser
@pytest.mark.parametrize("n", [11, 3001, 30001])
def test_a_running_sum_fuses_if_a_block_can_hold_its_row(n):
    def model(x):
        return running(x + 1) * 2

    with real_kernels():
        assert_like_eager(fn := compiled(model), model, torch.randint(9, (2, n), device=DEVICE))
    (call,) = explain(fn).calls
    assert call.fused if n < 30001 else "its scan needs a kernel of its own" in call.reason


@triton.jit
def balancing_kernel(X, Y, ROUNDS: tl.constexpr, B: tl.constexpr):
    cells = tl.program_id(0) * B * B + tl.arange(0, B)[:, None] * B + tl.arange(0, B)
    x = tl.load(X + cells)
    for _ in tl.static_range(ROUNDS):
        x /= tl.sum(x, 1)[:, None]
        x /= tl.sum(x, 0)[None, :]
    tl.store(Y + cells, x)


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("rounds", "is_between", "require", "fuses"),
    [
        (1, False, False, True),
        (2, True, False, True),
        (2, False, False, False),
        (3, True, False, False),
        (3, True, True, True),
    ],
)
def test_a_form_of_many_kernels_fuses_if_its_neighbours_pay_or_it_is_required(rounds, is_between, require, fuses):
    def model(x):
        balancing_kernel[(len(x),)](x.exp(), y := torch.empty_like(x), rounds, 64)
        return y * 2 if is_between else y

    with real_kernels():
        assert_like_eager(fn := compiled(model, **{"require": True} if require else {}), model, randn(5, 64, 64))
    (call,) = explain(fn).calls
    assert call.fused if fuses else "several kernels" in call.reason


@triton.jit
def pieces_kernel(X, Y, N: tl.constexpr):
    start = tl.program_id(0) * N
    for piece in tl.static_range(4):
        # Of 2, 4, 8 and 16 elements.
        at = start + (2 << piece) - 2 + tl.arange(0, 2 << piece)
        tl.store(Y + at, tl.load(X + at) * (piece + 2))


@pytest.mark.nvfuser
@pytest.mark.parametrize(("rows", "fuses"), [(3, True), (5, False)])
def test_a_form_of_many_uneven_pieces_fuses_only_while_it_is_small(rows, fuses, monkeypatch):
    def model(x):
        pieces_kernel[(len(x),)](x.exp(), y := torch.empty_like(x), 30)
        return y * 2

    monkeypatch.setattr(launches, "LARGE", 4 * 30)
    with real_kernels():
        assert_like_eager(fn := compiled(model), model, randn(rows, 30))
    (call,) = explain(fn).calls
    assert call.fused if fuses else "uneven pieces" in call.reason


@pytest.mark.nvfuser
def test_the_report_has_the_source_for_the_last_size():
    fn = compiled(lambda x: running(x + 1) * 2)
    with real_kernels():
        for n in (9, 11, 13):
            fn(torch.randint(9, (2, n), device=DEVICE))
    assert "arange(13" in explain(fn).calls[0].derived


@triton.jit
def beside_the_largest_kernel(X, Out, n, other, B: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, B)
    x = tl.load(X + row * n + c, c < n, other=other)
    largest = tl.argmax(x, 0)
    tl.store(Out + row, tl.sum(tl.where(c == largest, 100.0, x * 2)) + largest)


@pytest.mark.parametrize("columns", [5, 6, 7])
def test_the_masked_lanes_of_an_argmax_need_no_reduction(columns):
    def launcher(x):
        out = x.new_empty(x.shape[0])
        beside_the_largest_kernel[(x.shape[0],)](x, out, x.shape[1], 0.5, 8)
        return out

    x = randn(4, columns)
    # A masked lane is the largest in one row, and ties with it in another.
    x[0], x[1], x[2, 3] = -x[0].abs(), x[1].clamp(max=0.25).index_fill(0, x.new_tensor([2]).long(), 0.5), 3.0
    source = assert_derived(launcher, x)
    assert [source.count(f".{name}(") for name in ("amax", "amin", "sum")] == [1, 1, 1], source


@triton.jit
def running_top_kernel(X, Out, rows, n, PARTS: tl.constexpr, B: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, B)
    top = tl.full((), float("-inf"), tl.float32)
    for part in tl.static_range(PARTS):
        top = tl.maximum(top, tl.sum(tl.load(X + (part * rows + row) * n + c, c < n, other=0.0)))
    tl.store(Out + row, top)


def test_a_running_maximum_is_read_once_and_skips_nan():
    def launcher(x):
        out = x.new_empty(x.shape[1])
        running_top_kernel[(x.shape[1],)](x, out, *x.shape[1:], x.shape[0], 8)
        return out

    x = randn(3, 5, 7)
    x[0, 0, 0] = x[1, 1, 0] = x[2, 2, 0] = x[:, 3, 0] = torch.nan
    assert assert_derived(launcher, x).count("torch.maximum(") == 2
