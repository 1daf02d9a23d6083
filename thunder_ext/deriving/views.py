"""The tensors that a launcher sees, as views of buffers whose contents are values of a program."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..upstream import fakes
from .boxes import dims_of, has_overlap, is_dense, size_of
from .integers import affine, bound_counter
from .memory import Contents, Patch, patched
from .program import Builder, Tensor
from .refusal import Refused
from .terms import Affine


@dataclass(eq=False)
class Buffer:
    # The tensor that brought it. Holding that keeps its storage from being used again.
    root: torch.Tensor
    contents: Contents


def _order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions in the order of memory. Those of size one, or that only repeat, stay in their places."""
    is_real = [size > 1 and stride > 0 for size, stride in zip(tensor.shape, tensor.stride())]
    moved = iter(sorted((dim for dim in range(tensor.ndim) if is_real[dim]), key=lambda dim: -tensor.stride()[dim]))
    return [next(moved) if is_real[dim] else dim for dim in range(tensor.ndim)]


def _distinct(tensor: torch.Tensor) -> list[int]:
    """Its shape without what `expand` has added."""
    return [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride())]


class Views:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._buffers: dict[int, Buffer] = {}
        self._placeholders: dict[int, torch.Tensor] = {}

    def knows(self, tensor: torch.Tensor) -> bool:
        is_fake = isinstance(tensor, fakes.FakeTensor)
        return is_fake and (fakes.storage_id(tensor) in self._buffers or self.is_placeholder(tensor))

    def is_placeholder(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, fakes.FakeTensor) and fakes.storage_id(tensor) in self._placeholders

    def add_placeholder(self, tensor: torch.Tensor) -> None:
        """One with no elements, which stands where None is not allowed. It may be passed around, and no more."""
        self._placeholders[fakes.storage_id(tensor)] = tensor

    def add(self, tensor: torch.Tensor, value: Tensor | None) -> Buffer:
        """New memory. With no value it is as `empty` leaves it."""
        if tensor.numel() == 0:
            raise Refused("has a tensor with no elements")
        if has_overlap(dims := dims_of(tensor.shape, tensor.stride())):
            raise Refused("has a tensor whose elements may overlap")
        contents = Contents(dims, tensor.dtype, value and self._in_memory_order(tensor, value))
        buffer = self._buffers[fakes.storage_id(tensor)] = Buffer(tensor, contents)
        return buffer

    def buffer_of(self, tensor: torch.Tensor) -> Buffer:
        if not self.knows(tensor):
            raise Refused("uses a tensor that is not among its arguments")
        if self.is_placeholder(tensor):
            raise Refused("has a tensor with no elements")
        buffer = self._buffers[fakes.storage_id(tensor)]
        if tensor.dtype is not buffer.contents.dtype or tensor.is_conj() or tensor.is_neg():
            raise Refused(f"sees memory of {buffer.contents.dtype} as {tensor.dtype}")
        return buffer

    def start_of(self, tensor: torch.Tensor) -> Affine:
        return affine(int(tensor.storage_offset() - self.buffer_of(tensor).root.storage_offset()))

    def _addresses(self, tensor: torch.Tensor) -> Affine:
        if tensor.numel() == 0:
            raise Refused("has a tensor with no elements")
        return affine(0, (self.start_of(tensor), 1), *zip(map(bound_counter, tensor.shape), tensor.stride()))

    def _in_memory_order(self, tensor: torch.Tensor, value: Tensor) -> Tensor:
        return self._builder.permute(self._builder.slice(value, [*map(range, _distinct(tensor))]), _order(tensor))

    def read(self, tensor: torch.Tensor) -> Tensor:
        builder, order, distinct = self._builder, _order(tensor), _distinct(tensor)
        if (found := self.buffer_of(tensor).contents.read(builder, self._addresses(tensor))) is None:
            raise Refused("takes a view that is no slice of its tensor")
        ordered = builder.reshape(found, [distinct[dim] for dim in order])
        return builder.expand(builder.permute(ordered, [*map(order.index, range(tensor.ndim))]), tensor.shape)

    def write(self, tensor: torch.Tensor, value: Tensor) -> None:
        buffer = self.buffer_of(tensor)
        patch = Patch(self._addresses(tensor), self._in_memory_order(tensor, value))
        buffer.contents = patched(self._builder, buffer.contents, [patch])

    def total(self, tensor: torch.Tensor, dims: Sequence[int]) -> Tensor | None:
        """Its sum over these dimensions, in any shape, if a kernel has filled it with partial sums."""
        contents = self.buffer_of(tensor).contents
        is_all = tensor.is_contiguous() and is_dense(contents.dims) and tensor.numel() == size_of(contents.dims)
        if contents.total is None or not is_all:
            return None
        # The stores need not follow these dimensions, and the plain sum is right in any case.
        with contextlib.suppress(Refused):
            return contents.total(tensor.shape, dims)
        return None
