"""Kernels as their authors write them, and the functions that launch them."""

import torch
import triton
import triton.language as tl


@triton.jit
def gate_kernel(X, G, Y, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, g = tl.load(X + at, at < count).to(tl.float32), tl.load(G + at, at < count).to(tl.float32)
    tl.store(Y + at, x * tl.sigmoid(g) * scale, at < count)


@triton.jit
def gate_backward_kernel(DY, X, G, DX, DG, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dy, x = tl.load(DY + at, at < count).to(tl.float32) * scale, tl.load(X + at, at < count).to(tl.float32)
    opening = tl.sigmoid(tl.load(G + at, at < count).to(tl.float32))
    tl.store(DX + at, dy * opening, at < count)
    tl.store(DG + at, dy * x * opening * (1 - opening), at < count)


def gate(x, g, scale=1.0):
    x, g = x.contiguous(), g.contiguous()
    y = torch.empty_like(x)
    gate_kernel[(triton.cdiv(x.numel(), 64),)](x, g, y, x.numel(), scale, BLOCK=64, num_warps=2)
    return y


def gate_backward(dy, x, g, scale=1.0):
    dy, x, g = dy.contiguous(), x.contiguous(), g.contiguous()
    dx, dg = torch.empty_like(x), torch.empty_like(g)
    gate_backward_kernel[(triton.cdiv(x.numel(), 64),)](dy, x, g, dx, dg, x.numel(), scale, BLOCK=64)
    return dx, dg


@triton.jit
def norm_kernel(X, W, Y, R, stride, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * stride + c, c < n, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / n + 1e-6)
    tl.store(R + row, scale)
    tl.store(Y + row * n + c, x * scale * tl.load(W + c, c < n), c < n)


@triton.jit
def norm_backward_kernel(DY, X, W, R, DX, DW, stride, rows, n, each, BLOCK: tl.constexpr):
    program, c = tl.program_id(0), tl.arange(0, BLOCK)
    w, dw = tl.load(W + c, c < n, other=0).to(tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(program * each, min((program + 1) * each, rows)):
        dy, scale = tl.load(DY + row * n + c, c < n, other=0).to(tl.float32), tl.load(R + row)
        normed = tl.load(X + row * stride + c, c < n, other=0).to(tl.float32) * scale
        tl.store(DX + row * n + c, scale * (dy * w - normed * tl.sum(dy * w * normed) / n), c < n)
        dw += dy * normed
    tl.store(DW + program * n + c, dw, c < n)


def norm(x, w):
    rows = x.view(-1, x.shape[-1])
    y, scales = rows.new_empty(rows.shape), rows.new_empty(rows.shape[0], dtype=torch.float32)
    norm_kernel[(rows.shape[0],)](rows, w, y, scales, rows.stride(0), len(w), triton.next_power_of_2(len(w)))
    return y.view(x.shape), scales


def norm_backward(dy, x, w, scales):
    rows = x.view(-1, x.shape[-1])
    dx, partial = x.new_empty(x.shape), x.new_empty(3, len(w), dtype=torch.float32)
    sizes = rows.stride(0), rows.shape[0], len(w), triton.cdiv(rows.shape[0], 3), triton.next_power_of_2(len(w))
    norm_backward_kernel[(3,)](dy.contiguous(), rows, w, scales, dx, partial, *sizes)
    return dx, partial.sum(0).to(w.dtype)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y, scales = norm(x, w)
        ctx.save_for_backward(x, w, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        return norm_backward(dy, *ctx.saved_tensors)


@triton.jit
def turn_kernel(X, A, stride, half, sign, BLOCK: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, BLOCK)
    first, second = tl.load(X + row * stride + c, c < half), tl.load(X + row * stride + half + c, c < half)
    angle = tl.load(A + c, c < half).to(tl.float32) * sign
    tl.store(X + row * stride + c, first * tl.cos(angle) - second * tl.sin(angle), c < half)
    tl.store(X + row * stride + half + c, second * tl.cos(angle) + first * tl.sin(angle), c < half)


def turn_(x, angles, sign=1.0):
    turn_kernel[(len(x),)](x, angles, x.stride(0), len(angles), sign, triton.next_power_of_2(len(angles)))
    return x


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 128}, num_warps=2)], key=["count"])
@triton.heuristics({"IS_EVEN": lambda args: args["count"] % args["BLOCK"] == 0})
@triton.jit
def tuned_kernel(X, Y, count, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if IS_EVEN:
        tl.store(Y + at, tl.load(X + at) * 3)
    else:
        tl.store(Y + at, tl.load(X + at, at < count) * 3, at < count)


def tripled(x):
    y = torch.empty_like(x)
    tuned_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def centre_kernel(X, Y, n, BLOCK: tl.constexpr):
    at, live = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    x = tl.load(X + at, live, other=0.0)
    tl.store(Y + at, x - tl.sum(x) / n, live)


def centred(x):
    y = torch.empty_like(x)
    centre_kernel[(x.shape[0],)](x, y, x.shape[1])
    return y


@triton.jit
def halving_kernel(X, Y, n, BLOCK: tl.constexpr):
    at, live = tl.program_id(0) * n + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    x = tl.load(X + at, live, other=0.0)
    while tl.max(tl.abs(x)) > 1:
        x = x / 2
    tl.store(Y + at, x, live)


def halved(x):
    y = torch.empty_like(x)
    halving_kernel[(x.shape[0],)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def reverse_kernel(X, Y, n, BLOCK: tl.constexpr):
    start, c = tl.program_id(0) * n, tl.arange(0, BLOCK)
    tl.store(Y + start + c, tl.load(X + start + n - 1 - c, c < n), c < n)


def reversed_rows(x):
    y = torch.empty_like(x)
    reverse_kernel[(x.shape[0],)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def disguising_kernel(X, BLOCK: tl.constexpr):
    addresses = X.to(tl.int64) + 4 * tl.arange(0, BLOCK)
    tl.store(addresses.to(tl.pointer_type(tl.float32)), 2.0)


@triton.jit
def moments_kernel(X, Out, rows, n, BLOCK: tl.constexpr):
    program, c = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, second = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for row in range(program, rows, tl.num_programs(1)):
        x = tl.load(X + row * n + c, c < n, other=0.0)
        first, second = first + x, second + x * x
    tl.store(Out + program * 3 * n + c, first, c < n)
    tl.store(Out + (program * 3 + 2) * n + c, second, c < n)


def moments(x, fill, dims):
    partial = x.new_zeros(4, 3, x.shape[1]) if fill == 0 else x.new_full((4, 3, x.shape[1]), fill)
    moments_kernel[(triton.cdiv(x.shape[1], 8), 4)](x, partial, *x.shape, 8)
    return partial.sum(dims)


@triton.jit
def total_kernel(Partial, Out, count, stride, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    c, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        total += tl.load(Partial + row * stride + c[None, :], (row < count) & (c[None, :] < n), other=0.0)
    tl.store(Out + c, tl.sum(total, 0), c < n)


def moments_in_two_launches(x, first, count):
    """The squares' sums of `count` programs, from the `first` on."""
    n = x.shape[1]
    partial, out = x.new_zeros(4, 3, n), x.new_empty(n)
    moments_kernel[(triton.cdiv(n, 8), 4)](x, partial, *x.shape, 8)
    total_kernel[(triton.cdiv(n, 8),)](partial[first:, 2], out, count, 3 * n, n, 2, 8)
    return out


@triton.jit
def unpack_kernel(Packed, Y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(Packed + at, at < count)
    wrapped = tl.where(word < 100, word * word + word, word << 3)
    tl.store(Y + at, (word & 15).to(tl.float32) - (word >> 4).to(tl.float32) + wrapped.to(tl.float32), at < count)


def unpacked(packed):
    y = torch.empty_like(packed, dtype=torch.float32)
    unpack_kernel[(triton.cdiv(y.numel(), 64),)](packed, y, y.numel(), 64)
    return y


@triton.jit
def shift_kernel(X, Bias, Y, rows, n, has_bias, BLOCK: tl.constexpr):
    c = tl.arange(0, BLOCK)
    for _ in range(rows):
        x = tl.load(X + c, c < n)
        if has_bias:
            x += tl.load(Bias + c, c < n)
        tl.store(Y + c, x + 1, c < n)
        X += n
        Y += n


@triton.jit
def strided_kernel(self, Out, stride, step, n, BLOCK: tl.constexpr):
    row, c = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(Out + row * n + c, tl.load(self + row * stride + c * step, c < n) * 2, c < n)


def doubled(x):
    y = torch.empty(x.shape, device=x.device)
    strided_kernel[(x.shape[0],)](x, y, *x.stride(), x.shape[1], 16)
    return y
