"""Eager torch's arithmetic, one rounding at a time, for ops whose integer results have to match bit for bit.

These work on tensors and on `Expr`s, so one function is both an op's reference and its translator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from thunder_ext import Binding, Decline

from ..common import FLOATS, Sampler, Samples, Value
from ..family import Family
from ..formula import formula
from ..quantization import FP8

INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32)
STORED = (*INTEGERS, *FP8)
ZERO_POINTS = (*INTEGERS, torch.int64, *FLOATS)


def _promoted(a: Value, b: Value | float) -> tuple[Value, Value | float]:
    """For a number, or two tensors of equal rank: torch ranks a 0-dimensional tensor's dtype lower."""
    if isinstance(b, (int, float)):
        return a, float(b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def add(a: Value, b: Value | float) -> Value:
    a, b = _promoted(a, b)
    return (a + b).to(a.dtype)


def subtract(a: Value, b: Value | float) -> Value:
    a, b = _promoted(a, b)
    return (a - b).to(a.dtype)


def multiply(a: Value, b: Value | float) -> Value:
    a, b = _promoted(a, b)
    # The GPU would merge the product into the next sum, even a neighbouring op's, and skip its rounding.
    # Given this sum it merges that one, which costs nothing.
    return (a * b + 0.0).to(a.dtype)


def narrowed(x: Value, dtype: torch.dtype) -> Value:
    # torch goes from float64 to 16 bits by way of float32. The sum keeps nvFuser from merging the two casts.
    return (x.to(torch.float32) + 0.0 if x.dtype == torch.float64 else x).to(dtype)


def inverse(scale: Value) -> Value:
    return scale.reciprocal().to(scale.dtype)


def rounded_to_integer(x: Value) -> Value:
    return x.round().to(x.dtype)


def saturated(x: Value, low: Any, high: Any, dtype: torch.dtype) -> Value:
    low, high = (float(bound) if isinstance(bound, (int, float)) else bound.to(x.dtype) for bound in (low, high))
    return x.clamp(low, high).to(x.dtype).to(dtype)


def with_ties(new: Sampler, *shape: int) -> Tensor:
    """Extreme rows, then multiples of 1/16, many of which a scale such as 1/8 puts halfway between two integers."""
    return (new.extreme(*shape) * 16).round() / 16


def scales(dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    choices = torch.tensor([0.125, 0.025, 0.0371], dtype=torch.float64, device="cpu")
    picks = torch.arange(torch.Size(shape).numel(), device="cpu") % len(choices)
    return choices[picks].reshape(shape).to(device, dtype)


def zero_points(dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    return ((torch.arange(torch.Size(shape).numel(), device=device) * 7 + 3) % 23).reshape(shape).to(dtype)


def codes(dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    """Quantized values from all over an 8-bit range."""
    values = torch.arange(torch.Size(shape).numel(), device=device).reshape(shape) * 37 % 256
    return (values if dtype == torch.uint8 else values - 128).to(dtype)


def bind(
    schema: str,
    reference: Callable[..., object],
    checker: Callable[..., bool | Decline],
    samples: Callable[[torch.dtype, torch.device], Samples],
    *written: str,
    replaces_fake_kernel: bool = False,
) -> Binding:
    """`reference` has the op's own parameters. It sees the `written` ones only for their shapes and dtypes."""
    family = Family(schema.partition("(")[0], formula(reference), reference, checker, None, samples)
    return Binding(schema, family.updates(*written), replaces_fake_kernel)
