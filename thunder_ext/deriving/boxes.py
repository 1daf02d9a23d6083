"""Seeing a set of addresses as a slice of a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .algebra import Substitution, renaming
from .integers import affine, bound_counter, counters, digits, flat_index, is_data
from .terms import Affine, Axis, Role, Term


@dataclass(frozen=True)
class Dim:
    stride: int
    size: int

    @property
    def end(self) -> int:
        return self.stride * self.size


# Outermost first, and none of size one.
Dims = tuple[Dim, ...]
# For each dimension, the coordinates that it covers.
Box = tuple[range, ...]


def dims_of(shape: Sequence[int], strides: Sequence[int]) -> Dims:
    found = (Dim(stride, size) for size, stride in zip(shape, strides) if size > 1 and stride)
    return tuple(sorted(found, key=lambda dim: -dim.stride))


def size_of(dims: Dims) -> int:
    return math.prod(dim.size for dim in dims)


def is_dense(dims: Dims) -> bool:
    return not dims or dims[0].end == size_of(dims)


def has_overlap(dims: Sequence[Dim]) -> bool:
    return any(outer.stride < inner.end for outer, inner in itertools.pairwise(dims))


def overlap(a: Box, b: Box) -> bool:
    return all(mine.start < theirs.stop and theirs.start < mine.stop for mine, theirs in zip(a, b))


def axes_in(offset: Affine) -> list[Axis]:
    """In the order of memory, outermost first."""
    return [atom for atom, _ in sorted(offset.parts, key=lambda part: -part[1]) if isinstance(atom, Axis)]


def _runs(dims: Iterable[Dim]) -> list[Dim]:
    """With each stretch that is contiguous as one dimension."""
    runs: list[Dim] = []
    for dim in dims:
        if runs and runs[-1].stride == dim.end:
            runs[-1] = Dim(dim.stride, runs[-1].size * dim.size)
        else:
            runs.append(dim)
    return runs


def _spans(offset: Affine) -> list[Dim] | None:
    """None unless each value of its axes has an address of its own, in rising order."""
    strides = dict(offset.parts)
    dims = [Dim(strides[axis], axis.extent) for axis in axes_in(offset)]
    is_plain = len(dims) == len(strides) and all(dim.stride > 0 for dim in dims) and not has_overlap(dims)
    return _runs(dims) if is_plain else None


@dataclass(frozen=True)
class Placement:
    """A shape for a buffer, and the slice of it that each of some offsets is."""

    dims: Dims
    boxes: list[Box]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    def axes_by_element(self, offset: Affine, box: Box) -> dict[Axis, Affine]:
        """The values of an offset's axes, as functions of the coordinates of the element that it reaches."""
        pairs = zip(counters(Role.ELEMENT, self.shape), box)
        # They are counted from the box's corner, so that their ranges are the box's.
        inside = [(coordinate, covered) for coordinate, covered in pairs if len(covered) > 1]
        local = [bound_counter(len(covered)) for _, covered in inside]
        axes = axes_in(offset)
        values = digits(flat_index(local, [len(covered) for _, covered in inside]), [axis.extent for axis in axes])
        back = renaming(local, [affine(-covered.start, (coordinate, 1)) for coordinate, covered in inside])
        return dict(zip(axes, map(back.integer, values)))

    def on_the_overlap(self) -> Substitution:
        """Makes a constant of each coordinate that has one value in all that the boxes share."""
        shared = (range(max(x.start for x in each), min(x.stop for x in each)) for each in zip(*self.boxes))
        pairs = zip(counters(Role.ELEMENT, self.shape), shared)
        return Substitution({axis: affine(kept.start) for x, kept in pairs if len(kept) == 1 for axis in x.axes})


def place(dims: Dims, offsets: Sequence[Affine]) -> Placement | None:
    """If it can, it keeps the buffer's own dimensions apart, so that no reshape is needed."""
    spans = [found for offset in offsets if (found := _spans(offset)) is not None]
    if len(spans) < len(offsets):
        return None
    strides = {span.stride for each in spans for span in each}
    for cuts in (strides | {dim.stride for dim in dims}, strides):
        if (finer := _cut(_runs(dims), cuts)) is not None:
            boxes = [_box(finer, offset.constant, each) for offset, each in zip(offsets, spans)]
            if None not in boxes:
                return Placement(finer, [box for box in boxes if box is not None])
    return None


def _cut(runs: Sequence[Dim], strides: set[int]) -> Dims | None:
    found = []
    for run in runs:
        edges = sorted({run.stride, run.end, *(each for each in strides if run.stride < each < run.end)}, reverse=True)
        if any(outer % inner for outer, inner in itertools.pairwise(edges)):
            return None
        found += [Dim(inner, outer // inner) for outer, inner in itertools.pairwise(edges)]
    return tuple(found)


def _box(dims: Dims, start: int, spans: Sequence[Dim]) -> Box | None:
    starts = []
    for dim in dims:
        coordinate, start = divmod(start, dim.stride)
        starts.append(coordinate)
    lengths, left = [], {span.stride: span.size for span in spans}
    for dim in reversed(dims):
        length = left.pop(dim.stride, 1)
        if length > dim.size and length % dim.size == 0 and dim.end not in left:
            # It covers this dimension, and goes on in the next.
            length, left[dim.end] = dim.size, length // dim.size
        lengths.append(length)
    box = tuple(range(first, first + length) for first, length in zip(starts, reversed(lengths)))
    is_inside = all(covered.start >= 0 and covered.stop <= dim.size for covered, dim in zip(box, dims))
    return box if is_inside and not start and not left else None


@dataclass(frozen=True)
class Indexed:
    """An address with a loaded index in it, as the element of a row for which `position` equals `index`."""

    offset: Affine
    position: Affine
    index: Term
    # Whether it is the only row. Otherwise, that the index stays within its row is an assumption.
    is_whole: bool


def indexed(dims: Dims, offset: Affine) -> Indexed | None:
    data = [part for part in offset.parts if is_data(part[0])]
    if len(data) != 1 or not dims or (stride := data[0][1]) <= 0:
        return None
    outer = [coefficient for atom, coefficient in offset.parts if coefficient >= stride and not is_data(atom)]
    run = next((run for run in _runs(dims) if run.stride <= stride < run.end), None)
    if run is None or any(coefficient < 0 for _, coefficient in offset.parts):
        return None
    end = min([run.end, *outer])
    if end % stride or stride in outer or offset.constant % end >= stride:
        return None
    position = bound_counter(end // stride)
    is_whole = end == dims[0].end and offset.constant < end
    return Indexed(affine(0, (offset, 1), (data[0][0], -stride), (position, stride)), position, data[0][0], is_whole)
