"""Triton's pointwise operations in torch's functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .shortcuts import DIVISION, EXPONENTIAL, LOOKUP, SATURATION, SIGMOID_DIVISION, SIGMOID_DIVISOR, UNSCALED_DIVISION

# `call(function, *arguments)` computes with tensors, or adds a step to a program.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Pointwise:
    # It takes a `Call`, and then the operands.
    compute: Callable[..., Any]
    # The places where a Python number can stand for a tensor, in one of them at a time.
    numbers: tuple[int, ...] = ()


def _plain(function: Callable[..., Any], *numbers: int) -> Pointwise:
    return Pointwise(lambda call, *operands: call(function, *operands), numbers)


def _is_number(operand: object) -> bool:
    return isinstance(operand, (int, float))


def _extreme(beats: Callable[..., Any], of_tensors: Callable[..., Any]) -> Pointwise:
    def compute(call: Call, a: Any, b: Any) -> Any:
        return call(torch.where, call(beats, b, a), b, a) if _is_number(b) else call(of_tensors, a, b)

    return Pointwise(compute, (1,))


def _extreme_number(beats: Callable[..., Any]) -> Pointwise:
    """`tl.maximum` and `tl.minimum` skip a NaN, and torch's do not."""

    def compute(call: Call, a: Any, b: Any) -> Any:
        wins = call(beats, a, b)
        return call(torch.where, wins if _is_number(b) else call(operator.or_, wins, call(operator.ne, b, b)), a, b)

    return Pointwise(compute, (1,))


def _without_nan(replacement: float) -> Pointwise:
    return Pointwise(lambda call, x: call(torch.where, call(operator.ne, x, x), replacement, x))


def _dividing(function: Callable[..., Any], **options: str) -> Pointwise:
    def compute(call: Call, a: Any, b: Any) -> Any:
        # A masked lane may divide by zero, on which torch raises.
        safe = (b or 1) if _is_number(b) else call(torch.where, call(operator.eq, b, 0), 1, b)
        return call(function, a, safe, **options)

    return Pointwise(compute, (1,))


# The names that Triton, libdevice and torch have in common.
_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor lgamma log log10
log1p log2 rsqrt sin sinh sqrt tan tanh trunc""".split()  # noqa: SIM905
MATH = frozenset({*_UNARY, "atan2", "fmod", "pow"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne", "maximum", "minimum", "fmax", "fmin"})

POINTWISE: dict[str, Pointwise] = {
    **{name: _plain(getattr(torch, name)) for name in _UNARY},
    **{name: _plain(getattr(operator, name), 0, 1) for name in ("add", "sub", "mul", *COMPARISONS)},
    "div": _plain(operator.truediv, 1),
    "quick_div": _plain(DIVISION),
    "by_reciprocal": _plain(UNSCALED_DIVISION),
    "over_one_plus": Pointwise(
        lambda call, x, power: call(SIGMOID_DIVISION, x, call(SIGMOID_DIVISOR, power, 1.0)), (0,)
    ),
    "quick_exp": _plain(EXPONENTIAL),
    "is_at": _plain(LOOKUP),
    "saturate": Pointwise(lambda call, x, limit: call(SATURATION, x, -limit, limit), (1,)),
    "reciprocal": _plain(torch.reciprocal),
    "neg": _plain(operator.neg),
    "rint": _plain(torch.round),
    "atan2": _plain(torch.atan2),
    "fmod": _plain(torch.fmod, 1),
    "pow": _plain(torch.pow, 1),
    "and": _plain(operator.and_, 1),
    "or": _plain(operator.or_, 1),
    "xor": _plain(operator.xor, 1),
    "not": _plain(operator.invert),
    "shl": _plain(torch.bitwise_left_shift, 1),
    "shr": _plain(torch.bitwise_right_shift, 1),
    "quotient": _dividing(torch.div, rounding_mode="trunc"),
    "remainder": _dividing(torch.fmod),
    "maximum": _extreme(operator.gt, torch.maximum),
    "minimum": _extreme(operator.lt, torch.minimum),
    "fmax": _extreme_number(operator.gt),
    "fmin": _extreme_number(operator.lt),
    "nan_lowest": _without_nan(-math.inf),
    # For a magnitude. This is one instruction, and the others are two.
    "nan_negative": Pointwise(lambda call, x: call(torch.where, call(operator.gt, x, -1.0), x, -1.0)),
    "nan_highest": _without_nan(math.inf),
    "select": _plain(torch.where, 1, 2),
    # Its type is applied by the caller.
    "cast": Pointwise(lambda call, x: x),
}
