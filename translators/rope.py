"""Rotary position embeddings.

The first `rotary_dim` elements of a head turn in pairs: (i, i + rotary_dim / 2), or (2i, 2i + 1) if `interleaved`.
`rotary_dim=None` is the whole head, whatever the width of `cos` and `sin`. They hold one entry per rotated element,
in the elements' order, or one per pair. A rope on part of a head may not share the kernel of a norm before it.

`cached_rope` takes an `x` of shape (*positions.shape, heads, head_size), and a cache of shape (max_positions,
rotary_dim) with the cosines first. A kernel cannot raise, so positions are not checked against that range. The cache's
gradient costs tokens × max_positions × rotary_dim operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable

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
    indices,
    need,
    shaped,
    side_by_side,
    sum_to,
    wide,
)
from .family import Family
from .formula import Expr, cat, formula, iota, where

__all__ = ["cached_rope", "look_up", "rope", "rotate", "rotate_gradients", "rotate_reference"]


def _pairs(x: Value, width: int, interleaved: bool) -> Value:
    """The last dimension as (2, width / 2), or (width / 2, 2) if interleaved. With an entry per pair, 2 is 1."""
    if x.shape[-1] != width:
        return x.unsqueeze(-1 if interleaved else -2)
    return x.reshape([*x.shape[:-1], *((width // 2, 2) if interleaved else (2, width // 2))])


def rotate(x: Expr, cos: Expr, sin: Expr, interleaved: bool = False, rotary_dim: int | None = None) -> Expr:
    """The rotation as a formula. A whole head needs no `cat`, so it can share a kernel with a norm before it."""
    width, dim = x.shape[-1] if rotary_dim is None else rotary_dim, -1 if interleaved else -2
    pairs, cos, sin = (_pairs(part, width, interleaved) for part in (x.narrow(-1, 0, width), cos, sin))
    first, second = pairs.chunk(2, dim)
    is_first = iota(pairs, dim) == 0
    # With the sign left out of the choice, whatever computed `x` is done once for the partner, not once for each half.
    turned = (pairs * cos + where(is_first, second, first) * where(is_first, -sin, sin)).reshape([*x.shape[:-1], width])
    return turned if width == x.shape[-1] else cat([turned, x.narrow(-1, width, x.shape[-1] - width).to(turned.dtype)])


def rotate_reference(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, rotary_dim: int | None = None
) -> Tensor:
    width, dim = x.shape[-1] if rotary_dim is None else rotary_dim, -1 if interleaved else -2
    h = wide(x)
    pairs, cos, sin = (_pairs(part, width, interleaved) for part in (h[..., :width], cos, sin))
    first, second = pairs.chunk(2, dim)
    turned = pairs * cos + torch.cat((-second, first), dim) * sin
    return torch.cat((turned.flatten(-2), h[..., width:]), -1).to(x.dtype)


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool, rotary_dim: int) -> Value:
    """For a binding whose one function is both its reference and its translator."""
    turn: Callable[..., Value] = rotate if isinstance(x, Expr) else rotate_reference
    return turn(x, cos, sin, interleaved, rotary_dim)


def rotate_gradients(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, rotary_dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, `cos` and `sin`, each in its own shape."""
    width, dim = x.shape[-1] if rotary_dim is None else rotary_dim, -1 if interleaved else -2
    grad = wide(grad)
    g, pairs, c, s = (_pairs(part, width, interleaved) for part in (grad[..., :width], x[..., :width], cos, sin))
    is_first = _pairs(torch.arange(2, device=x.device), 2, interleaved) == 0

    def partner(values: Tensor) -> Tensor:
        first, second = values.chunk(2, dim)
        return torch.where(is_first, -second, first)

    for_x = (g * c - partner(g * s)).reshape(*x.shape[:-1], width)
    return (
        for_x if width == x.shape[-1] else torch.cat((for_x, grad[..., width:]), -1),
        sum_to(g * pairs, c.shape).reshape(cos.shape),
        sum_to(g * partner(pairs), s.shape).reshape(sin.shape),
    )


def _check_width(x: Tensor, width: int, name: str) -> bool | Decline:
    fits = isinstance(width, int) and 0 < width <= x.shape[-1] and width % 2 == 0
    return need(fits, f"{name} is {width}, not an even number from 2 to the head size, {x.shape[-1]}")


def _check_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rotary_dim: int | None) -> bool | Decline:
    if not (verdict := floats(x=x, cos=cos, sin=sin) and has_rows(x=x, cos=cos)):
        return verdict
    width, given = x.shape[-1] if rotary_dim is None else rotary_dim, cos.shape[-1]
    return (
        _check_width(x, width, "the rotary width")
        and need(width in (given, 2 * given), f"`cos` is {given} wide, not the rotary width {width} or half of it")
        and broadcast_to((*x.shape[:-1], given), cos=cos)
        and shaped(cos.shape, sin=sin)
    )


def _rope_backward(
    grads: Tensors, outputs: Tensors, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rotary_dim: int | None
) -> Gradients:
    return dict(zip(("x", "cos", "sin"), rotate_gradients(grads[0], x, cos, sin, interleaved, rotary_dim)))


def _rope_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new.extreme(5, 3, 14), "cos": new(5, 1, 14), "sin": new(5, 1, 14)}
    yield {"x": new(2, 3, 5, 8), "cos": new(5, 4), "sin": new(5, 4), "interleaved": True}
    yield {"x": new(5, 3, 11), "cos": new(5, 1, 6), "sin": new(5, 1, 6), "interleaved": True, "rotary_dim": 6}


rope = Family("rope", formula(rotate), rotate_reference, _check_rope, _rope_backward, _rope_samples)


def look_up(positions: Value, cos_sin_cache: Value) -> tuple[Value, Value]:
    """`cos` and `sin`, each of shape (*positions.shape, 1, rotary_dim / 2) so as to broadcast over heads."""
    flat = positions.reshape([math.prod(positions.shape)])
    # Slicing an input is free, and slicing what was looked up is not.
    cos, sin = (
        half.index_select(0, flat).reshape([*positions.shape, half.shape[-1]]).unsqueeze(-2)
        for half in cos_sin_cache.chunk(2, -1)
    )
    return cos, sin


def cached_rope_formula(x: Expr, positions: Expr, cos_sin_cache: Expr, interleaved: bool) -> Expr:
    return rotate(x, *look_up(positions, cos_sin_cache), interleaved, cos_sin_cache.shape[-1])


def _cached_rope(x: Tensor, positions: Tensor, cos_sin_cache: Tensor, interleaved: bool = False) -> Tensor:
    return rotate_reference(x, *look_up(positions, wide(cos_sin_cache)), interleaved, cos_sin_cache.shape[-1])


def _check_cached_rope(x: Tensor, positions: Tensor, cos_sin_cache: Tensor, interleaved: bool) -> bool | Decline:
    return (
        floats(x=x, cos_sin_cache=cos_sin_cache)
        and indices(positions=positions)
        and need(x.ndim >= 3, f"`x` has shape {list(x.shape)}, not (tokens..., heads, head_size)")
        and shaped(x.shape[:-2], positions=positions)
        and need(
            cos_sin_cache.ndim == 2 and cos_sin_cache.shape[0] > 0,
            f"`cos_sin_cache` has shape {list(cos_sin_cache.shape)}, not (max_positions, rotary_dim)",
        )
        and _check_width(x, cos_sin_cache.shape[-1], "the cache's width")
    )


def _cached_rope_backward(
    grads: Tensors, outputs: Tensors, x: Tensor, positions: Tensor, cos_sin_cache: Tensor, interleaved: bool
) -> Gradients:
    rows, width = cos_sin_cache.shape
    for_x, for_cos, for_sin = rotate_gradients(grads[0], x, *look_up(positions, cos_sin_cache), interleaved, width)
    # This costs tokens × rows × width, but nvFuser has no scatter-add, and it is dropped unless the cache is trained.
    hit = positions[..., None, None] == torch.arange(rows, device=x.device).unsqueeze(-1)
    return {"x": for_x, "cos_sin_cache": torch.where(hit, side_by_side(for_cos, for_sin), 0.0)}


def _cached_rope_samples(dtype: torch.dtype, device: torch.device) -> Samples:
    new = Sampler(dtype, device)
    yield {"x": new.extreme(5, 3, 14), "positions": new.integers([8, 0, 3, 3, 1]), "cos_sin_cache": new(9, 14)}
    positions = new.integers([[0, 1, 2], [6, 2, 4]])
    yield {"x": new(2, 3, 2, 11), "positions": positions, "cos_sin_cache": new(7, 6), "interleaved": True}


cached_rope = Family(
    "cached_rope",
    formula(cached_rope_formula),
    _cached_rope,
    _check_cached_rope,
    _cached_rope_backward,
    _cached_rope_samples,
)
