"""The parts of a tensor that share one quantization scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from thunder_ext import Decline

from .common import Value, has_rows, need


@dataclass(frozen=True)
class Blocks:
    """A tensor of this shape, cut into `counts[d]` equal blocks along each dimension. A block shares one scale."""

    shape: Sequence[int]
    counts: Sequence[int]

    @classmethod
    def along(cls, shape: Sequence[int], axis: int) -> Blocks:
        return cls(shape, [size if dim == axis % len(shape) else 1 for dim, size in enumerate(shape)])

    @classmethod
    def groups(cls, shape: Sequence[int], group_size: int) -> Blocks:
        return cls(shape, [*shape[:-1], shape[-1] // group_size])

    def _sizes(self) -> list[tuple[int, int]]:
        """For each dimension of the split tensor, its size and that of the scales."""
        sizes = []
        for size, count in zip(self.shape, self.counts):
            sizes += [(size, count)] if count in (1, size) else [(count, count), (size // count, 1)]
        return sizes

    @property
    def inner(self) -> list[int]:
        """The dimensions of the split tensor that run within a block."""
        return [dim for dim, (_, count) in enumerate(self._sizes()) if count == 1]

    def split(self, x: Value) -> Value:
        return x.reshape([size for size, _ in self._sizes()])

    def spread(self, scale: Value) -> Value:
        """One value per block, shaped to broadcast over the split tensor."""
        return scale.reshape([count for _, count in self._sizes()])

    def check(self) -> bool | Decline:
        divides = len(self.shape) == len(self.counts) and all(c and s % c == 0 for s, c in zip(self.shape, self.counts))
        return need(divides, f"shape {list(self.shape)} does not divide into {list(self.counts)} blocks") and need(
            len(self._sizes()) <= 8, "its blocks need more than nvFuser's 8 dimensions"
        )


def check_axis(x: Tensor, axis: int) -> bool | Decline:
    return need(isinstance(axis, int) and -x.ndim <= axis < x.ndim, f"`axis` is {axis}, with {x.ndim} dimensions")


def check_groups(x: Tensor, group_size: int) -> bool | Decline:
    return (
        has_rows(x=x)
        and need(
            isinstance(group_size, int) and group_size > 0 and x.shape[-1] % group_size == 0,
            f"the last dimension, {x.shape[-1]}, does not divide into groups of {group_size}",
        )
        and Blocks.groups(x.shape, group_size).check()
    )
