"""The workloads. Each is a function of `use`, which says how an op is run, and returns the chain itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import ops
from .ops import Op

Use = Callable[[Op], Callable[..., Any]]


@dataclass(frozen=True)
class Indices:
    """An input of class indices below `limit`."""

    count: int
    limit: int


@dataclass(frozen=True)
class Chain:
    build: Callable[[Use], Callable[..., Any]]
    # From the number of tokens and the hidden size to each input's shape.
    shapes: Callable[[int, int], list[tuple[int, ...] | Indices]]
    # The inputs that get a gradient. A chain that quantizes has none.
    trained: tuple[int, ...]

    def inputs(self, tokens: int, hidden: int, dtype: torch.dtype, device: str) -> list[torch.Tensor]:
        return [
            torch.randint(shape.limit, (shape.count,), device=device)
            if isinstance(shape, Indices)
            else torch.randn(shape, dtype=dtype, device=device)
            for shape in self.shapes(tokens, hidden)
        ]


CHAINS: dict[str, Chain] = {}


def chain(
    shapes: Callable[[int, int], list[Any]], trained: tuple[int, ...] = ()
) -> Callable[[Callable[[Use], Any]], None]:
    def add(build: Callable[[Use], Any]) -> None:
        CHAINS[build.__name__] = Chain(build, shapes, trained)

    return add


def _mlp_width(hidden: int) -> int:
    """Llama-3's ratio, in whole groups of 128."""
    return -(-hidden * 7 // 256) * 128


@chain(lambda t, h: [(t, h), (t, h), (h,)], trained=(0, 1, 2))
def add_rms(use: Use) -> Any:
    norm = use(ops.rms_norm)

    def run(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        return norm(h, weight), h

    return run


@chain(lambda t, h: [(t, h), (t, h), (h,)])
def add_rms_quant(use: Use) -> Any:
    norm, quantize = use(ops.rms_norm), use(ops.fp8_per_token)

    def run(x: Any, residual: Any, weight: Any) -> Any:
        h = x + residual
        quantized, scale = quantize(norm(h, weight))
        return quantized, scale, h

    return run


@chain(lambda t, h: [(t, 2 * _mlp_width(h))])
def silu_mul_quant(use: Use) -> Any:
    activate, quantize = use(ops.silu_and_mul), use(ops.fp8_per_token)
    return lambda x: quantize(activate(x))


@chain(lambda t, h: [(t, 2 * _mlp_width(h))])
def silu_mul_gquant(use: Use) -> Any:
    activate, quantize = use(ops.silu_and_mul), use(ops.fp8_per_group)
    return lambda x: quantize(activate(x))


@chain(lambda t, h: [(t, 2 * h), (t, 2 * h), (2 * h,), (2 * h,)], trained=(0, 1, 2, 3))
def bias_swiglu(use: Use) -> Any:
    activate = use(ops.swiglu)
    return lambda gate, up, gate_bias, up_bias: activate(gate + gate_bias, up + up_bias)


@chain(lambda t, h: [(t, -(-h // 128), 128), (128,), (t, 1, 128), (t, 1, 128)], trained=(0, 1))
def qknorm_rope(use: Use) -> Any:
    norm, rotate = use(ops.rms_norm), use(ops.rope)
    return lambda q, weight, cos, sin: rotate(norm(q, weight), cos, sin)


@chain(lambda t, h: [(t, 2 * h), (2 * h,)], trained=(0, 1))
def bias_gelu(use: Use) -> Any:
    activate = use(ops.gelu_tanh)
    return lambda x, bias: activate(x + bias)


@chain(lambda t, h: [(4, t // 4, h * 3 // 4), *[(h * 3 // 4,)] * 2, *[(4, 1, h * 3 // 4)] * 2], trained=(0, 1, 2, 3, 4))
def adaln(use: Use) -> Any:
    norm = use(ops.layer_norm)
    return lambda x, weight, bias, scale, shift: norm(x, weight, bias) * (1 + scale) + shift


@chain(lambda t, h: [(-(-t // 512), h // 2, h // 2), (h // 2, h // 2)], trained=(0,))
def mask_softmax(use: Use) -> Any:
    softmax = use(ops.softmax)
    return lambda x, mask: softmax(x * 0.125 + mask)


@chain(lambda t, h: [(t // 4, 8 * h), Indices(t // 4, 8 * h)], trained=(0,))
def softcap_xent(use: Use) -> Any:
    loss = use(ops.cross_entropy)
    return lambda logits, target: loss(torch.tanh(logits / 30.0) * 30.0, target)


@chain(lambda t, h: [(t, 3 * (h // 2)), (3 * (h // 2),), (t, h // 2)], trained=(0, 1, 2))
def lltm_cell(use: Use) -> Any:
    gates = use(ops.lltm_gates)
    return lambda x, bias, cell: gates(x + bias, cell)
