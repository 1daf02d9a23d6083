"""Moving permutations to the inputs, where they are only strides. Beside a reduction each would end a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ..ops.layout import Layout
from .terms import Term, align, rebuilt

# A longer chain would exhaust Python's stack.
_MAX_DEPTH = 100


def in_one_order(outputs: Sequence[Term]) -> list[Term]:
    done: dict[tuple[Term, tuple[int, ...]], Term | None] = {}

    def aligned(operand: Term, dims: Sequence[int | None], shape: tuple[int, ...], depth: int) -> Term | None:
        kept = [dim for dim in dims if dim is not None]
        moved = permuted(operand, _among(len(operand.shape), kept), depth)
        places = iter(sorted(kept))
        return moved and align(moved, [None if dim is None else next(places) for dim in dims], shape)

    def permuted(term: Term, order: tuple[int, ...], depth: int) -> Term | None:
        if not term.dtype or list(order) == sorted(order):
            return term
        if (term, order) not in done:
            done[term, order] = None if depth > _MAX_DEPTH else permute(term, order, depth + 1)
        return done[term, order]

    def permute(term: Term, order: tuple[int, ...], depth: int) -> Term | None:
        shape = tuple(term.shape[dim] for dim in order)
        if term.kind == "input":
            position, layout = term.detail
            strides = tuple(layout.strides[dim] for dim in order)
            return term.but(shape=shape, detail=(position, Layout(shape, strides, layout.offset)))
        if term.kind == "align":
            return aligned(term.operands[0], [term.detail[dim] for dim in order], shape, depth)
        if term.kind == "reduce":
            rank = len(term.operands[0].shape)
            kept = [dim for dim in range(rank) if dim not in term.detail[1]]
            order = _among(rank, [kept[dim] for dim in order])
        elif term.kind != "elementwise":
            return None
        operands = tuple(permuted(operand, order, depth) for operand in term.operands)
        return None if None in operands else term.but(shape=shape, operands=operands)

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        kept = [dim for dim in term.detail if dim is not None] if term.kind == "align" else []
        moved = aligned(operands[0], term.detail, term.shape, 0) if kept != sorted(kept) else None
        return moved or (term if operands == term.operands else term.but(operands=operands))

    return rebuilt(outputs, rule)


def _among(rank: int, dims: Sequence[int]) -> tuple[int, ...]:
    """The permutation that puts `dims` in this order, in the places that they hold, and moves no others."""
    wanted = iter(dims)
    return tuple(next(wanted) if dim in dims else dim for dim in range(rank))
