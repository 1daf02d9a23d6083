"""Seeded random addressing, masks, loops and reductions. A launch is derived rightly or refused, and never wrong."""

import random

import pytest
import torch
import triton
import triton.language as tl

from tests.deriving.oracle import assert_same, outcome, real_kernels
from tests.support import randn
from thunder_ext import DerivationError, derive

NUMBERS = "x0 xp xi xc y0 yp yi yc mp mi mc low high start stop step group".split()  # noqa: SIM905
MODES = ("store", "add", "accumulate", "reduce", "reload", "extreme", "partial sums")


# One compilation serves all the numbers.
@triton.jit(do_not_specialize=NUMBERS)
def wander(X, Y, x0, xp, xi, xc, y0, yp, yi, yc, mp, mi, mc, low, high, start, stop, step, group, MODE: tl.constexpr):
    p, c = tl.program_id(0), tl.arange(0, 4)
    total = tl.zeros([4], tl.float32)
    for i in range(p * start, stop, step):
        m = p * mp + i * mi + c * mc
        live, target = (m >= low) & (m < high), Y + y0 + p * yp + i * yi + c * yc
        x = tl.load(X + x0 + p * xp + i * xi + c // group * xc + c % group, live, other=0.5)
        # Lanes of a program are taken to be in step.
        tl.debug_barrier()
        if MODE == "store":
            tl.store(target, x + tl.sum(x), live)
        if MODE == "add":
            tl.atomic_add(target, x, m < high)
        if MODE == "reload":
            tl.store(target, x, live & (x > 0))
            tl.debug_barrier()
            again = tl.load(target, m < high, other=2.0)
            tl.debug_barrier()
            tl.store(target, again * 3, live)
        total = tl.maximum(total, x) if MODE == "extreme" else total + x
    tl.debug_barrier()
    if MODE == "accumulate" or MODE == "extreme":
        tl.store(Y + y0 + p * yp + c * yc, total + tl.min(total), c < high)
    if MODE == "partial sums":
        tl.store(Y + y0 + p * yp + c * yc, total, c < high)
    if MODE == "reduce":
        tl.store(Y + y0 + p * yp, tl.sum(total))


def launch(x, y, programs, *rest):
    if rest[-1] != "partial sums":
        wander[(programs,)](x, y, *rest)
        return None
    wander[(programs,)](x, y := y.new_zeros(4, 24), *rest)
    return y.sum(0), y.view(-1, 4).sum(1), y.sum()


def random_arguments(pick, mode):
    def inside(*shape):
        return randn(400)[100 : 100 + torch.Size(shape).numel()].view(shape)

    x = pick([inside(96), inside(96), inside(4, 24), inside(2, 2, 24), inside(24, 4).t(), inside(4, 30)[:, :24]])
    source = [pick([0, 0, 0, 1, 4, 24]), pick([0, 4, 8, 24, 24, 30]), pick([0, 1, 4, 4, 8]), pick([1, 1, 1, 2, -1])]
    target = pick([source, [pick([0, 0, 1, 4]), pick([1, 4, 8, 24, 24]), pick([1, 4, 4, 8]), pick([1, 1, 2])]])
    mask = pick([0, 0, 4, 8]), pick([0, 1, 4]), pick([1, 1, 2, -1]), pick([-99, -99, 0, 1]), pick([3, 7, 10, 99])
    loop = pick([0, 0, 1]), pick([1, 2, 3, 5]), pick([1, 1, 2])
    y = pick([x, inside(96), inside(96), inside(4, 24)])
    return x, y, pick([1, 2, 3, 4]), *source, *target, *mask, *loop, pick([1, 1, 2, 3]), mode


def count_derived(mode, seeds):
    derived, count = derive(launch), 0
    for seed in seeds:
        args = random_arguments(random.Random(seed).choice, mode)
        try:
            got = outcome(derived, args)
        except DerivationError as error:
            assert "its Triton kernel `wander`" in str(error), seed
            continue
        with real_kernels():
            expected = outcome(launch, args)
        try:
            assert_same(got, expected)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {args[2:]}") from error
        count += 1
    return count


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.mostly_slow
def test_random_launches(mode):
    assert count_derived(mode, range(60)) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_many_random_launches(mode):
    assert count_derived(mode, range(60, 660)) >= 100


@pytest.mark.parametrize("seed, mode", [(22, "partial sums"), (293, "reduce")])
def test_programs_that_store_to_one_place_after_loops_of_different_lengths_race(seed, mode):
    """The interpreter runs programs in order, and so would not show it."""
    with pytest.raises(DerivationError, match="different values to one element"):
        derive(launch)(*random_arguments(random.Random(seed).choice, mode))
