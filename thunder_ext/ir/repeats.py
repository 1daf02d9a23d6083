"""Finding the repeats that nvFuser's automatic path would put in another order.

It moves a reshape that merges an expanded dimension past the elementwise steps after it. There it always repeats the
whole, so `a a b b` becomes `a b a b`. This follows its own analysis, so that no kernel that is right changes.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence

from .graph import ELEMENTWISE, Graph, Node, Value

Readers = Mapping[Value, Collection[Node]]

_PASSABLE = ELEMENTWISE | {"slice", "pad", "cat"}


def reordered_repeats(graph: Graph) -> set[Node]:
    """The reshapes that repeat each element along a dimension, and that nvFuser would move."""
    nodes = graph.needed()
    repeats = {node: dim for node in nodes if node.op == "reshape" and (dim := _repeated_dim(node)) is not None}
    readers: dict[Value, set[Node]] = collections.defaultdict(set)
    for node in nodes if repeats else ():
        for operand in node.operands:
            readers[operand].add(node)
    return {
        node
        for node, dim in repeats.items()
        if _is_moved(_after_narrowing(node.result, readers, graph.outputs), dim, nodes, readers)
    }


def _repeated_dim(reshape: Node) -> int | None:
    """Counted from the end, if all that it does is to merge an expanded dimension into the one before it."""
    source, result = reshape.operands[0], reshape.result
    before, after = ([dim for dim, size in enumerate(value.shape) if size != 1] for value in (source, result))
    if len(before) != len(after) + 1:
        return None
    old, new = [source.shape[dim] for dim in before], [result.shape[dim] for dim in after]
    for at, (outer, inner) in enumerate(itertools.pairwise(before)):
        is_merged = old[:at] == new[:at] and old[at + 2 :] == new[at + 1 :]
        if is_merged and inner in source.broadcast and outer not in source.broadcast:
            return after[at] - len(result.shape)
    return None


def _after_narrowing(value: Value, readers: Readers, outputs: Collection[Value]) -> Value:
    """nvFuser first moves casts that do not widen ahead of the reshape."""
    found = last = value
    while last not in outputs and [node.op for node in readers[last]] == ["cast"]:
        last = next(iter(readers[last])).result
        if last.dtype and value.dtype and last.dtype.itemsize <= value.dtype.itemsize:
            found = last
    return found


def _is_moved(value: Value, dim: int, nodes: Sequence[Node], readers: Readers) -> bool:
    """Whether all that reads it comes together in one step, by steps that treat the copies alike."""
    repeated, waiting = {value}, {*readers[value]}
    for node in (node for node in nodes if node in waiting):
        others = (x for x in node.operands if x not in repeated and len(x.shape) >= -dim)
        if node.op not in _PASSABLE or any(len(x.shape) + dim not in x.broadcast for x in others):
            return False
        if node.result.shape[dim] != value.shape[dim]:
            return False
        waiting.remove(node)
        if not waiting or not readers[node.result]:
            return not waiting
        repeated.add(node.result)
        waiting.update(readers[node.result])
    return False
