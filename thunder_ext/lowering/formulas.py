"""Torch functions that a reference may call although Thunder or nvFuser lacks them, written with those they have.

Each takes torch's own arguments, which torch has already accepted, and gives None for a form that it does not cover.
It may return a wider dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from typing_extensions import Unpack

Dims = int | Sequence[int] | None
Computed = Tensor | tuple[Tensor, ...] | None


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _listed(dims: Dims, x: Tensor) -> list[int]:
    return [each % x.ndim for each in ([dims] if isinstance(dims, int) else dims or range(x.ndim))]


def _positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, in a shape that broadcasts."""
    return torch.arange(x.shape[dim], device=x.device)[(..., *[None] * (x.ndim - 1 - dim % x.ndim))]


def _part(x: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return x[(*[slice(None)] * dim, slice(start, stop))]


def _root(x: Tensor, degree: float = 2) -> Tensor:
    """As in torch, its gradient at zero is zero."""
    safe = torch.where(x == 0, 1.0, x)
    return torch.where(x == 0, 0.0, safe.sqrt() if degree == 2 else safe ** (1 / degree))


def _moments(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = correction if correction is not None else int(unbiased is not False)
    x, dims = _wide(input), _listed(dim, input)
    count = math.prod(x.shape[each] for each in dims)
    mean = x.sum(dims, keepdim=True) / count
    squares, freedom = (x - mean).square().sum(dims, keepdim=keepdim), count - correction
    return squares / freedom if freedom > 0 else squares * math.inf, mean.reshape(squares.shape)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(*args, **kwargs)
    return _root(variance), mean


def _index_of(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def index(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        x, along = (input.flatten(), 0) if dim is None else (input, dim)
        # The first of equal ones wins, and a NaN beats every number.
        is_hit = (x == extreme(x, along, keepdim=True)) | (x != x)
        found = torch.where(is_hit, _positions(x, along), x.shape[along]).amin(along, keepdim=keepdim)
        return found.reshape([1] * input.ndim) if dim is None and keepdim else found

    return index


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    size, dims = _wide(x.to(dtype or x.dtype)).abs(), _listed(dim, x)
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(size, dims, keepdim=keepdim)
    if ord in (0, 1):
        return (size if ord else (size != 0).to(size.dtype)).sum(dims, keepdim=keepdim)
    if ord < 0:
        return (size**ord).sum(dims, keepdim=keepdim) ** (1 / ord)
    return _root((size * size if ord == 2 else size**ord).sum(dims, keepdim=keepdim), ord)


def _norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: None = None,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if p == "nuc":
        return None
    # The only other name that torch takes is "fro".
    return _vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


def _roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    if not isinstance(dims, int) and not dims:
        return _roll(input.flatten(), shifts, 0).reshape(input.shape)
    for shift, dim in zip(shifts if isinstance(shifts, Sequence) else [shifts], _listed(dims, input)):
        size = input.shape[dim]
        if moved := shift % size:
            input = torch.cat([_part(input, dim, size - moved, size), _part(input, dim, 0, size - moved)], dim)
    return input.clone()


def _gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor | None:
    if sparse_grad or index.ndim != input.ndim:
        return None
    for other, size in enumerate(index.shape):
        if other != dim % input.ndim and size != input.shape[other]:
            input = _part(input, other, 0, size)
    return torch.take_along_dim(input, index.long(), dim % input.ndim)


def _logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = _wide(input)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


def _reduced(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if reduction == "none":
        return losses
    total = losses.sum() if losses.ndim else losses
    if reduction == "sum":
        return total
    if total_weight is None:
        return total / losses.numel()
    return total / (total_weight.sum() if total_weight.ndim else total_weight)


def _loss(formula: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Torch passes a loss all of its options by name. Two old ones override `reduction`."""

    def loss(
        input: Tensor,
        target: Tensor,
        *,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **options: object,
    ) -> Tensor | None:
        if reduce is False:
            options["reduction"] = "none"
        elif size_average is not None or reduce is not None:
            options["reduction"] = "sum" if size_average is False else "mean"
        return formula(_wide(input), _wide(target) if target.is_floating_point() else target, **options)

    return loss


def _of_distance(formula: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    def loss(
        x: Tensor, target: Tensor, reduction: str = "mean", weight: Tensor | None = None, **options: float
    ) -> Tensor | None:
        return None if weight is not None else _reduced(formula((x - target).abs(), **options), reduction)

    return _loss(loss)


def _huber(distance: Tensor, delta: float = 1.0) -> Tensor:
    return torch.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))


def _kl_div(x: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False) -> Tensor:
    if log_target:
        losses = target.exp() * (target - x)
    else:
        losses = target * torch.where(target == 0, 1.0, target).log() - target * x
    return _reduced(losses, "sum") / x.shape[0] if reduction == "batchmean" else _reduced(losses, reduction)


def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean") -> Tensor:
    losses = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean", pos_weight: Tensor | None = None
) -> Tensor:
    # Unlike `abs` and `clamp`, this has the right gradient at zero.
    size = torch.where(x < 0, -x, x)
    surprise = (-size).exp().log1p() + torch.where(x < 0, size, 0.0)
    losses = (1 - target) * x + (surprise if pos_weight is None else surprise * ((pos_weight - 1) * target + 1))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    dim = min(1, x.ndim - 1)
    weights = None if weight is None else _wide(weight)[(..., *[None] * (x.ndim - 1 - dim))]
    x = x if weights is None else x * weights
    if target.is_floating_point():
        return _reduced(-(x * (target * (1 - label_smoothing) + label_smoothing / x.shape[dim])).sum(dim), reduction)
    # A gather beside the reductions of a softmax would split the kernel.
    counts, is_hit = target != ignore_index, _positions(x, dim) == target.unsqueeze(dim)
    losses = -torch.where(is_hit, x, 0.0).sum(dim)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - x.sum(dim) * (label_smoothing / x.shape[dim])
    shares = counts.to(x.dtype) if weights is None else torch.where(is_hit, weights, 0.0).sum(dim) * counts
    return _reduced(torch.where(counts, losses, 0.0), reduction, shares)


class _LossOptions(TypedDict, total=False):
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float


def _cross_entropy(x: Tensor, target: Tensor, **options: Unpack[_LossOptions]) -> Tensor:
    return _nll_loss(x.log_softmax(min(1, x.ndim - 1)), target, **options)


_METHODS: dict[str, Callable[..., Computed]] = {
    "var": lambda *args, **kwargs: _moments(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "argmax": _index_of(torch.amax),
    "argmin": _index_of(torch.amin),
    "norm": _norm,
    "roll": _roll,
    "gather": _gather,
    "logit": _logit,
}
_FORMULAS: dict[Callable[..., object], Callable[..., Computed]] = {
    **{getattr(home, name): formula for name, formula in _METHODS.items() for home in (torch, Tensor)},
    torch.var_mean: _moments,
    torch.std_mean: _std_mean,
    torch.linalg.vector_norm: _vector_norm,
    torch.special.logit: _logit,
    functional.mse_loss: _of_distance(torch.square),
    functional.l1_loss: _of_distance(lambda distance: distance),
    functional.huber_loss: _of_distance(_huber),
    functional.smooth_l1_loss: _of_distance(lambda size, beta=1.0: _huber(size, beta) / beta if beta else size),
    functional.kl_div: _loss(_kl_div),
    functional.binary_cross_entropy: _loss(_binary_cross_entropy),
    functional.binary_cross_entropy_with_logits: _loss(_with_logits),
    functional.nll_loss: _loss(_nll_loss),
    functional.cross_entropy: _loss(_cross_entropy),
}


def formula_for(
    func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> Callable[..., Computed] | None:
    """None also for the arguments at which no formula is sure to agree with torch."""
    if (formula := _FORMULAS.get(func)) is None or kwargs.get("out") is not None:
        return None
    # Thunder has the usual form of these, and nvFuser computes it in one pass.
    if func in (torch.var, Tensor.var, torch.var_mean) and _is_usual_variance(args, kwargs):
        return None
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    is_odd = not given[0].ndim or any(x.is_complex() or x.numel() == 0 for x in given)
    return None if is_odd or {"axis", "keepdims"} & kwargs.keys() else formula


def _is_usual_variance(args: Sequence[object], kwargs: dict[str, object]) -> bool:
    correction = kwargs.get("correction", 1)
    has_old_form = "unbiased" in kwargs or not args or any(isinstance(x, bool) for x in args)
    return not has_old_form and type(correction) is int and correction >= 0
