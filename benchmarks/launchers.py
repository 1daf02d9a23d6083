"""The chains' ops as a user of Triton has them: Functions and plain launchers, with no reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from . import kernels

_BLOCK = 1024


def _row_block(n: int) -> dict[str, int]:
    block = triton.next_power_of_2(n)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _rows(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _floats(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


class Norm(torch.autograd.Function):
    """A layer norm, or with no bias an RMS norm."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        x, n, ctx.centres = x.contiguous(), x.shape[-1], bias is not None
        y, mean, scale = torch.empty_like(x), _floats(x, _rows(x)), _floats(x, _rows(x))
        kernels.norm[(_rows(x),)](x, weight, bias, y, mean, scale, n, eps, ctx.centres, **_row_block(n))
        ctx.save_for_backward(x, weight, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, n = ctx.saved_tensors[0], dy.shape[-1]
        each = max(2, triton.cdiv(_rows(x), 1024))
        programs = triton.cdiv(_rows(x), each)
        dx, dw, db = torch.empty_like(x), _floats(x, programs, n), _floats(x, programs, n)
        sizes = _rows(x), n, each, ctx.centres
        kernels.norm_backward[(programs,)](dy.contiguous(), *ctx.saved_tensors, dx, dw, db, *sizes, **_row_block(n))
        return dx, dw.sum(0).to(x.dtype), db.sum(0).to(x.dtype) if ctx.centres else None, None


def quantize(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    quantized, scale = torch.empty_like(x, dtype=torch.float8_e4m3fn), _floats(x, *x.shape[:-1], x.shape[-1] // group)
    kernels.quantize[(scale.numel(),)](x, quantized, scale, group, **_row_block(group))
    return quantized, scale


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """For two matrices with equal strides."""
    y, (rows, n) = gate.new_empty(gate.shape), gate.shape
    kernels.swiglu[(rows, triton.cdiv(n, _BLOCK))](gate, up, y, gate.stride(0), n, _BLOCK)
    return y


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        grads = tuple(map(torch.empty_like, ctx.saved_tensors))
        grid = (triton.cdiv(dy.numel(), _BLOCK),)
        kernels.swiglu_backward[grid](dy.contiguous(), *ctx.saved_tensors, *grads, dy.numel(), _BLOCK)
        return grads


def _gelu(x: Tensor, dy: Tensor | None) -> Tensor:
    y = torch.empty_like(x)
    kernels.gelu[(triton.cdiv(x.numel(), _BLOCK),)](x, dy, y, x.numel(), dy is not None, _BLOCK)
    return y


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x := x.contiguous())
        return _gelu(x, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return _gelu(*ctx.saved_tensors, dy.contiguous())


def _rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    y, (tokens, heads, width) = x.new_empty(x.shape), x.shape
    kernels.rope[(tokens,)](x.contiguous(), cos, sin, y, heads, width // 2, backward, triton.next_power_of_2(heads))
    return y


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rope(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _rope(dy, *ctx.saved_tensors, True), None, None


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := x.new_empty(x.shape))
        kernels.softmax[(_rows(x),)](x.contiguous(), y, x.shape[-1], **_row_block(x.shape[-1]))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        dx, n = dy.new_empty(dy.shape), dy.shape[-1]
        kernels.softmax_backward[(_rows(dy),)](dy.contiguous(), *ctx.saved_tensors, dx, n, **_row_block(n))
        return dx


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        logits, (rows, n) = logits.contiguous(), logits.shape
        loss, lse = _floats(logits, rows), _floats(logits, rows)
        kernels.cross_entropy[(rows,)](logits, target, loss, lse, n, 4 * _BLOCK, num_warps=8)
        ctx.save_for_backward(logits, target, lse)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None]:
        dx = torch.empty_like(ctx.saved_tensors[0])
        grid = dx.shape[0], triton.cdiv(dx.shape[1], _BLOCK)
        kernels.cross_entropy_backward[grid](dloss.contiguous(), *ctx.saved_tensors, dx, dx.shape[1], _BLOCK)
        return dx, None


class Lltm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(gates := gates.contiguous(), cell := cell.contiguous())
        results, (rows, n) = (torch.empty_like(cell), torch.empty_like(cell)), cell.shape
        kernels.lltm[(rows, triton.cdiv(n, _BLOCK))](gates, cell, *results, None, None, n, False, _BLOCK)
        return results

    @staticmethod
    def backward(ctx: Any, dh: Tensor, dcell: Tensor) -> tuple[Tensor, ...]:
        grads, (rows, n) = tuple(map(torch.empty_like, ctx.saved_tensors)), dh.shape
        given = *ctx.saved_tensors, dh.contiguous(), dcell.contiguous()
        kernels.lltm[(rows, triton.cdiv(n, _BLOCK))](*given, *grads, n, True, _BLOCK)
        return grads


# By the name of the op's formula.
LAUNCHERS: dict[str, Callable[..., Any]] = {
    "rms_norm": lambda x, weight: Norm.apply(x, weight, None, 1e-6),
    "layer_norm": lambda x, weight, bias: Norm.apply(x, weight, bias, 1e-5),
    "fp8_per_token": lambda x: quantize(x, x.shape[-1]),
    "fp8_per_group": lambda x: quantize(x, 128),
    "swiglu": lambda gate, up: SwiGLU.apply(gate, up),
    "silu_and_mul": lambda x: swiglu(*x.chunk(2, -1)),
    "gelu_tanh": lambda x: Gelu.apply(x),
    "rope": lambda x, cos, sin: Rope.apply(x, cos, sin),
    "softmax": lambda x: Softmax.apply(x),
    "cross_entropy": lambda logits, target: CrossEntropy.apply(logits, target),
    "lltm_gates": lambda gates, cell: Lltm.apply(gates, cell),
}
