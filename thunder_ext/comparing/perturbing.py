"""Other values for a call's tensors. A weight of zeros, a gain of ones or a batch of zeros hides most mistakes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .judging import is_small

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLAGS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def perturbed(values: Sequence[Any], *, spread: float = 0.0, only_noise: bool = False) -> list[Any]:
    """The values with each float moved towards zero, and each zero or NaN up from it.

    That keeps a probability, a scale or a position what it is. The largest tensors are taken for activations: they also
    get noise of either sign with this `spread`, or with `only_noise` are replaced by it.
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
        moved = torch.where((near == 0) | near.isnan(), shares - 0.5, near * shares)
        if spread and value.numel() == first.numel():
            noise = shares.normal_(0, spread, generator=generator)
            moved = noise if only_noise else moved.nan_to_num_(0, 0, 0).add_(noise)
        result.append(moved.to(value.device))
    return result


def with_mixed_flags(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Integers and bools that are all 0 or all 1, as a mask with no padding is, become some of each."""

    def mixed(flags: torch.Tensor, seed: int) -> torch.Tensor:
        generator = torch.Generator(flags.device).manual_seed(seed)
        return torch.randint(2, flags.shape, generator=generator, device=flags.device).to(flags.dtype)

    return [mixed(value, seed) if _is_one_flag(value) else value for seed, value in enumerate(values)]


def _is_one_flag(tensor: torch.Tensor) -> bool:
    if tensor.dtype not in _FLAGS or tensor.numel() < 2:
        return False
    near = tensor.cpu() if is_small(tensor) else tensor
    return bool((near == 0).all() or (near == 1).all())


def _is_discrete(tensor: torch.Tensor) -> bool:
    """As a mask, a label or a zero point is."""
    return bool((tensor == tensor.round()).all()) and bool(tensor.min() != tensor.max())


def cotangent_for(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Random values that every float holds exactly, so that runs in several dtypes get the same ones."""
    generator = torch.Generator(output.device).manual_seed(seed)
    steps = torch.randint(-32, 33, output.shape, generator=generator, dtype=torch.int8, device=output.device)
    return (steps / 16).to(output.dtype)
