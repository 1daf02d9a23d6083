"""The custom ops of the chains: each as plain PyTorch, with the family that translates it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import thunder_ext
from thunder_ext import translators

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
# Each op, size and way is another compilation of the same few functions.
torch._dynamo.config.recompile_limit = 256


@dataclass(frozen=True)
class Op:
    formula: Callable[..., Any]
    family: translators.Family


def _kernel(fn: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(fn, dynamic=False, fullgraph=True) if torch.cuda.is_available() else fn


@functools.cache
def custom_op(op: Op) -> Any:
    """The op as a user has it: compiled kernels for the forward and the backward, behind the dispatcher."""
    name = f"benchmark::{op.formula.__name__}"

    def gradients(inputs: list[Tensor], grads: list[Tensor], needed: list[bool]) -> list[Tensor]:
        def of_needed(*given: Tensor) -> list[Tensor]:
            rest = iter(given)
            result = op.formula(*(next(rest) if need else tensor for tensor, need in zip(inputs, needed)))
            return [*result] if isinstance(result, tuple) else [result]

        _, pull_back = torch.func.vjp(of_needed, *(tensor for tensor, need in zip(inputs, needed) if need))
        # Autograd's own thread for the GPU is the one that waits for this trace.
        with torch.autograd.set_multithreading_enabled(False):
            return [grad.contiguous() for grad in pull_back(grads)]

    def traced(inputs: list[Tensor], grads: list[Tensor], needed: list[bool]) -> Callable[..., Any]:
        """Autograd is switched off inside an op, so the gradient is traced to plain operations beforehand."""
        key = (*needed, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in (*inputs, *grads)))
        if key not in backward_kernels:
            trace = make_fx(lambda inputs, grads: gradients(inputs, grads, needed), tracing_mode="fake")
            with ThreadPoolExecutor(1) as clean_thread:
                graph = clean_thread.submit(trace, [tensor.detach() for tensor in inputs], grads).result()
            backward_kernels[key] = _kernel(graph)
        return backward_kernels[key]

    forward_kernel, backward_kernels = _kernel(op.formula), {}
    schema = torch.library.infer_schema(op.formula, mutates_args=())
    forward = torch.library.custom_op(name, lambda *args: forward_kernel(*args), mutates_args=(), schema=schema)
    forward.register_fake(op.formula)

    @torch.library.custom_op(f"{name}_grad", mutates_args=())
    def backward(inputs: list[Tensor], grads: list[Tensor], needed: list[bool]) -> list[Tensor]:
        return traced(inputs, grads, needed)(inputs, grads)

    backward.register_fake(lambda inputs, _, needed: [x.new_empty(x.shape) for x, need in zip(inputs, needed) if need])

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = iter(backward([*ctx.saved_tensors], [*grads], [*ctx.needs_input_grad]))
        return tuple(next(found) if need else None for need in ctx.needs_input_grad)

    forward.register_autograd(differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return forward


def registered(op: Op, backward: str = "original") -> Any:
    """The custom op, registered anew with its family."""
    thunder_ext.unregister(custom_op(op))
    thunder_ext.register(custom_op(op), op.family, backward=backward)
    return custom_op(op)


def translated_by(family: translators.Family) -> Callable[[Callable[..., Any]], Op]:
    return lambda formula: Op(formula, family)


@translated_by(translators.rms_norm)
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    return (h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight.float()).to(x.dtype)


@translated_by(translators.layer_norm)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


@translated_by(translators.quantize_per_token)
def fp8_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


@translated_by(translators.quantize_per_group)
def fp8_per_group(x: Tensor) -> tuple[Tensor, Tensor]:
    quantized, scale = fp8_per_token.formula(x.unflatten(-1, (-1, 128)))
    return quantized.flatten(-2), scale.squeeze(-1)


@translated_by(translators.swiglu)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up.float()).to(gate.dtype)


@translated_by(translators.packed_swiglu)
def silu_and_mul(x: Tensor) -> Tensor:
    return swiglu.formula(*x.chunk(2, -1))


@translated_by(translators.gelu_tanh)
def gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x.float(), approximate="tanh").to(x.dtype)


@translated_by(translators.rope)
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return (x.float() * cos.float() + torch.cat([-second, first], -1) * sin.float()).to(x.dtype)


@translated_by(translators.softmax)
def softmax(x: Tensor) -> Tensor:
    return x.float().softmax(-1).to(x.dtype)


@translated_by(translators.cross_entropy.fix(reduction="none"))
def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), target, reduction="none")


@translated_by(translators.lltm_gates)
def lltm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    entry, exit_, candidate = gates.float().chunk(3, -1)
    new_cell = cell.float() + functional.elu(candidate) * entry.sigmoid()
    return (new_cell.tanh() * exit_.sigmoid()).to(gates.dtype), new_cell.to(gates.dtype)
