"""Keeping a tensor that repeats over some of a reduction's rows from being written by that reduction's kernel.

Say the rows are (batch, token), and such a tensor has only tokens. nvFuser writes it at the number of the row, far past
its end. That holds for a result, and for what one of its kernels hands to the next.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from .graph import ELEMENTWISE, LOOKUPS, RANDOM, REDUCTIONS, VIEWS, Graph, Node, Value

_REPEATABLE = ELEMENTWISE | VIEWS | LOOKUPS | {"cat", "pad", "iota", "full"}


class RepeatedRows:
    def __init__(self, graph: Graph) -> None:
        self._nodes = nodes = graph.needed()
        self._reductions = [node for node in nodes if node.op in REDUCTIONS]
        # nvFuser may put these in one kernel with the larger ones.
        self._small_reductions = {
            node
            for node in self._reductions
            if any(_is_smaller(node.operands[0], x.operands[0]) for x in self._reductions)
        }
        self._is_turned = graph.uses(["permute"])
        repeating = {node: self._repeating(node) for node in nodes if node.op in ELEMENTWISE and self._reductions}
        behind = {node: self._behind(given) for node, given in repeating.items() if given}
        readers = collections.Counter(x.node for node in nodes for x in {*node.operands})
        readers.update(x.node for x in graph.results)
        # For a step that reads such tensors, the steps behind them, of which it is to have a copy of its own.
        self.copies = {
            node: steps for node, steps in behind.items() if any(readers[x] > 1 or x.op in REDUCTIONS for x in steps)
        }
        sources = {node: _sources(repeating[node], steps) for node, steps in behind.items()}
        # The smaller results that are made from the same tensors, and so would share that kernel. Each has its steps.
        self.tied = {
            result: steps
            for result in (graph.results if behind else ())
            if (steps := self._behind([result]))
            and any(_is_smaller(result, x.result) and own & _sources([result], steps) for x, own in sources.items())
        }
        # These cannot be copied.
        self.drawn = {x.node for own in sources.values() for x in own if x.node and x.node.op in RANDOM}

    def _repeating(self, node: Node) -> list[Value]:
        """The operands that have just one of several dimensions which may be a kernel's rows."""
        whole = node.result
        smaller = [x for x in node.operands if x.dtype and _is_smaller(x, whole)]
        ways = [rows for rows in self._rows_of(whole) if len(rows) > 1] if smaller else []

        def dims(x: Value) -> set[int]:
            return {dim + len(whole.shape) - len(x.shape) for dim in x.real_dims}

        return [x for x in smaller if any(len(rows & dims(x)) == 1 for rows in ways)]

    def _rows_of(self, whole: Value) -> list[set[int]]:
        real = whole.real_dims
        alike = [node for node in self._reductions if node.operands[0].shape == whole.shape]
        ways = [{*real} - node.reduced_dims for node in alike]
        if any(node.operands[0].numel >= whole.numel for node in self._reductions if node not in alike):
            ways += [{*real[:count]} for count in range(len(real))]
        # A kernel that reduces down columns cuts them into blocks, and then counts rightly.
        return [rows for rows in ways if self._is_turned or real[-1] not in rows]

    def _behind(self, values: Sequence[Value]) -> list[Node]:
        """The steps that make them, back to inputs and large reductions."""
        wanted, found = {x.node for x in values}, []
        for node in reversed(self._nodes):
            if node in wanted and (node.op in _REPEATABLE or node in self._small_reductions) and node.result.dtype:
                wanted.update(x.node for x in node.operands)
                found.append(node)
        return found[::-1]


def _is_smaller(value: Value, whole: Value) -> bool:
    return 0 < len(value.real_dims) < len(whole.real_dims)


def _sources(values: Sequence[Value], steps: Collection[Node]) -> set[Value]:
    """The tensors that these steps start from. One with a single element ties nothing."""
    read = [*values, *(x for step in steps for x in step.operands)]
    return {x for x in read if x.dtype and x.real_dims and x.node not in steps}
