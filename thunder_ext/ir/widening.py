"""Finding the steps that nvFuser's segmenter may fail on.

It copies a widening cast or a squeeze for each reader, and joins the copies later. That fails if it has had to copy the
step before too. It has nothing to copy where each reader has a step of its own already.
"""

from __future__ import annotations

import collections

from .graph import RESHAPES, Graph, Node


def needed_for_each_reader(graph: Graph) -> set[Node]:
    nodes = graph.needed()
    readers = collections.Counter(operand.node for node in nodes for operand in {*node.operands})
    return {node for node in nodes if readers[node] > 1 and _is_copied(node) and _follows_one_that_is(node)}


def _is_copied(node: Node) -> bool:
    if node.op not in ("cast", "squeeze", "reshape") or not node.operands:
        return False
    old, new = node.operands[0], node.result
    if node.op == "cast":
        return old.dtype is not None and new.dtype is not None and old.dtype.itemsize < new.dtype.itemsize
    return 1 in old.shape


def _follows_one_that_is(node: Node) -> bool:
    """nvFuser first moves casts past reshapes, and joins some of those."""
    while node.operands and (before := node.operands[0].node) is not None:
        if _is_copied(node := before):
            return True
        if node.op not in RESHAPES:
            break
    return False
