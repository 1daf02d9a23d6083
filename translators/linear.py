"""A linear layer and its activation as one kernel. The backward is matrix products, which are best left to cuBLAS.

Both families take float16 and bfloat16, with K and N multiples of 8, and no size above 64. `linear_relu` also takes
K up to 768 with at least 2**25 outputs. Elsewhere cuBLAS is faster.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from thunder_ext import Decline

from .activations import APPROXIMATIONS, gelu, gelu_formula
from .common import Sampler, Samples, need, one_of, shaped
from .family import Family
from .formula import Expr, formula

__all__ = ["linear_gelu", "linear_relu"]

# When to use nvFuser's matmul: it runs on tensor cores, and loads rows 16 bytes at a time.
DTYPES = (torch.float16, torch.bfloat16)
ALIGNMENT = 8
# Its product is slower than cuBLAS's. The pass that fusing saves makes up for that only with a short K and very many
# outputs, and never with GELU's arithmetic. A product that fits one tile gains the host a launch.
MAX_DEPTH, MIN_OUTPUTS, TILE = 768, 2**25, 64


def _is_one_tile(x: Tensor, weight: Tensor) -> bool:
    return max(x.numel() // x.shape[-1], *weight.shape) <= TILE


def _check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool | Decline:
    return (
        need(x.dtype in DTYPES, f"`x` is {x.dtype}, and nvFuser's matmul is only used for float16 and bfloat16")
        and need(
            all(other is None or other.dtype == x.dtype for other in (weight, bias)),
            f"`weight` and `bias` are not both {x.dtype}, as `x` is",
        )
        and need(
            x.ndim >= 2 and weight.ndim == 2 and weight.shape[1] == x.shape[-1],
            f"`x` and `weight` have shapes {list(x.shape)} and {list(weight.shape)}, not (M..., K) and (N, K)",
        )
        and shaped(weight.shape[:1], bias=bias)
        and need(x.numel() > 0 and weight.numel() > 0, "the product is empty")
        and need(
            all(size % ALIGNMENT == 0 for size in weight.shape),
            f"`weight` has shape {list(weight.shape)}, and nvFuser's matmul is only used for multiples of {ALIGNMENT}",
        )
    )


def _linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    # Tensor cores take the operands as they are stored, without the usual upcast.
    operands = [operand.stored for operand in (x, weight, bias) if operand is not None]
    return Expr(x.fd, x.fd.ops.linear(*operands), (*x.shape[:-1], weight.shape[0]), x.dtype)


def linear_relu_formula(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    return _linear(x, weight, bias).maximum(0.0)


def _linear_relu(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias).relu()


def _check_linear_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool | Decline:
    return _check_linear(x, weight, bias) and need(
        _is_one_tile(x, weight) or (x.shape[-1] <= MAX_DEPTH and x.numel() // x.shape[-1] * len(weight) >= MIN_OUTPUTS),
        f"cuBLAS is faster, unless K is at most {MAX_DEPTH} and there are {MIN_OUTPUTS} outputs or more",
    )


def _linear_relu_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new.extreme(5, 16), "weight": new(24, 16), "bias": new(24)}
    yield {"x": new(2, 3, 40), "weight": new(8, 40, scale=0.2)}


linear_relu = Family(
    "linear_relu", formula(linear_relu_formula), _linear_relu, _check_linear_relu, samples=_linear_relu_samples
)


def linear_gelu_formula(x: Expr, weight: Expr, bias: Expr | None, approximate: str) -> Expr:
    return gelu_formula(_linear(x, weight, bias), approximate)


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    return gelu.reference(functional.linear(x, weight, bias), approximate)


def _check_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, approximate: str) -> bool | Decline:
    return (
        _check_linear(x, weight, bias)
        and one_of(APPROXIMATIONS, approximate=approximate)
        and need(_is_one_tile(x, weight), f"cuBLAS and a GELU kernel are faster, unless no size is above {TILE}")
    )


def _linear_gelu_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    for sample, approximate in zip(_linear_relu_samples(dtype, device), APPROXIMATIONS):
        yield {**sample, "approximate": approximate}


linear_gelu = Family(
    "linear_gelu", formula(linear_gelu_formula), _linear_gelu, _check_linear_gelu, samples=_linear_gelu_samples
)
