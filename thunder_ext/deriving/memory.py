"""Memory as values: reading a slice of a buffer, and the buffer after some writes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .boxes import Box, Dim, Dims, is_dense, overlap, place, size_of
from .integers import affine, bounds
from .program import DEVICE, Builder, Tensor
from .refusal import Refused, spend
from .terms import Affine

# nvFuser can choose between these, and only moves some others.
_CHOSEN = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


@dataclass(frozen=True)
class Contents:
    dims: Dims
    dtype: torch.dtype
    # The elements in the order of memory, in any shape. None until something is written.
    tensor: Tensor | None
    # Where the elements are partial sums: from a shape for them, their total over some of its dimensions.
    total: Callable[[Sequence[int], Sequence[int]], Tensor] | None = None
    # Whether some of those sums are shorter than others, so that their total is cheaper than they are.
    is_ragged: bool = False

    def whole(self, builder: Builder) -> Tensor:
        return self.tensor or builder.full((size_of(self.dims),), 0, self.dtype)

    def read(self, builder: Builder, offset: Affine) -> Tensor | None:
        """The elements at these addresses in their order, in any shape. None if they are no slice."""
        if (placement := place(self.dims, [offset])) is None:
            return self._read_from_whole_rows(builder, offset)
        return builder.slice(builder.reshape(self.whole(builder), placement.shape), placement.boxes[0])

    def _read_from_whole_rows(self, builder: Builder, offset: Affine) -> Tensor | None:
        """For a stride that does not divide the buffer: a stretch of it that the stride does divide comes first."""
        period, size = max((stride for _, stride in offset.parts), default=0), size_of(self.dims)
        if period <= 0 or not is_dense(self.dims):
            return None
        low, high = bounds(offset)
        start, stop = low // period * period, (high // period + 1) * period
        placement = (
            place((Dim(1, stop - start),), [affine(-start, (offset, 1))]) if start >= 0 and stop <= size else None
        )
        if placement is None:
            return None
        stretch = builder.slice(builder.reshape(self.whole(builder), [size]), [range(start, stop)])
        return builder.slice(builder.reshape(stretch, placement.shape), placement.boxes[0])


@dataclass(frozen=True)
class Patch:
    """A write to a slice. Its tensors have one element for each address, in the order of memory."""

    offset: Affine
    value: Tensor
    mask: Tensor | None = None
    is_added: bool = False


def patched(builder: Builder, before: Contents, patches: Sequence[Patch]) -> Contents:
    if not patches:
        return before
    placement = place(before.dims, [patch.offset for patch in patches])
    if placement is not None:
        old = builder.reshape(before.whole(builder), placement.shape)
        new = _Patchwork(builder, old, before.dtype).part(
            tuple(map(range, placement.shape)), [*zip(patches, placement.boxes)]
        )
        return Contents(before.dims, before.dtype, new)
    if len(patches) == 1:
        raise Refused("writes at addresses that are no slice of their tensor")
    half = len(patches) // 2
    return patched(builder, patched(builder, before, patches[:half]), patches[half:])


@dataclass(frozen=True)
class _Patchwork:
    """It reads the old tensor only where no patch hides it, so that an output need not be allocated first."""

    builder: Builder
    old: Tensor
    dtype: torch.dtype

    def part(self, region: Box, patches: Sequence[tuple[Patch, Box]]) -> Tensor:
        spend(len(patches))
        if not (patches := [(patch, box) for patch, box in patches if overlap(box, region)]):
            return self.builder.slice(self.old, region)
        *earlier, (patch, box) = patches
        for dim, (wanted, covered) in enumerate(zip(region, box)):
            if covered.start > wanted.start or covered.stop < wanted.stop:
                return self._joined(region, dim, patches)
        inside = [range(wanted.start - own.start, wanted.stop - own.start) for wanted, own in zip(region, box)]

        def cut(tensor: Tensor) -> Tensor:
            return self.builder.slice(self.builder.reshape(tensor, [*map(len, box)]), inside)

        if patch.is_added:
            if self.builder.is_zeros(below := self.part(region, earlier)):
                return cut(patch.value)
            return self.builder.pointwise(operator.add, below, cut(patch.value))
        if patch.mask is None:
            return cut(patch.value)
        return self.builder.pointwise(torch.where, cut(patch.mask), cut(patch.value), self.part(region, earlier))

    def _joined(self, region: Box, dim: int, patches: Sequence[tuple[Patch, Box]]) -> Tensor:
        wanted = region[dim]
        edges = {edge for _, box in patches for edge in (box[dim].start, box[dim].stop) if edge in wanted}
        ranges = itertools.starmap(range, itertools.pairwise(sorted({wanted.start, wanted.stop, *edges})))
        parts = [self.part((*region[:dim], each, *region[dim + 1 :]), patches) for each in ranges]
        if dim < len(region) - 1 or len(wanted) != 2 or self.dtype not in _CHOSEN:
            return self.builder.cat(parts, dim)
        # nvFuser is slow to interleave by a `cat`.
        is_first = self.builder.pointwise(operator.eq, self.builder.call([2], torch.arange, 2, device=DEVICE), 0)
        return self.builder.pointwise(torch.where, is_first, *parts)
