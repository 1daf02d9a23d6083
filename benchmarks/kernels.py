"""The chains' ops as Triton kernels, forward and backward, written as they commonly are."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _load(pointer, live):
    return tl.load(pointer, live, other=0.0).to(tl.float32)


@triton.jit
def norm(X, W, B, Y, Mean, Scale, n, eps, CENTRES: tl.constexpr, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = _load(X + row * n + c, c < n)
    if CENTRES:
        mean = tl.sum(x) / n
        tl.store(Mean + row, mean)
        x = tl.where(c < n, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(x * x) / n + eps)
    tl.store(Scale + row, scale)
    y = x * scale * _load(W + c, c < n)
    if CENTRES:
        y += _load(B + c, c < n)
    tl.store(Y + row * n + c, y, c < n)


@triton.jit
def norm_backward(DY, X, W, Mean, Scale, DX, DW, DB, rows, n, each, CENTRES: tl.constexpr, BLOCK: tl.constexpr):
    program, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    w, dw, db = _load(W + c, c < n), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(program * each, min((program + 1) * each, rows)):
        dy, x, scale = _load(DY + row * n + c, c < n), _load(X + row * n + c, c < n), tl.load(Scale + row)
        if CENTRES:
            x -= tl.load(Mean + row)
        normed, weighted = tl.where(c < n, x * scale, 0.0), dy * w
        dx = weighted - normed * (tl.sum(weighted * normed) / n)
        if CENTRES:
            dx -= tl.sum(weighted) / n
        tl.store(DX + row * n + c, dx * scale, c < n)
        dw += dy * normed
        db += dy
    tl.store(DW + program * n + c, dw, c < n)
    if CENTRES:
        tl.store(DB + program * n + c, db, c < n)


@triton.jit
def quantize(X, Q, Scale, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = _load(X + row * n + c, c < n)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-12) / 448.0
    tl.store(Scale + row, scale)
    tl.store(Q + row * n + c, (x / scale).to(tl.float8e4nv), c < n)


@triton.jit
def swiglu(Gate, Up, Y, stride, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = _load(Gate + row * stride + c, c < n)
    tl.store(Y + row * n + c, gate * tl.sigmoid(gate) * _load(Up + row * stride + c, c < n), c < n)


@triton.jit
def swiglu_backward(DY, Gate, Up, DGate, DUp, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    dy, gate, up = _load(DY + at, at < count), _load(Gate + at, at < count), _load(Up + at, at < count)
    opening = tl.sigmoid(gate)
    tl.store(DGate + at, dy * up * opening * (1 + gate * (1 - opening)), at < count)
    tl.store(DUp + at, dy * gate * opening, at < count)


@triton.jit
def gelu(X, DY, Y, count, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = _load(X + at, at < count)
    bent = libdevice.tanh(0.7978845608 * (x + 0.044715 * x * x * x))
    if BACKWARD:
        slope = 0.7978845608 * (1 + 3 * 0.044715 * x * x)
        y = _load(DY + at, at < count) * 0.5 * (1 + bent + x * (1 - bent * bent) * slope)
    else:
        y = 0.5 * x * (1 + bent)
    tl.store(Y + at, y, at < count)


@triton.jit
def rope(X, Cos, Sin, Y, heads, HALF: tl.constexpr, BACKWARD: tl.constexpr, HEADS: tl.constexpr):
    token, head, c = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    at, angle, live = (token * heads + head) * 2 * HALF + c, token * 2 * HALF + c, head < heads
    first, second = _load(X + at, live), _load(X + at + HALF, live)
    low, high = -tl.load(Sin + angle).to(tl.float32), tl.load(Sin + angle + HALF).to(tl.float32)
    if BACKWARD:
        low, high = high, low
    tl.store(Y + at, first * tl.load(Cos + angle) + second * low, live)
    tl.store(Y + at + HALF, second * tl.load(Cos + angle + HALF) + first * high, live)


@triton.jit
def softmax(X, Y, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * n + c, c < n, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    tl.store(Y + row * n + c, weights / tl.sum(tl.where(c < n, weights, 0.0)), c < n)


@triton.jit
def softmax_backward(DY, Y, DX, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    dy, y = _load(DY + row * n + c, c < n), _load(Y + row * n + c, c < n)
    tl.store(DX + row * n + c, y * (dy - tl.sum(dy * y)), c < n)


@triton.jit
def cross_entropy(X, Target, Loss, Lse, n, BLOCK: tl.constexpr):
    row, top, total = tl.program_id(0).to(tl.int64), float("-inf"), 0.0
    for start in range(0, n, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + c, c < n, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    lse = top + tl.log(total)
    tl.store(Lse + row, lse)
    tl.store(Loss + row, lse - tl.load(X + row * n + tl.load(Target + row)))


@triton.jit
def cross_entropy_backward(DLoss, X, Target, Lse, DX, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chances = tl.exp(_load(X + row * n + c, c < n) - tl.load(Lse + row))
    dx = tl.where(c == tl.load(Target + row), chances - 1, chances)
    tl.store(DX + row * n + c, dx * tl.load(DLoss + row), c < n)


@triton.jit
def lltm(Gates, Cell, H, NewCell, DGates, DCell, n, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    """In the backward, `H` and `NewCell` are the gradients of those."""
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, wide, live = row * n + c, row * 3 * n + c, c < n
    entry, leaving = tl.sigmoid(_load(Gates + wide, live)), tl.sigmoid(_load(Gates + wide + n, live))
    raw = _load(Gates + wide + 2 * n, live)
    candidate = tl.where(raw > 0, raw, libdevice.expm1(raw))
    cell = _load(Cell + at, live) + candidate * entry
    squashed = libdevice.tanh(cell)
    if BACKWARD:
        dh = _load(H + at, live)
        dcell = _load(NewCell + at, live) + dh * leaving * (1 - squashed * squashed)
        tl.store(DGates + wide, dcell * candidate * entry * (1 - entry), live)
        tl.store(DGates + wide + n, dh * squashed * leaving * (1 - leaving), live)
        tl.store(DGates + wide + 2 * n, dcell * entry * tl.where(raw > 0, 1.0, candidate + 1), live)
        tl.store(DCell + at, dcell, live)
    else:
        tl.store(H + at, squashed * leaving, live)
        tl.store(NewCell + at, cell, live)
