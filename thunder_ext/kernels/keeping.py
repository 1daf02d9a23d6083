"""What a kernel has to keep of a row while it reduces it."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.graph import REDUCTIONS, RESHAPES, Graph, Node, Value


def kept_bytes(graph: Graph) -> int:
    """Per element, the most that goes into one reduction and is needed again with its result."""
    nodes = graph.needed()
    kept = [_kept_over(node, nodes) for node in nodes if node.op in REDUCTIONS]
    return max((sum(value.dtype.itemsize for value in values if value.dtype) for values in kept), default=0)


def _kept_over(reduction: Node, nodes: Sequence[Node]) -> set[Value]:
    def rows(node: Node) -> list[Value]:
        return [operand for operand in node.operands if operand.numel == reduction.operands[0].numel]

    earlier, later = {reduction}, {reduction}
    for node in nodes:
        if any(operand.node in later for operand in node.operands):
            later.add(node)
    # A step that only later ones need is among those.
    for node in reversed(nodes):
        if node in earlier or node in later:
            (earlier if node in earlier else later).update(row.node for row in rows(node) if row.node)
    going_in = {row for node in earlier for row in rows(node)}
    return {_narrowest(row) for node in later - earlier for row in rows(node) if row in going_in}


def _narrowest(value: Value) -> Value:
    """nvFuser keeps a widened value as it was before."""
    while (node := value.node) is not None and node.op in RESHAPES | {"cast"}:
        source = node.operands[0]
        if not (source.dtype and value.dtype) or source.dtype.itemsize > value.dtype.itemsize:
            break
        value = source
    return value
