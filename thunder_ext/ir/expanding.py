"""Keeping expanded tensors from passing between nvFuser's kernels.

A kernel that hands one on allocates only its distinct elements. If it runs over an expanded dimension and a real one as
one, it then writes all the elements, past the end. A dimension of size one is indexed rightly.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..upstream.nvfuser_types import FusionDefinition, NvValue
from .graph import ELEMENTWISE, REDUCTIONS, Graph, Node, Value


def mixes_expanded_dimensions(graph: Graph) -> bool:
    """Whether a tensor is expanded otherwise than over just the rows, or just the columns, of each reduction."""
    nodes = graph.needed()
    reductions = [node for node in nodes if node.op in REDUCTIONS]
    if not reductions or any(None in value.shape for value in graph.values()):
        return False
    expanded = (node.result for node in nodes if node.op in ("broadcast_in_dim", "expand") and _expanded(node.result))
    return not all(_is_rows_or_columns(value, reduction) for value in expanded for reduction in reductions)


def _expanded(value: Value) -> set[int]:
    return {dim for dim in value.broadcast if value.shape[dim] > 1}


def _is_rows_or_columns(value: Value, reduction: Node) -> bool:
    shape, given = reduction.operands[0].shape, [*reduction.args[1:], *reduction.kwargs.values()]
    if value.shape != shape or not given or not isinstance(given[0], (list, tuple)):
        return False
    long = {dim for dim, size in enumerate(shape) if size > 1}
    reduced = long & {dim % len(shape) for dim in given[0]}
    return _expanded(value) in (reduced, long - reduced, long)


class Unexpanded:
    """Defines steps so that the elementwise ones read an expanded tensor with ones for its expanded sizes."""

    def __init__(self, fd: FusionDefinition, *, has_open_sizes: bool) -> None:
        self._fd, self._has_open_sizes = fd, has_open_sizes
        # By the id of an expanded tensor, which is held too.
        self._small: dict[int, tuple[NvValue, NvValue]] = {}

    def add(self, node: Node, operands: Sequence[NvValue]) -> NvValue:
        ops, small = self._fd.ops, [self._small.get(id(x), (x, x))[1] for x in operands]
        if node.op in ELEMENTWISE or node.op == "set":
            made = node.add_to(self._fd, small)
        elif node.op == "expand":
            made = small[0]
        elif node.op == "broadcast_in_dim" and node.operands[0].dtype:
            placed = [*node.args, *node.kwargs.values()][2]
            made = ops.broadcast(small[0], [dim not in placed for dim in range(len(node.result.shape))])  # type: ignore[operator]
        else:
            return node.add_to(self._fd, operands)
        if not _expanded(node.result):
            return made
        sizes = node.add_to(self._fd, operands).shape() if self._has_open_sizes else [*node.result.shape]
        whole = ops.broadcast_in_dim(made, sizes, [*range(len(sizes))])
        self._small[id(whole)] = whole, made
        return whole
