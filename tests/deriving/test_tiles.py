"""Stores that are not cut into more pieces than they need, and sums that need no kernel of their own."""

import pytest
import torch
import triton
import triton.language as tl

from tests.deriving.oracle import assert_derived
from tests.support import DEVICE, randn


@triton.jit
def mixing_kernel(TABLE, INDEX, WEIGHT, Y, N: tl.constexpr, K: tl.constexpr, ODD_TILE: tl.constexpr):
    token, k = tl.program_id(0), tl.arange(0, 16)
    for tile in tl.static_range(triton.cdiv(N, 8)):
        c = tile * 8 + tl.arange(0, 8)
        rows = tl.load(INDEX + token * K + k, k < K, other=0)
        found = tl.load(TABLE + rows[:, None] * N + c, (k < K)[:, None] & (c < N), other=0.0)
        mixed = tl.sum(found * tl.load(WEIGHT + token * K + k, k < K, other=0.0)[:, None], 0)
        tl.store(Y + token * N + c, mixed * (1 + (tile == ODD_TILE)), c < N)


def mixing(table, index, weight, odd_tile):
    y = table.new_empty(index.shape[0], table.shape[1])
    mixing_kernel[(y.shape[0],)](table, index, weight, y, y.shape[1], index.shape[1], odd_tile)
    return y


@pytest.mark.parametrize(("count", "odd_tile"), [(3, -1), (11, -1), (3, 2), (11, 2)])
def test_equal_tiles_become_one_and_a_few_looked_up_rows_are_added_elementwise(count, odd_tile):
    source = assert_derived(
        mixing, randn(9, 37), torch.randint(9, (5, count), device=DEVICE), randn(5, count), odd_tile
    )
    pieces = 1 if odd_tile < 0 else 3
    assert ("torch.cat" in source) == (pieces > 1)
    assert (source.count("index_select"), source.count(".sum(")) == ((3 * pieces, 0) if count == 3 else (pieces,) * 2)


@triton.jit
def sections_kernel(A, B, Y, n, SHIFT: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, 16)
    a = tl.load(A + row * n + c, c < 3, other=0.0)
    b = tl.load(B + row * n + c - SHIFT, (c >= 3) & (c < n), other=0.0)
    tl.store(Y + row * n + c, a + b, c < n)


@pytest.mark.parametrize("shift", [0, 3])
def test_uneven_sections_are_chosen_between_if_each_could_be_read_whole(shift):
    def sections(a, b):
        sections_kernel[(a.shape[0],)](a, b, y := torch.empty_like(a), a.shape[1], shift)
        return y

    a, b = randn(5, 11), randn(5, 11)
    a[:, 3:] = torch.nan
    assert ("torch.cat" in assert_derived(sections, a, b)) == (shift > 0)


@triton.jit
def pairs_kernel(X, Y, n):
    pair = tl.program_id(0) * n + 2 * tl.arange(0, 8)
    live = 2 * tl.arange(0, 8) < n
    a, b = tl.load(X + pair, live), tl.load(X + pair + 1, live)
    tl.store(Y + pair, a - b, live)
    tl.store(Y + pair + 1, a * b, live)


def test_pairs_are_interleaved_by_choosing():
    def pairs(x):
        pairs_kernel[(x.shape[0],)](x, y := torch.empty_like(x), x.shape[1])
        return y

    assert "torch.cat" not in assert_derived(pairs, randn(5, 10))


@triton.jit
def others_kernel(X, TARGET, Y, n):
    row, c = tl.program_id(0), tl.arange(0, 16)
    x = tl.load(X + row * n + c, c < n, other=0.5) * tl.load(X + row * n)
    tl.store(Y + row, tl.sum(tl.where(c != tl.load(TARGET + row), x, 0.0)))


def test_masked_lanes_beside_a_target_need_no_sum():
    def others(x, target):
        others_kernel[(x.shape[0],)](x, target, y := x.new_empty(x.shape[0]), x.shape[1])
        return y

    target = torch.tensor([0, 10, 11, 15, 16, -100], device=DEVICE)
    assert assert_derived(others, randn(6, 11), target).count(".sum(") == 1
