"""Where a tensor's elements lie in its storage."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..upstream.proxies import with_torch_sizes
from ..upstream.sizes import from_torch

_WORTH_WIDENING = 2**20
_FIRST_TO_LAST = tuple(range(64))

# No GPU's widest load asks for more.
ALIGNMENT = 32


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    itemsize: int = 1

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(from_torch, numbers)) for numbers in (tensor.shape, tensor.stride()))
        return cls(shape, strides, from_torch(tensor.storage_offset()), tensor.element_size())

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], itemsize: int = 1) -> Layout:
        strides = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(shape, strides, 0, itemsize)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def _steps(self) -> list[tuple[int, int]]:
        """Stride and size of the dimensions that matter."""
        return [(stride, size) for stride, size in zip(self.strides, self.shape) if size != 1]

    @property
    def span(self) -> int:
        """Elements of storage from the first to the last, gaps included."""
        return 0 if self.numel == 0 else 1 + sum(stride * (size - 1) for stride, size in self._steps)

    def has_strides(self, strides: tuple[int, ...]) -> bool:
        return self.numel == 0 or all(a == b or n == 1 for a, b, n in zip(self.strides, strides, self.shape))

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(Layout.contiguous(self.shape).strides)

    @property
    def may_repeat_elements(self) -> bool:
        reach = 1
        for stride, size in sorted(self._steps):
            if stride < reach:
                return self.numel > 0
            reach += stride * (size - 1)
        return False

    @property
    def is_dense(self) -> bool:
        return self.span == self.numel and not self.may_repeat_elements

    def may_overlap(self, other: Layout) -> bool:
        """For two layouts in one storage. False is certain; True is not."""
        if self.numel == 0 or other.numel == 0:
            return False
        first, second = sorted((self, other), key=lambda layout: layout.offset * layout.itemsize)
        if (first.offset + first.span) * first.itemsize <= second.offset * second.itemsize:
            return False
        if self.itemsize != other.itemsize:
            return True
        # Column blocks of one matrix interleave. Modulo the row length each is one interval.
        for period in {stride for stride, _ in self._steps + other._steps if stride > 1}:
            widths = [
                1 + sum(stride * (size - 1) for stride, size in layout._steps if stride % period)
                for layout in (first, second)
            ]
            gap = (second.offset - first.offset) % period
            if widths[0] <= gap and gap + widths[1] <= period:
                return False
        return True

    def resized(self, shape: tuple[int, ...], with_gap: Callable[[int, int], int]) -> Layout:
        """The same order of dimensions, and the same ones contiguous, at another shape.

        `with_gap(stride, least)` gives the stride of a dimension that leaves a gap around sizes that have changed.
        """
        strides, reach, new_reach, has_changed = list(self.strides), 1, 1, False
        for dim in sorted(range(len(shape) - 1, -1, -1), key=lambda d: (self.strides[d], self.shape[d] != 1)):
            if (stride := self.strides[dim]) == 0:
                continue
            if stride == reach:
                strides[dim] = new_reach
            elif has_changed:
                strides[dim] = with_gap(stride, new_reach)
            if self.shape[dim] != 1:
                reach, new_reach = stride * self.shape[dim], strides[dim] * shape[dim]
                has_changed |= repr(shape[dim]) != repr(self.shape[dim])
        return Layout(shape, tuple(strides), self.offset, self.itemsize)

    def impose(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, or a copy of it that a kernel written for this layout can read."""
        if tensor.stride() == self.strides or self.has_strides(tensor.stride()):
            return tensor
        if not self.is_dense:
            return tensor.contiguous()
        return tensor.new_empty_strided(*with_torch_sizes((self.shape, self.strides))).copy_(tensor)


def in_order(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """`tensor`, or a copy of it that is dense, with its dimensions in this order from the outermost."""
    if order == _FIRST_TO_LAST[: len(order)]:
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """New memory with the same strides and alignment, which the compiled kernels are for."""
    layout, offset = Layout.of(tensor), tensor.data_ptr() % ALIGNMENT // tensor.element_size()
    return tensor.new_empty(offset + layout.span).as_strided(layout.shape, layout.strides, offset)


def copied(tensor: torch.Tensor, values: torch.Tensor | None = None) -> torch.Tensor:
    """A twin that holds the tensor's values, or other ones."""
    copy, first = twin(tensor), tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    copy[first].copy_((tensor if values is None else values)[first])
    return copy


def reshaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`tensor.reshape(shape)`. Torch copies a strided tensor element by element, so here an element is 16 bytes."""
    if tensor.numel() < _WORTH_WIDENING or tensor.data_ptr() % 16 or not _is_copied_wide(Layout.of(tensor), shape):
        return tensor.reshape(shape)
    result = tensor.new_empty(shape)
    result.view(tensor.shape).view(torch.complex128).copy_(tensor.view(torch.complex128))
    return result


@functools.lru_cache(maxsize=1024)
def _is_copied_wide(layout: Layout, shape: tuple[int, ...]) -> bool:
    steps = (layout.offset, layout.shape[-1], *layout.strides[:-1])
    if layout.strides[-1] != 1 or any(step * layout.itemsize % 16 for step in steps):
        return False
    try:
        torch.empty_strided(layout.shape, layout.strides, device="meta").view(shape)
    except RuntimeError:
        return True
    return False


def impose(layout: Layout | None, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if layout is None else layout.impose(tensor)
