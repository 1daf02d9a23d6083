"""The views that a region takes of its kernels' outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..ops.layout import reshaped
from .terms import Term


@dataclass(frozen=True)
class Viewing:
    shape: tuple[int, ...]
    # For each dimension, the operand's or None, as in an `align` term. With none it is a reshape.
    dims: tuple[int | None, ...] | None = None

    @classmethod
    def between(cls, given: Term, wanted: Term) -> tuple[Viewing, ...]:
        """For two terms with the same elements in the same order."""
        return () if given.shape == wanted.shape else (cls(wanted.shape),)


def viewed(tensor: torch.Tensor, steps: Sequence[Viewing]) -> torch.Tensor:
    for step in steps:
        if step.dims is None:
            tensor = reshaped(tensor, step.shape)
        else:
            sizes, strides = tensor.shape, tensor.stride()
            kept = [
                0 if dim is None or sizes[dim] != size else strides[dim] for dim, size in zip(step.dims, step.shape)
            ]
            tensor = tensor.as_strided(step.shape, kept)
    return tensor
