"""One program for many sizes, found by comparing the programs of two.

Translators see plain ints, and may build them into what they add. So a region is defined anew for each size. If that
gives the template's program but for the numbers that the template leaves open, the template's kernel serves.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from ..upstream import nvfuser
from ..upstream.proxies import leaves, map_leaves
from .graph import REDUCTIONS, Graph, Node, Value
from .program import Input, Program, TensorInput


@dataclass(frozen=True)
class Outline:
    """A program apart from its numbers, and those."""

    skeleton: str
    numbers: Sequence[int | float]

    @classmethod
    def of(cls, program: Program) -> Outline:
        graph, numbers = program.graph, list[int | float]()
        names = {value: number for number, value in enumerate(graph.inputs)}

        def spelled(leaf: object) -> object:
            if _is_number(leaf):
                numbers.append(leaf)
                return type(leaf)
            return f"%{names[leaf]}" if isinstance(leaf, Value) else leaf

        lines: list[object] = [program.is_for_lanes]
        for given in program.inputs:
            if isinstance(given, TensorInput):
                order = nvfuser.descriptor(given.spec.shape, given.strides)
                lines.append((given.spec.dtype, map_leaves(spelled, given.spec.shape), order, given.on_host))
            else:
                lines.append(given)
        for node in graph.needed():
            lines.append((node.op, map_leaves(spelled, (node.args, [*node.kwargs.items()]))))
            names.update((value, number) for number, value in enumerate(leaves(node.results), len(names)))
        # A size of one is broadcast, and one of zero does away with the kernel.
        lines += [[str(size) if size in (0, 1) else spelled(size) for size in value.shape] for value in names]
        return cls(repr([*lines, map_leaves(spelled, graph.outputs)]), numbers)


def _is_number(leaf: object) -> TypeGuard[int | float]:
    return type(leaf) in (int, float)


class Template:
    """`first` and `second` have one skeleton."""

    def __init__(self, first: Program, second: Program) -> None:
        outline = Outline.of(first)
        self.skeleton, self._numbers = outline.skeleton, outline.numbers
        pairs = [*zip(outline.numbers, Outline.of(second).numbers)]
        # For each number that is left open, the place of the first that has been equal to it in both.
        places: dict[str, int] = {}
        self._leaders = [
            None if repr(a) == repr(b) else places.setdefault(repr((a, b)), n) for n, (a, b) in enumerate(pairs)
        ]
        opener = _Opener(first, second, iter(zip(outline.numbers, self._leaders)))
        self.program, self._passed = opener.program, opener.passed
        # For each tensor that it takes, the leader of each size that varies.
        self.varying_sizes = opener.varying_sizes
        # nvFuser can schedule a program that reshapes or cuts a varying size only once it has the arguments.
        self.resizes, self.has_varying_rows = opener.resizes, opener.has_varying_rows

    def numbers_for(self, outline: Outline) -> list[int | float] | None:
        """What the template's program takes after the other's arguments. None if it is no instance."""
        if outline.skeleton != self.skeleton:
            return None
        numbers = outline.numbers
        expected = [own if leader is None else numbers[leader] for own, leader in zip(self._numbers, self._leaders)]
        return [numbers[place] for place in self._passed] if repr(expected) == repr(numbers) else None


class _Opener:
    """Writes a program anew, with a value for each number that has a leader. It meets them in an outline's order."""

    def __init__(self, first: Program, second: Program, numbers: Iterator[tuple[int | float, int | None]]) -> None:
        self._numbers, self._graph = numbers, Graph([*first.graph.inputs], [], first.graph.outputs)
        self._extents: dict[int, tuple[Value, int]] = {}
        self._values: dict[int, Value] = {}
        # For a constant that has been opened, the value in its place.
        self._scalars: dict[Value, Value] = {}
        self._kinds: list[type] = []
        self.passed: list[int] = []
        self.varying_sizes: list[dict[int, int]] = []
        self.resizes = self.has_varying_rows = False
        inputs = [*map(self._input, first.inputs, first.graph.inputs)]
        for node, other in zip(first.graph.needed(), second.graph.needed()):
            self._add(node, other)
        self.program = Program(
            first.fd, _linked(self._graph), [*inputs, *self._kinds], first.is_for_lanes, has_open_sizes=True
        )

    def _input(self, given: Input, value: Value) -> Input:
        leaders = [next(self._numbers)[1] for _ in value.shape]
        self.varying_sizes.append({dim: leader for dim, leader in enumerate(leaders) if leader is not None})
        if not isinstance(given, TensorInput):
            return given
        for dim, leader in self.varying_sizes[-1].items():
            if given.strides[dim]:
                self._extents.setdefault(leader, (value, dim))
        return dataclasses.replace(given, varying=tuple(self.varying_sizes[-1]))

    def _size(self, tensor: Value, dim: int) -> Value:
        self._graph.nodes.append(Node("size", (tensor, dim), {}, size := Value()))
        return size

    def _opened(self, leaf: object) -> object:
        if isinstance(leaf, Value):
            return self._scalars.get(leaf, leaf)
        if not _is_number(leaf) or (leader := next(self._numbers)[1]) is None:
            return leaf
        if leader not in self._values and leader in self._extents:
            self._values[leader] = self._size(*self._extents[leader])
        elif leader not in self._values:
            self._values[leader] = Value()
            self._graph.inputs.append(self._values[leader])
            self._kinds.append(type(leaf))
            self.passed.append(leader)
        return self._values[leader]

    def _add(self, node: Node, other: Node) -> None:
        args, keywords = map_leaves(self._opened, (node.args, [*node.kwargs.items()]))
        new = Node(node.op, args, dict(keywords), node.results)
        if node.op == "define_scalar" and new.operands:
            (value,), types = new.operands, nvfuser.api().DataType
            dtypes = [leaf for leaf in (*new.args, *new.kwargs.values()) if isinstance(leaf, types)]
            number = next(filter(_is_number, (*node.args, *node.kwargs.values())))
            if dtypes in ([], [nvfuser.lcdtype_to_nvdtype(type(number))]):
                self._scalars[node.result] = value
                return
            new = Node("cast", (value, *dtypes), {}, node.results)
        operand, twin = (next(iter(each.operands), Value()) for each in (node, other))
        varying = [dim for dim, (a, b) in enumerate(zip(operand.shape, twin.shape)) if a != b]
        result, its_twin = node.result, other.result
        if node.op == "slice" and len(args) > 2:
            # Only by the operand's own size does nvFuser see that a dimension is taken whole.
            whole = [d for d in varying if (result.shape[d], its_twin.shape[d]) == (operand.shape[d], twin.shape[d])]
            ends = [self._size(operand, dim) if dim in whole else end for dim, end in enumerate(args[2])]
            new.args = (*args[:2], ends, *args[3:])
            self.resizes |= whole != varying or len(new.operands) > 1 + len(whole)
        elif node.op in ("pad", "cat"):
            is_kept = all((result.shape[d], its_twin.shape[d]) == (operand.shape[d], twin.shape[d]) for d in varying)
            changing = sum(a != b for a, b in zip(result.shape, its_twin.shape))
            self.resizes |= not is_kept or changing != len(varying)
        elif node.op in ("reshape", "slice"):
            self.resizes |= bool(varying)
        long = [dim for dim, size in enumerate(operand.shape) if size != 1]
        self.has_varying_rows |= node.op in REDUCTIONS and bool(long) and long[-1] in varying
        self._graph.nodes.append(new)


def _linked(graph: Graph) -> Graph:
    """With values of its own, each of which knows its node."""
    new = {value: dataclasses.replace(value) for value in graph.inputs}
    nodes = []

    def renewed(leaf: object) -> object:
        return new[leaf] if isinstance(leaf, Value) else leaf

    for node in graph.nodes:
        args, keywords = map_leaves(renewed, (node.args, [*node.kwargs.items()]))
        nodes.append(Node(node.op, args, dict(keywords)))
        new.update((value, dataclasses.replace(value, node=nodes[-1])) for value in leaves(node.results))
        nodes[-1].results = map_leaves(new.get, node.results)
    return Graph([new[value] for value in graph.inputs], nodes, [new[value] for value in graph.outputs])
