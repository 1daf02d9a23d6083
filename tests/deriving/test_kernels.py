"""Kernels written to mislead the deriver. Each is derived rightly, or refused for the reason that it should be."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tests.deriving.oracle import assert_derived
from tests.support import DEVICE, ON_GPU, randn
from thunder_ext import DerivationError, derive

SIZES = [(7, 37, torch.float32), (4, 16, torch.float32), (1, 5, torch.float32), (5, 21, torch.float16)]
SIZES += [(5, 21, torch.bfloat16)] if ON_GPU else []


@triton.jit
def _larger_product(a, b):
    return tl.maximum(a * b, a)


@triton.jit
def rows(X, Y, T, n, WHICH: tl.constexpr, B: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, B)
    at, live = row * n + c, c < n
    x = tl.load(X + at, live, other=0.0).to(tl.float32)
    if WHICH == "masked lanes count in a sum":
        tl.store(Y + at, (tl.sum((x - 1) * (x - 1)) + tl.sum(tl.exp(x))) / n + x, live)
    if WHICH == "masked lanes win a max":
        tl.store(Y + at, tl.max(-tl.abs(x)) + x, live)
    if WHICH == "maximum skips NaN":
        tl.store(Y + at, tl.maximum(tl.log(x), 0.5) + tl.minimum(x, tl.sqrt(-x)), live)
    if WHICH == "maximum passes NaN on":
        tl.store(Y + at, tl.maximum(tl.log(x), 0.5, propagate_nan=tl.PropagateNan.ALL), live)
    if WHICH == "max skips NaN":
        tl.store(Y + row, tl.max(tl.sqrt(x)))
    if WHICH == "max of nothing but NaN":
        tl.store(Y + row, tl.max(tl.sqrt(-1 - tl.abs(x))))
    if WHICH == "ties in argmin":
        tl.store(Y + row, tl.argmin(tl.floor(x), 0))
    if WHICH == "division truncates":
        tl.store(Y + at, (c - 5) // 3 + (c - 5) % 3 * 100 + (x * 9).to(tl.int32) // 4, live)
    if WHICH == "integers wrap":
        tl.store(Y + at, ((at * 2**29) > 0).to(tl.float32) + (c * 9).to(tl.int8), live)
    if WHICH == "unsigned":
        tl.store(Y + at, (c * 9).to(tl.uint8).to(tl.float32) + ((c * 9).to(tl.uint8) > 100) + (x > 0), live)
    if WHICH == "bits":
        tl.store(Y + at, (c >> 1) + (c & 3) * 16 + (c ^ 1) + (tl.load(T + row) << 2 | 1), live)
    if WHICH == "one range twice":
        tl.store(Y + at, tl.sum(tl.where(c[:, None] <= c[None, :], x[:, None], 0.0), 0), live)
    if WHICH == "join, transpose and split":
        first, second = tl.split(tl.trans(tl.reshape(tl.trans(tl.join(x, 2 * x)), (2, B))))
        tl.store(Y + at, first - 3 * second, live)
    if WHICH == "shifted":
        tl.store(Y + at, x - tl.load(X + at - 1, live & (c > 0), other=7.0), live)
    if WHICH == "reversed":
        tl.store(Y + at, tl.load(X + row * n + n - 1 - c, live), live)
    if WHICH == "pairs swapped":
        tl.store(Y + at, tl.load(X + row * n + c + (c + 1) % 2 * 2 - 1, c < n // 2 * 2), c < n // 2 * 2)
    if WHICH == "index clamped":
        tl.store(Y + at, tl.load(X + row * n + tl.minimum(c + 2, n - 1)), live)
    if WHICH == "mask from data":
        tl.store(Y + at, x, live & (x > 0))
    if WHICH == "early return":
        if tl.load(T + row) % 2 == 0:
            return
        tl.store(Y + at, x, live)
    if WHICH == "two branches":
        if tl.load(T + row) % 2 == 0:
            tl.store(Y + at, x, live)
        else:
            tl.store(Y + at, -x, live)
    if WHICH == "later store wins":
        tl.store(Y + at, x, live)
        tl.store(Y + at, -x, c < n // 2)
    if WHICH == "load after store":
        tl.store(Y + at, x + 1, live)
        tl.store(X + at, tl.load(Y + at, live) * 2, live)
    if WHICH == "advancing pointer":
        pointer, total = X + c, tl.zeros([B], tl.float32)
        for _ in range(row + 1):
            total += tl.load(pointer, live, other=0.0)
            pointer += n
        tl.store(Y + at, total, live)
    if WHICH == "unrolled recurrence":
        value = 0.0
        for i in range(min(n, 5)):
            value = value * 0.5 + tl.load(X + row * n + i).to(tl.float32)
            tl.store(Y + row * n + i, value)
    if WHICH == "block pointer":
        block = tl.make_block_ptr(X, (tl.num_programs(0), n), (n, 1), (2 * row, 0), (2, B), (1, 0))
        tl.store(Y + at, tl.sum(tl.load(block, boundary_check=(0, 1), padding_option="zero"), 0), live)
    if WHICH == "libdevice":
        tl.store(Y + at, libdevice.tanh(x) + libdevice.log1p(x * x) + libdevice.round(c * 0.5 - 3), live)
    if WHICH == "libdevice that names its rounding":
        tl.store(
            Y + at, libdevice.sub_rn(libdevice.mul_rn(x, x), libdevice.rcp_rn(libdevice.add_rn(x * x, x * 0 + 2))), live
        )
        tl.store(X + at, libdevice.fma_rn(x, x, libdevice.div_rn(x, libdevice.sqrt_rn(x * x + 1))), live)
    if WHICH == "running sum":
        tl.store(Y + at, tl.cumsum(x, 0), live)
    if WHICH == "atomic total":
        tl.atomic_add(Y + c, x.to(Y.dtype.element_ty) * 0 + 1, live)
    if WHICH == "the target of a row":
        target = tl.load(T + row)
        picked = tl.load(X + row * n + target)
        tl.debug_barrier()
        tl.store(X + at, x * 2, live)
        tl.debug_barrier()
        tl.store(X + row * n + target, picked - 1)
    if WHICH == "rows by index":
        tl.store(Y + at, tl.load(X + tl.load(T + row) % tl.num_programs(0) * n + c, live), live)
    if WHICH == "online softmax":
        top, total = float("-inf"), 0.0
        for start in range(0, n + 2):
            part = tl.load(X + row * n + start + tl.arange(0, 1), start + tl.arange(0, 1) < n, other=float("-inf"))
            new_top = tl.maximum(top, tl.max(part.to(tl.float32)))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(part - new_top))
            top = new_top
        tl.store(Y + at, tl.exp(x - top) / total, live)
    if WHICH == "one address for all":
        tl.store(Y + c, x + row, live)
    if WHICH == "the next row in place":
        tl.store(X + at, tl.load(X + at + n, live & (row + 1 < tl.num_programs(0)), other=0.0), live)
    if WHICH == "update without atomics":
        tl.store(Y, tl.load(Y) + 1)
    if WHICH == "scatter":
        tl.store(Y + tl.load(T + row), row)
    if WHICH == "read outside":
        tl.store(Y + at, tl.load(X + at + 1, live), live)
    if WHICH == "loop from data":
        for i in range(tl.load(T + row)):
            tl.store(Y + at, x + i, live)
    if WHICH == "long recurrence":
        for _ in range(100):
            x = tl.sin(x)
        tl.store(Y + at, x, live)
    if WHICH == "softmax with another rate":
        top, total = float("-inf"), 0.0
        for start in range(n):
            part = tl.load(X + row * n + start)
            new_top = tl.maximum(top, part)
            total = total * tl.exp(top - new_top) + tl.exp2(part - new_top)
            top = new_top
        tl.store(Y + row, total)
    if WHICH == "own reduction":
        tl.store(Y + row, tl.reduce(x, 0, _larger_product))
    if WHICH == "while":
        while tl.sum(tl.abs(x)) > 1:
            x = x / 2
        tl.store(Y + at, x, live)
    if WHICH == "dot":
        square = tl.zeros([16, 16], tl.float32) + tl.sum(x)
        tl.store(Y + row, tl.sum(tl.dot(square, square)))
    if WHICH == "random":
        tl.store(Y + at, tl.rand(1, at), live)
    if WHICH == "assembly":
        tl.store(Y + at, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1), live)
    if WHICH == "print":
        tl.device_print("x // {", x)
    if WHICH == "huge":
        for _ in tl.static_range(10**7):
            x = tl.sin(x)
        tl.store(Y + at, x, live)


def launch(x, y, target, which):
    rows[(x.shape[0],)](x, y, target, x.shape[1], which, triton.next_power_of_2(x.shape[1]))


def arguments(m, n, dtype):
    return randn(m, n, dtype=dtype), randn(m, n, dtype=dtype), torch.randint(n, (m,), device=DEVICE)


REFUSED = {
    "one address for all": "may store different values to one element of `Y`",
    "the next row in place": "may touch one element of `X` from two programs",
    "update without atomics": "may touch one element of `Y` from two programs",
    "scatter": "writes `Y` at addresses that depend on the data",
    "read outside": "reads `X` at addresses that are not proven to be inside it",
    "loop from data": "has a loop whose bounds depend on the data",
    "long recurrence": "carries a value that is no plain accumulator through 100 iterations",
    "softmax with another rate": "carries a value that is no plain accumulator through 37 iterations",
    "own reduction": "reduces with a function of its own",
    "while": "uses `while`",
    "dot": "uses `dot`",
    "random": "as random numbers do",
    "assembly": "uses inline assembly",
    "print": "uses `print`",
}
LINES = rows.src.splitlines()
CASES = [line.split('"')[1] for line in LINES if line.startswith("    if WHICH")]


@pytest.mark.parametrize("which", [case for case in CASES if case not in {*REFUSED, "huge"}])
@pytest.mark.mostly_slow
def test_agrees_with_the_kernel(which):
    for size in SIZES:
        assert_derived(launch, *arguments(*size), which)


@pytest.mark.parametrize("which", REFUSED)
def test_is_refused_with_its_line(which):
    with pytest.raises(
        DerivationError, match=f"launch cannot be derived: its Triton kernel `rows` .*{REFUSED[which]}"
    ) as caught:
        derive(launch)(*arguments(*SIZES[0]), which)
    line = int(str(caught.value).partition(f"{__file__}:")[2].partition(".")[0]) - rows.fn.__code__.co_firstlineno - 1
    assert which in next(text for text in LINES[line::-1] if text.startswith("    if WHICH"))


@pytest.mark.slow
def test_a_huge_kernel_is_given_up():
    with pytest.raises(DerivationError, match="is too large to be read"):
        derive(launch)(*arguments(*SIZES[0]), "huge")


@triton.jit
def to_fp8(X, Y, B: tl.constexpr):
    tl.store(Y + tl.arange(0, B), tl.load(X + tl.arange(0, B)).to(tl.float8e4nv))


def test_a_cast_to_fp8_saturates():
    def quantize(x):
        y = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        to_fp8[(1,)](x, y, 8)
        return y.float()

    x = torch.tensor([1e4, -1e4, math.inf, -math.inf, math.nan, 464.0, 0.3, -17.0], device=DEVICE)
    expected = torch.tensor([448, -448, 448, -448, math.nan, 448, 0.3125, -16], device=DEVICE)
    # The interpreter does not saturate, so only a GPU can confirm these.
    for fn in (derive(quantize), quantize) if ON_GPU else (derive(quantize),):
        torch.testing.assert_close(fn(x), expected, rtol=0, atol=0, equal_nan=True)
