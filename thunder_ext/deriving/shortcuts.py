"""Steps that read as one torch function, and that a fused kernel does in fewer instructions."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from .program import Program

_Result = TypeVar("_Result")
_SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal
# A divisor from 1 to 2¹²⁷, scaled by this, has a square that is a normal number.
_SQUARABLE = 2.0**-63
POSITIONS = torch.iinfo(torch.int32).max


@dataclass(frozen=True)
class Shortcut:
    # What is printed, and what torch runs.
    plain: Callable[..., object]
    fused: Callable[..., torch.Tensor]

    def __call__(self, *operands: object) -> object:
        return self.plain(*operands)


def with_shortcuts(program: Program[_Result]) -> Program[_Result]:
    """Only for nvFuser to run."""
    steps = (
        dataclasses.replace(step, function=step.function.fused) if isinstance(step.function, Shortcut) else step
        for step in program.steps
    )
    return dataclasses.replace(program, steps=tuple(steps))


def _by_reciprocal(x: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    """PTX's `div.full`. It scales both sides where the reciprocal would not be a normal number."""
    size = divisor.abs()
    raising = (size < _SMALLEST_NORMAL).to(size.dtype) * (2.0**24 - 1) + 1.0
    scale = torch.where(size > 1 / _SMALLEST_NORMAL, 0.25, raising)
    return x * scale * (divisor * scale).reciprocal()


def _by_root(x: torch.Tensor | float, scaled: torch.Tensor) -> torch.Tensor:
    """A division would put a branch after each element. This is exact for 1 and 2, and zero from 2¹²⁷ on."""
    reciprocal = scaled.square().rsqrt() * _SQUARABLE
    return reciprocal if isinstance(x, (int, float)) and x == 1 else reciprocal * x


def _is_at(position: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return position.to(torch.int32) == index.clamp(-1, POSITIONS).to(torch.int32)


# Triton's `/` and `exp` in float32.
DIVISION = Shortcut(operator.truediv, _by_reciprocal)
EXPONENTIAL = Shortcut(torch.exp, lambda x: torch.exp2(x * math.log2(math.e)))
# For a divisor whose reciprocal cannot overflow.
UNSCALED_DIVISION = Shortcut(operator.truediv, lambda x, divisor: x * divisor.reciprocal())
# The sum and the quotient in `x / (1 + exp(y))`. They go together, since the fused divisor is scaled.
SIGMOID_DIVISOR = Shortcut(operator.add, lambda power, one: power * _SQUARABLE + _SQUARABLE)
SIGMOID_DIVISION = Shortcut(operator.truediv, _by_root)
# For a position in `range(POSITIONS)` and an index in int64, which takes two instructions to compare.
LOOKUP = Shortcut(operator.eq, _is_at)
# Before a cast to fp8, which saturates by itself in nvFuser.
SATURATION = Shortcut(torch.clamp, lambda x, low, high: x)
