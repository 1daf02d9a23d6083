"""Leaving out steps that change nothing. nvFuser's time to compile grows with the square of their number."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ..lowering.graph import Node, Value
from ..upstream.proxies import map_leaves
from .terms import Term, align, rebuilt


def simplified(outputs: Sequence[Term]) -> list[Term]:
    """Terms with the same values. Each output stays a tensor of its own."""
    made: dict[Hashable, Term] = {}

    def once(term: Term) -> Term:
        detail = _spelled(term.detail) if isinstance(term.detail, Node) else term.detail
        return made.setdefault((term.kind, term.shape, term.dtype, term.operands, detail), term)

    def aligned(operand: Term, dims: Sequence[int | None], shape: Sequence[int]) -> Term:
        if operand.kind == "align":
            operand, dims = operand.operands[0], [None if dim is None else operand.detail[dim] for dim in dims]
        return once(align(operand, dims, shape))

    def unexpanded(term: Term) -> Term:
        if term.kind != "align":
            return term
        (source,) = term.operands
        return aligned(source, term.detail, [1 if dim is None else source.shape[dim] for dim in term.detail])

    def elementwise(term: Term) -> Term:
        first = term.operands[0] if term.operands else term
        if term.detail.op in ("set", "cast") and first.dtype is term.dtype:
            return first
        if term.detail.op == "cast" and _widens(first) and first.operands[0].dtype is term.dtype:
            return first.operands[0]
        operands = tuple(map(unexpanded, term.operands))
        if not (shapes := [operand.shape for operand in operands if operand.dtype]):
            return once(term)
        small = once(term.but(operands=operands, shape=tuple(map(max, zip(*shapes)))))
        return aligned(small, range(len(term.shape)), term.shape)

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        term = term.but(operands=operands)
        if term.kind == "align":
            return aligned(operands[0], term.detail, term.shape)
        return elementwise(term) if term.kind == "elementwise" else once(term)

    simple = rebuilt(outputs, rule)
    is_apart = len({*simple}) == len(simple) and all(
        new.kind == old.kind or new.kind in _WRITTEN for new, old in zip(simple, outputs)
    )
    return simple if is_apart else [*outputs]


_WRITTEN = ("elementwise", "reduce")


def _spelled(node: Node) -> str:
    return repr(map_leaves(lambda x: None if isinstance(x, Value) else x, (node.op, node.args, [*node.kwargs.items()])))


def _widens(term: Term) -> bool:
    if term.kind != "elementwise" or term.detail.op != "cast" or not (term.dtype and (old := term.operands[0].dtype)):
        return False
    return old.is_floating_point and term.dtype.is_floating_point and old.itemsize < term.dtype.itemsize
