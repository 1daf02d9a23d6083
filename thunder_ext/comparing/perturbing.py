"""Other values for a call's tensors. A weight of zeros, a gain of ones or a batch of zeros hides most mistakes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .judging import is_small

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def perturbed(values: Sequence[Any], *, spread: float = 0.0, scale: float = 1.0) -> list[Any]:
    """The values with each float moved towards zero, and each zero up from it.

    That keeps a probability, a scale or a position what it is. The largest tensors are taken for activations: they also
    get noise of either sign with this `spread`, and are then multiplied by `scale`.
    """
    floats = [x for x in values if isinstance(x, torch.Tensor) and x.dtype in _FLOATS and x.numel()]
    first, result = max(floats, key=torch.Tensor.numel, default=None), []
    for seed, value in enumerate(values):
        near = value.cpu() if (is_float := any(value is x for x in floats)) and is_small(value) else value
        if first is None or not is_float or (value is not first and _is_discrete(near)):
            result.append(value)
            continue
        generator = torch.Generator(near.device).manual_seed(seed)
        shares = torch.empty_like(near, memory_format=torch.contiguous_format).uniform_(0.5, 1, generator=generator)
        moved = torch.where(near == 0, shares - 0.5, near * shares)
        if value.numel() == first.numel():
            moved = moved.add_(shares.normal_(0, spread, generator=generator)).mul_(scale)
        result.append(moved.to(value.device))
    return result


def _is_discrete(tensor: torch.Tensor) -> bool:
    """As a mask, a label or a zero point is."""
    return bool((tensor == tensor.round()).all()) and bool(tensor.min() != tensor.max())


def cotangent_for(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Random values that every float holds exactly, so that runs in several dtypes get the same ones."""
    generator = torch.Generator(output.device).manual_seed(seed)
    steps = torch.randint(-32, 33, output.shape, generator=generator, dtype=torch.int8, device=output.device)
    return (steps / 16).to(output.dtype)
