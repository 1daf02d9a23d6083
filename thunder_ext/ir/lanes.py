"""Running a program as Triton would: a block for each row, with the row's elements in the registers of its threads.

A row of a few elements gets one thread. This needs none of nvFuser's schedulers, which give each kind of reduction a
kernel of its own, and whose time grows with the chains.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .graph import ELEMENTWISE, REDUCTIONS, Graph, Node, Value

Dim = tuple[Value, int]

VECTOR = 4
# One thread walks along a dimension of up to so many elements.
_SHORT = 32
_WARP, _THREADS, _MOST_THREADS, _MOST_BLOCKS_ACROSS = 32, 128, 512, 65535
# Elements of one tensor in a thread that has a row to itself, and in one that shares it; and of all tensors together.
_MOST_ALONE, _MOST_SHARED, _MOST_WORK = 512, 32, 40_000
# One thread gets through so many in the time of one of the kernels that it saves.
_WORK_PER_SWEEP = 1000
# With more than that in each thread, Triton's warp for each row is faster up to about so many rows.
_LONG_WAY, _MANY_ROWS = 2000, 2**14
_RESIZING = ("slice", "pad")


@dataclass(frozen=True)
class Lanes:
    """Each dimension here stands for all those that run along it. Any other is a loop in each thread."""

    # For each of the grid's dimensions, those that are spread over it.
    blocks: Sequence[Sequence[Dim]]
    # Those that are spread over a block's threads. If there is none, so is the first of `blocks`.
    shared: Sequence[Dim]
    threads: int
    # How many neighbouring elements of a shared dimension go to one thread.
    run: int
    # The inputs and outputs whose last dimension can be moved in vectors, if their memory is aligned.
    vectors: Collection[Value]
    # Whether each thread has a long way to go, and there are too few to keep the GPU busy meanwhile.
    is_sparse: bool


@dataclass(eq=False)
class _Axis:
    """Dimensions that run along each other."""

    extent: int
    dims: list[Dim] = field(default_factory=list)
    is_reduced: bool = False
    is_scanned: bool = False
    is_resized: bool = False

    @property
    def is_free(self) -> bool:
        return not (self.is_reduced or self.is_scanned or self.is_resized)

    def meets(self, others: Sequence[_Axis]) -> bool:
        """Whether some tensor has both it and one of them."""
        return not {value for value, _ in self.dims}.isdisjoint(value for other in others for value, _ in other.dims)


class _Unfit(Exception):
    pass


def lanes_of(graph: Graph, varying: Collection[Dim] = ()) -> Lanes | None:
    """None if it does not fit. `varying` are the dimensions of inputs whose sizes are left open."""
    try:
        return _Planner(graph).lanes(varying)
    except _Unfit:
        return None


def _along(node: Node) -> Iterator[tuple[Dim, int | None]]:
    """Each dimension of its tensor operands, with the result's that runs along it."""
    rank, rest = len(node.result.shape), [*node.args[1:], *node.kwargs.values()]
    for operand in (operand for operand in node.operands if operand.dtype):
        own = range(len(operand.shape))
        given = [*rest[-1]] if rest and isinstance(rest[-1], (list, tuple)) else None
        if node.op in ELEMENTWISE or node.op in ("set", "segment_set", "expand", "cumsum", *_RESIZING):
            places: list[int | None] = [dim + rank - len(own) for dim in own]
        elif node.op == "broadcast_in_dim" and given is not None:
            places = given
        elif node.op == "permute" and given is not None:
            places = [[dim % rank for dim in given].index(dim) for dim in own]
        elif node.op in ("sum", "max", "min", "squeeze") and len(rest) == 1 and given:
            kept = [dim for dim in own if dim not in given and dim - len(own) not in given]
            places = [kept.index(dim) if dim in kept else None for dim in own]
        else:
            raise _Unfit
        yield from (((operand, dim), places[dim]) for dim in own)


def _is_resized(node: Node, dim: int) -> bool:
    """A pad may add on one side what it takes from the other."""
    shape = node.operands[0].shape
    widths: Any = node.args[1] if node.op == "pad" and node.args[1:] else ()
    return shape[dim] != node.result.shape[dim] or any(widths[2 * (len(shape) - 1 - dim) :][:2])


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, [node for node in graph.needed() if node.op != "size"]
        self._tensors = [*dict.fromkeys(value for value in graph.values() if value.dtype)]
        if not all(0 < value.numel < math.inf for value in self._tensors):
            raise _Unfit
        self._axes = {(x, dim): _Axis(x.shape[dim], [(x, dim)]) for x in self._tensors for dim in x.real_dims}
        for node in self._nodes:
            self._link(node)

    def _link(self, node: Node) -> None:
        result, cut = node.result, list[Dim]()
        for (operand, dim), place in _along(node):
            if place is not None and node.op in _RESIZING and _is_resized(node, dim):
                # nvFuser loses track of a broadcast dimension that is padded.
                if (operand, dim) not in self._axes:
                    raise _Unfit
                cut += [(operand, dim), (result, place)]
            elif place is None and (operand, dim) in self._axes:
                self._axes[operand, dim].is_reduced = True
            elif place is not None and (operand, dim) in self._axes and (result, place) in self._axes:
                self._join(self._axes[operand, dim], self._axes[result, place])
        for axis in filter(None, map(self._axes.get, cut)):
            axis.is_resized = True
        if node.op == "cumsum":
            along = [*node.args[1:], *node.kwargs.values()][0]
            if along not in (-1, len(result.shape) - 1) or (last := (result, len(result.shape) - 1)) not in self._axes:
                raise _Unfit
            self._axes[last].is_scanned = True

    def _join(self, one: _Axis, other: _Axis) -> None:
        if one is not other:
            one, other = sorted((one, other), key=lambda axis: -len(axis.dims))
            one.dims += other.dims
            one.is_reduced |= other.is_reduced
            one.is_scanned |= other.is_scanned
            one.is_resized |= other.is_resized
            self._axes.update(dict.fromkeys(other.dims, one))

    def _axes_of(self, value: Value) -> list[_Axis]:
        return [self._axes[value, dim] for dim in value.real_dims]

    def lanes(self, varying: Collection[Dim]) -> Lanes:
        axes = [*dict.fromkeys(self._axes.values())]
        shared = [axis for axis in axes if axis.is_scanned or (axis.is_reduced and axis.extent > _SHORT)]
        blocks = self._blocks(has_shared=bool(shared))
        for axis in (axis for axis in axes if axis.is_free and not any(axis in role for role in blocks)):
            # As of a neighbour that has no tensor in common with the rest.
            alike = (role for role in (*blocks, shared) if role and role[0].extent == axis.extent)
            next((role for role in alike if not axis.meets(role)), []).append(axis)
        in_blocks = {axis for role in blocks for axis in role}
        threads, run = _threads_for(shared)
        self._check_lanes(shared)
        work = self._work(dict.fromkeys(in_blocks, 1) | {x: run * -(-x.extent // (run * threads)) for x in shared})
        self._check_writes([*blocks, *([shared] if shared else [])])
        if not in_blocks.issuperset(self._axes[dim] for dim in varying if dim in self._axes):
            raise _Unfit
        ends = (x for x in (*self._graph.inputs, *self._graph.results) if (x, len(x.shape) - 1) in self._axes)
        lasts = {x: self._axes[x, len(x.shape) - 1] for x in ends if x.dtype and x.dtype.itemsize <= 4}
        vectors = {
            value
            for value, last in lasts.items()
            if last not in in_blocks and last.extent % VECTOR == 0 and (run == VECTOR or last not in shared)
        }
        firsts = [[axis.dims[0] for axis in role] for role in (shared, *blocks)]
        is_sparse = not shared and work > _LONG_WAY and math.prod(role[0].extent for role in blocks) < _MANY_ROWS
        return Lanes(firsts[1:], firsts[0], threads, run, vectors, is_sparse)

    def _blocks(self, *, has_shared: bool) -> list[list[_Axis]]:
        """The free axes of the largest tensor that is reduced."""
        operands = (node.operands[0] for node in self._nodes if node.op in REDUCTIONS or node.op == "cumsum")
        if (largest := max(operands, key=lambda value: value.numel, default=None)) is None:
            raise _Unfit
        free = [axis for axis in self._axes_of(largest) if axis.is_free][::-1]
        # Neighbouring threads should read neighbouring memory.
        free.sort(key=lambda axis: -axis.extent if has_shared else -min(axis.extent, _WARP))
        if any(axis.extent > _MOST_BLOCKS_ACROSS for axis in free[1:3]):
            raise _Unfit
        return [[axis] for axis in free[:3]]

    def _check_lanes(self, shared: Sequence[_Axis]) -> None:
        """nvFuser lets no tensor have an axis twice. A shared one has to be the last of a tensor's long ones."""
        if any(axis.is_resized for axis in shared):
            raise _Unfit
        for axes in map(self._axes_of, self._tensors):
            outer = [axis for axis in axes if axis.extent > _SHORT or axis in shared][:-1]
            if len({*axes}) < len(axes) or any(axis in shared for axis in outer):
                raise _Unfit

    def _work(self, shares: dict[_Axis, int]) -> int:
        """The elements that a thread computes. `shares` has how many it holds of an axis, unless that is all."""
        held = {x: math.prod(shares.get(axis, axis.extent) for axis in self._axes_of(x)) for x in self._tensors}
        is_shared = any(axis.is_scanned or axis.is_reduced for axis in shares)
        work = sum(held.get(node.result, 0) for node in self._nodes)
        most_work = _MOST_WORK if is_shared else min(_MOST_WORK, _WORK_PER_SWEEP * (self._graph.sweeps + 1))
        if max(held.values()) > (_MOST_SHARED if is_shared else _MOST_ALONE) or work > most_work:
            raise _Unfit
        return work

    def _check_writes(self, roles: Sequence[Sequence[_Axis]]) -> None:
        """An input that is read and written has each element in one thread, which has loaded all of its own by then."""
        graph, axes = self._graph, self._axes
        for source, target in (write for write in graph.writes if graph.reads(write[1])):
            own = {axes[target, dim] for dim in target.real_dims if axes[target, dim] is axes.get((source, dim))}
            is_loaded_first = Graph(graph.inputs, graph.nodes, [source]).reads(target)
            if not is_loaded_first or any(map(own.isdisjoint, roles)):
                raise _Unfit


def _threads_for(shared: Sequence[_Axis]) -> tuple[int, int]:
    """How many there are in a block, and how many neighbouring elements each takes."""
    if not shared:
        return _WARP, 1
    longest = max(axis.extent for axis in shared)
    wanted = max(min(longest // 2, _THREADS), min(longest // (2 * VECTOR), _MOST_THREADS), 1)
    threads = -(-wanted // _WARP) * _WARP
    if any(axis.is_scanned and axis.extent <= threads for axis in shared):
        raise _Unfit  # nvFuser groups no fewer than two elements.
    return threads, VECTOR if longest > 2 * _THREADS and all(x.extent % VECTOR == 0 for x in shared) else 1
