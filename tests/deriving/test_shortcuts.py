"""A fused kernel takes Triton's own shortcuts, and gives what the Triton kernel gives at the extremes."""

import contextlib
import math

import pytest
import torch
import triton
import triton.language as tl

from tests.deriving.oracle import real_kernels
from tests.support import DEVICE, ON_GPU, compiled, randn
from thunder_ext import derive, explain
from thunder_ext.kernels import making
from thunder_ext.planning import launches

pytestmark = pytest.mark.nvfuser
INF, NAN = math.inf, math.nan
MAGNITUDES = [0.0, 1e-45, 1e-42, 2e-39, 1.2e-38, 1e-20, 1.0, 41.0, 1e20, 8e37, 9e37, 3.4e38, INF]
EXTREMES = [*MAGNITUDES, *(-x for x in MAGNITUDES), NAN]


@triton.jit
def kernel(X, D, Y, n, WHICH: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, 32)
    at, live = row * n + c, c < n
    x = tl.load(X + at, live)
    if WHICH == "by rows":
        y = x / tl.load(D + row)
    elif WHICH == "by columns":
        y = x / tl.load(D + c, live)
    elif WHICH == "rounded":
        y = tl.div_rn(x, tl.load(D + row))
    elif WHICH == "by a floor":
        y = x / (tl.maximum(tl.load(D + row), 1e-12) / 448.0)
    elif WHICH == "by a tiny floor":
        y = x / (tl.maximum(tl.load(D + row), 1e-37) / 448.0)
    elif WHICH == "by a root":
        y = x / tl.sqrt(tl.load(D + row))
    elif WHICH == "by a sum with a constant":
        y = x / (tl.load(D + row) + 1e-20)
    elif WHICH == "softmax":
        weights = tl.exp(x - tl.max(tl.where(live, x, float("-inf"))))
        y = weights / tl.sum(tl.where(live, weights, 0.0))
    elif WHICH == "softmax that may lack its top":
        weights = tl.exp(x - tl.max(tl.where(live, x, float("-inf"))))
        y = weights / tl.sum(tl.where(c < n - 1, weights, 0.0))
    elif WHICH == "softmax with a top of zero":
        weights = tl.exp(x - tl.max(tl.where(live, x, 0.0)))
        y = weights / tl.sum(tl.where(live, weights, 0.0))
    elif WHICH == "largest magnitude":
        y = tl.zeros_like(x) + tl.max(tl.abs(tl.load(X + at, live, other=float("nan"))))
    elif WHICH == "largest magnitude, or -5":
        y = tl.zeros_like(x) + tl.maximum(tl.max(tl.abs(tl.load(X + at, live, other=float("nan")))), -5.0)
    elif WHICH == "exp":
        y = tl.exp(x) + tl.sigmoid(x)
    elif WHICH == "sigmoid":
        y = tl.sigmoid(x)
    elif WHICH == "silu":
        y = x / (1 + tl.exp(-x))
    elif WHICH == "rounded silu":
        y = tl.div_rn(x, 1 + tl.exp(-x))
    elif WHICH == "at an index":
        y = tl.where(c == tl.load(D + row), x, 0.0)
    else:
        y = x
    tl.store(Y + at, y, live)


def launch(x, other, which, dtype=None):
    y = torch.empty_like(x, dtype=dtype)
    kernel[(len(x),)](x, other, y, x.shape[1], which)
    return y


def fused(x, other, which, dtype=None):
    """The result, and the ops in its kernel. The first call is the one that is compared with the Triton kernel."""
    # A launch fuses only beside a neighbour. This one changes no value, since it gets `-x`.
    fn = compiled(lambda negated, other: launch(-negated, other, which, dtype), strict=True)
    made, define = [], making.define
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(making, "define", lambda *args: made.append(define(*args)) or made[-1])
        # So that a simulation asks for the neighbour too.
        patch.setattr(launches, "device_of", lambda invocation: torch.device("cuda"))
        # The interpreter does not round to fp8 as a GPU does.
        with real_kernels() if dtype is None else contextlib.nullcontext():
            fn(-torch.ones_like(x), torch.ones_like(other))
    result, report = fn(-x, other), explain(fn)
    assert [call.fused for call in report.calls] == [True], report
    return result, {node.op for stage in made[-1].stages for node in stage.program.graph.needed()}


def all_pairs(dtype=torch.float32):
    values = torch.tensor(EXTREMES, dtype=dtype, device=DEVICE)
    return values.repeat(len(values), 1), values


def test_a_rows_divisor_becomes_a_reciprocal_that_is_right_at_the_extremes():
    x, divisors = all_pairs()
    got, ops = fused(x, divisors, "by rows")
    assert "reciprocal" in ops and "div" not in ops
    with real_kernels():
        for expected in (x / divisors[:, None], launch(x, divisors, "by rows")):
            torch.testing.assert_close(got, expected, rtol=2**-21, atol=3e-45, equal_nan=True)


@pytest.mark.parametrize(
    ("which", "is_scaled"),
    [("by a floor", False), ("by a tiny floor", True), ("by a root", False), ("by a sum with a constant", False)],
)
def test_a_divisor_that_cannot_be_tiny_is_not_scaled(which, is_scaled):
    x, divisors = all_pairs()
    got, ops = fused(x, divisors, which)
    assert ("abs" in ops) == is_scaled and "div" not in ops
    expected = derive(launch)(x.cpu(), divisors.cpu(), which)
    torch.testing.assert_close(got.cpu(), expected, rtol=1e-5 if is_scaled else 2**-21, atol=3e-45, equal_nan=True)


@pytest.mark.parametrize("which", ["softmax", "softmax that may lack its top", "softmax with a top of zero"])
def test_a_sum_of_weights_is_not_scaled_if_one_of_them_is_the_tops(which):
    x = torch.tensor([[1, 2, 3], [-92, -92, -92], [-92, -92, 0], [-INF] * 3, [INF, 0, 0], [NAN, 0, 0]], device=DEVICE)
    got, ops = fused(x, x, which)
    assert ("abs" in ops) == (which != "softmax")
    expected = derive(launch)(x.cpu(), x.cpu(), which)
    torch.testing.assert_close(got.cpu(), expected, rtol=1e-4, atol=1e-43, equal_nan=True)


@pytest.mark.parametrize(
    ("which", "dtype"), [("rounded", torch.float32), ("by columns", torch.float32), ("by rows", torch.float64)]
)
def test_other_divisions_stay_true(which, dtype):
    x, divisors = all_pairs(dtype)
    expected = x / (divisors if which == "by columns" else divisors[:, None])
    torch.testing.assert_close(fused(x, divisors, which)[0], expected, rtol=0, atol=0, equal_nan=True)


def test_the_largest_magnitude_skips_nan_unless_there_is_nothing_else():
    x = torch.tensor([[NAN, -3, 2], [NAN, NAN, NAN], [NAN, -0.0, NAN], [-INF, NAN, 1]], device=DEVICE)
    expected = torch.tensor([3, NAN, 0, INF], device=DEVICE)[:, None].expand(x.shape)
    got, ops = fused(x, x, "largest magnitude")
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert "ne" not in ops
    assert fused(x, x, "largest magnitude, or -5")[0][:, 0].tolist() == [3, -5, 0, INF]


def test_exp_is_a_power_of_two():
    x = torch.tensor([[*EXTREMES, 88.7, 88.8, -87.0, -100.0, -104.0]], device=DEVICE).repeat(2, 1)
    got, ops = fused(x, x, "exp")
    assert "exp2" in ops and "exp" not in ops
    torch.testing.assert_close(got, x.exp() + x.sigmoid(), rtol=1e-5, atol=1e-43, equal_nan=True)


@pytest.mark.parametrize("which", ["sigmoid", "silu", "rounded silu"])
def test_a_sigmoid_has_no_division_unless_it_is_to_be_rounded_correctly(which):
    x = torch.cat([torch.tensor(EXTREMES), torch.linspace(-87, 87, 64 * 27)]).view(-1, 27).to(DEVICE)
    got, ops = fused(x, x, which)
    assert ops.isdisjoint({"div", "reciprocal"}) == (which != "rounded silu")
    with real_kernels():
        expected = launch(x, x, which)
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=3e-45, equal_nan=True)
    near_zero = x.abs() < 2
    torch.testing.assert_close(got[near_zero], expected[near_zero], rtol=2**-21, atol=3e-45)


def test_a_sigmoid_is_exact_in_the_middle_and_at_the_ends():
    x = torch.tensor([[-INF, -200.0, 0.0, 20.0, INF]] * 2, device=DEVICE)
    assert fused(x, x, "sigmoid")[0].tolist() == [[0.0, 0.0, 0.5, 1.0, 1.0]] * 2


def test_an_index_is_compared_in_all_its_bits():
    index = torch.tensor([0, 3, 6, 7, -1, 2**31 - 1, 2**31, 2**32 + 3, 3 - 2**32, -(2**63)], device=DEVICE)
    x = randn(len(index), 7)
    expected = torch.where(torch.arange(7, device=DEVICE) == index[:, None], x, 0.0)
    assert torch.equal(fused(x, index, "at an index")[0], expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_to_fp8_saturates_with_no_clamp(dtype):
    x, limit = all_pairs()[0], torch.finfo(dtype).max
    got, ops = fused(x, x, "copy", dtype)
    assert "where" not in ops
    # The interpreter does not saturate.
    for expected in [x.clamp(-limit, limit).to(dtype), *([launch(x, x, "copy", dtype)] if ON_GPU else [])]:
        torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_the_source_has_the_plain_steps():
    x, divisors = all_pairs()
    assert "x / other[:, None]" in derive(launch).source(x, divisors, "by rows")
    assert "x / (torch.exp(-x) + 1.0)" in derive(launch).source(x, divisors, "silu")
    assert "torch.exp(x)" in derive(launch).source(x, divisors, "exp")
