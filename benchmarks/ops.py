"""The custom ops of the chains: each as plain PyTorch, with the family that translates it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from thunder_ext import translators

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0


@dataclass(frozen=True)
class Op:
    formula: Callable[..., Any]
    family: translators.Family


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
