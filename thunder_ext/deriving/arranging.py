"""Which dimensions a term's tensor has: a few for each axis that it depends on.

Any choice gives the same values. Following the kernel's largest tensor avoids reshapes and transposes, which would part
the kernel from its neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .boxes import Dims
from .program import Builder, Tensor
from .terms import Affine, Axis


@dataclass(frozen=True)
class Spread:
    """A tensor whose dimensions are those of these axes, in this order."""

    tensor: Tensor
    axes: tuple[Axis, ...]


class Arrangement:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # For each axis: the stride by which it is ordered, and the sizes of its dimensions.
        self._plans: dict[Axis, tuple[int, tuple[int, ...]]] = {}

    def follow(self, offset: Affine, dims: Dims) -> None:
        """Lay out those of its axes that are still free as this buffer has them."""
        for axis, stride in offset.parts:
            if isinstance(axis, Axis) and axis not in self._plans:
                low, high = abs(stride), abs(stride) * axis.extent
                edges = [high, *(dim.stride for dim in dims if low < dim.stride < high), low]
                edges = [high, low] if any(a % b for a, b in itertools.pairwise(edges)) else edges
                self._plans[axis] = low, tuple(a // b for a, b in itertools.pairwise(edges))

    def renamed(self, spread: Spread, new: Mapping[Axis, Axis]) -> Spread:
        """The same elements along other axes of the same extents."""
        for axis in spread.axes:
            self._plans.setdefault(new[axis], self._plan(axis))
        return self.spread(spread.tensor, [new[axis] for axis in spread.axes])

    def _plan(self, axis: Axis) -> tuple[int, tuple[int, ...]]:
        return self._plans.setdefault(axis, (0, (axis.extent,)))

    def ordered(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: (-self._plan(axis)[0], axis.name, axis.extent)))

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        return [size for axis in axes for size in self._plan(axis)[1]]

    def dims(self, spread: Spread, axes: Iterable[Axis]) -> list[int]:
        owners = [axis for axis in spread.axes for _ in self._plan(axis)[1]]
        return [dim for axis in axes for dim, owner in enumerate(owners) if owner is axis]

    def spread(self, tensor: Tensor, axes: Sequence[Axis]) -> Spread:
        """For a tensor of any shape whose elements are in the order of these axes."""
        given, wanted = Spread(self._builder.reshape(tensor, self.shape(axes)), tuple(axes)), self.ordered(axes)
        return Spread(self._builder.permute(given.tensor, self.dims(given, wanted)), wanted)

    def broadcast(self, spread: Spread, axes: Sequence[Axis]) -> Tensor:
        """So that it broadcasts against a tensor with these axes, among which its own are, in any order."""
        tensor = self._builder.permute(spread.tensor, self.dims(spread, axes))
        return self._builder.unsqueeze(tensor, [axis in spread.axes for axis in axes for _ in self._plan(axis)[1]])

    def expanded(self, spread: Spread, axes: Sequence[Axis]) -> Tensor:
        return self._builder.expand(self.broadcast(spread, axes), self.shape(axes))
