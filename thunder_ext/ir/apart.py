"""The steps at which one of nvFuser's kernels has to end."""

from __future__ import annotations

from collections.abc import Sequence

from .graph import REDUCTIONS, Graph, Node

_MANY_REDUCTIONS, _MANY_CHAINS = 6, 200


def steps_apart(graph: Graph) -> set[Node]:
    nodes = graph.needed()
    is_tangled = sum(node.op in REDUCTIONS for node in nodes) >= _MANY_REDUCTIONS and graph.chains >= _MANY_CHAINS
    return _wrong_beside_a_reduction(nodes) | (_last_sums_that_are_spread(nodes) if is_tangled else set())


def _wrong_beside_a_reduction(nodes: Sequence[Node]) -> set[Node]:
    """nvFuser gives the reduction of a slice the threads of a longer one, which count its elements repeatedly.

    And after a permutation it mistakes which blocks hold copies of a broadcast tensor, and leaves some of it unwritten.
    """
    reduced = {node.operands[0].shape for node in nodes if node.op in REDUCTIONS}
    slices = {node for node in nodes if node.op == "slice" and len(reduced) > 1}
    return slices | {node for node in nodes if node.op == "permute" and reduced and len(node.result.shape) > 2}


def _last_sums_that_are_spread(nodes: Sequence[Node]) -> set[Node]:
    """Where many are mixed and then applied to their rows, nvFuser tries for minutes to keep all in one kernel."""
    reduced_again: set[Node | None] = set()
    spread: set[Node | None] = set()
    for node in reversed(nodes):
        if node in reduced_again or node.op in REDUCTIONS:
            reduced_again.update(x.node for x in node.operands)
        if node in spread or any(1 < x.numel < node.result.numel for x in node.operands):
            spread.update(x.node for x in node.operands)
    return {node for node in nodes if node.op == "sum" and node in spread and node not in reduced_again}
