"""RMSNorm and SwiGLU as custom ops, the way a model's author writes them: Triton on a GPU, torch on a CPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


@triton.jit
def rms_norm_kernel(x, weight, out, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    start = tl.program_id(0).to(tl.int64) * width
    row = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + start + columns, row * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def swiglu_kernel(gate, up, out, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    g = tl.load(gate + offsets, inside).to(tl.float32)
    tl.store(out + offsets, g * tl.sigmoid(g) * tl.load(up + offsets, inside).to(tl.float32), inside)


@torch.library.custom_op("demo::rms_norm", mutates_args=(), device_types="cpu")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype).contiguous()


@rms_norm.register_kernel("cuda")
def _(x, weight, eps):
    out, width = x.new_empty(x.shape), x.shape[-1]
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 4), 16)
    rms_norm_kernel[(x.numel() // width,)](x.contiguous(), weight.contiguous(), out, width, eps, block, num_warps=warps)
    return out


@torch.library.custom_op("demo::swiglu", mutates_args=(), device_types="cpu")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up.float()).to(gate.dtype).contiguous()


@swiglu.register_kernel("cuda")
def _(gate, up):
    out = gate.new_empty(gate.shape)
    swiglu_kernel[(triton.cdiv(out.numel(), 1024),)](gate.contiguous(), up.contiguous(), out, out.numel(), 1024)
    return out


def rms_norm_setup_context(ctx, inputs, output):
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def rms_norm_backward(ctx, grad):
    x, weight = (saved.float() for saved in ctx.saved_tensors)
    scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    normed, weighted = x * scale, grad * weight
    grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return grad_x, (grad * normed).reshape(-1, x.shape[-1]).sum(0), None


def swiglu_backward(ctx, grad):
    gate, up = (saved.float() for saved in ctx.saved_tensors)
    sigmoid = gate.sigmoid()
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
swiglu.register_fake(lambda gate, up: gate.new_empty(gate.shape))
rms_norm.register_autograd(rms_norm_backward, setup_context=rms_norm_setup_context)
swiglu.register_autograd(swiglu_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
