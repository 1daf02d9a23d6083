"""RMSNorm and LayerNorm, over the last dimension.

A weight or bias is a vector of `x`'s width, and a scale or shift broadcasts to `x`. `eps` cannot be None.
`add_rms_norm` takes a residual of `x`'s shape and dtype, and rounds the sum to that dtype before it is normed.
"""

from __future__ import annotations

import torch
from torch import Tensor

from thunder_ext import Decline

from .common import (
    Gradients,
    Sampler,
    Samples,
    Tensors,
    Value,
    broadcast_to,
    floats,
    has_rows,
    need,
    numbers,
    plus,
    rounded,
    shaped,
    wide,
)
from .family import Family
from .formula import formula

__all__ = ["adaptive_layer_norm", "add_rms_norm", "gemma_rms_norm", "layer_norm", "rms_norm"]


def _normalize(h: Value, eps: float) -> tuple[Value, Value]:
    """`h` over its root mean square, and the factor that does that."""
    factor = (h.square().mean(-1, keepdim=True) + eps).rsqrt()
    return h * factor, factor


def _gain(weight: Value, offset: float) -> Value:
    return wide(weight) + offset if offset else wide(weight)


def rms_norm_formula(x: Value, weight: Value | None, eps: float, offset: float, round_before_weight: bool) -> Value:
    normed, _ = _normalize(wide(x), eps)
    if weight is None:
        return normed
    return (rounded(normed, x.dtype) if round_before_weight else normed) * _gain(weight, offset)


def _rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0, round_before_weight: bool = False
) -> Tensor:
    return rms_norm_formula(x, weight, eps, offset, round_before_weight).to(x.dtype)


def _check_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, round_before_weight: bool
) -> bool | Decline:
    # A weight of more dimensions would broadcast, but it usually means a norm over all of them.
    return (
        floats(x=x, weight=weight)
        and has_rows(x=x)
        and shaped(x.shape[-1:], weight=weight)
        and numbers(eps=eps, offset=offset)
    )


def _rms_norm_backward(
    grads: Tensors,
    outputs: Tensors,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_before_weight: bool,
) -> Gradients:
    grad = wide(grads[0])
    normed, factor = _normalize(wide(x), eps)
    inner = grad if weight is None else grad * _gain(weight, offset)
    return {
        "x": (inner - normed * (inner * normed).mean(-1, keepdim=True)) * factor,
        "weight": grad * (rounded(normed, x.dtype) if round_before_weight else normed),
    }


def _rms_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new(2, 3, 33, scale=300), "weight": new(33)}
    yield {"x": new(5, 64), "weight": new(64), "eps": 1e-2, "offset": 1.0, "round_before_weight": True}
    yield {"x": new.extreme(5, 7)}


rms_norm = Family(
    "rms_norm", formula(rms_norm_formula), _rms_norm, _check_rms_norm, _rms_norm_backward, _rms_norm_samples
)
gemma_rms_norm = rms_norm.fix(offset=1.0)


def add_rms_norm_formula(
    x: Value, residual: Value, weight: Value | None, eps: float, offset: float, round_before_weight: bool
) -> tuple[Value, Value]:
    total = (x + residual).to(x.dtype)
    return rms_norm_formula(total, weight, eps, offset, round_before_weight), total


def _add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, total = add_rms_norm_formula(x, residual, weight, eps, offset, round_before_weight)
    return normed.to(x.dtype), total


def _check_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, round_before_weight: bool
) -> bool | Decline:
    return (
        _check_rms_norm(x, weight, eps, offset, round_before_weight)
        and shaped(x.shape, residual=residual)
        and need(residual.dtype == x.dtype, f"`residual` is {residual.dtype}, and the sum is rounded to {x.dtype}")
    )


def _add_rms_norm_backward(
    grads: Tensors,
    outputs: Tensors,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    round_before_weight: bool,
) -> Gradients:
    found = _rms_norm_backward(grads, outputs, outputs[1], weight, eps, offset, round_before_weight)
    total = plus(grads[1], found["x"])
    return {"x": total, "residual": total, "weight": found["weight"]}


def _add_rms_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    for sample in _rms_norm_samples(dtype, device):
        yield {**sample, "residual": new(*sample["x"].shape).flip(-1)}


add_rms_norm = Family(
    "add_rms_norm",
    formula(add_rms_norm_formula),
    _add_rms_norm,
    _check_add_rms_norm,
    _add_rms_norm_backward,
    _add_rms_norm_samples,
)


def _standardize(x: Value, eps: float) -> tuple[Value, Value]:
    # Two passes: the mean of the squares less the square of the mean cancels when the mean is large.
    h = wide(x)
    return _normalize(h - h.mean(-1, keepdim=True), eps)


def layer_norm_formula(x: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    normed, _ = _standardize(x, eps)
    return plus(normed if weight is None else normed * weight, bias)


def _layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return layer_norm_formula(x, weight, bias, eps).to(x.dtype)


def _check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> bool | Decline:
    return (
        floats(x=x, weight=weight, bias=bias)
        and has_rows(x=x)
        and shaped(x.shape[-1:], weight=weight, bias=bias)
        and numbers(eps=eps)
    )


def _standardized_backward(grad: Tensor, normed: Tensor, factor: Tensor, weight: Tensor | None) -> Gradients:
    inner = grad if weight is None else grad * weight
    centered = inner - inner.mean(-1, keepdim=True)
    return {
        "x": (centered - normed * (inner * normed).mean(-1, keepdim=True)) * factor,
        "weight": grad * normed,
        "bias": grad,
    }


def _layer_norm_backward(
    grads: Tensors, outputs: Tensors, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Gradients:
    return _standardized_backward(wide(grads[0]), *_standardize(x, eps), weight)


def _layer_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new(2, 3, 33) + 8, "weight": new(33), "bias": new(33), "eps": 1e-2}
    yield {"x": new.extreme(5, 7)}


layer_norm = Family(
    "layer_norm", formula(layer_norm_formula), _layer_norm, _check_layer_norm, _layer_norm_backward, _layer_norm_samples
)


def adaptive_layer_norm_formula(
    x: Value, scale: Value, shift: Value, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    return layer_norm_formula(x, weight, bias, eps) * (wide(scale) + 1.0) + shift


def _adaptive_layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return adaptive_layer_norm_formula(x, scale, shift, weight, bias, eps).to(x.dtype)


def _check_adaptive_layer_norm(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> bool | Decline:
    return (
        _check_layer_norm(x, weight, bias, eps)
        and floats(scale=scale, shift=shift)
        and broadcast_to(x.shape, scale=scale, shift=shift)
    )


def _adaptive_layer_norm_backward(
    grads: Tensors,
    outputs: Tensors,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Gradients:
    grad = wide(grads[0])
    normed, factor = _standardize(x, eps)
    found = _standardized_backward(grad * (wide(scale) + 1.0), normed, factor, weight)
    return {**found, "scale": grad * plus(normed if weight is None else normed * weight, bias), "shift": grad}


def _adaptive_layer_norm_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    modulation = {"scale": new(2, 1, 33), "shift": new(2, 1, 33)}
    yield {"x": new(2, 3, 33) + 8, **modulation, "weight": new(33), "bias": new(33), "eps": 1e-2}
    yield {"x": new.extreme(5, 7), "scale": new(5, 7), "shift": new(7)}


adaptive_layer_norm = Family(
    "adaptive_layer_norm",
    formula(adaptive_layer_norm_formula),
    _adaptive_layer_norm,
    _check_adaptive_layer_norm,
    _adaptive_layer_norm_backward,
    _adaptive_layer_norm_samples,
)
