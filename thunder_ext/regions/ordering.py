"""Moving permutations to the inputs, where they are only strides. Beside a reduction each would end a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..ops.layout import Layout
from .terms import Term, align, in_order, rebuilt

# A term with its dimensions in another order, if that can be had from its inputs' strides. It also takes the depth.
Permuting = Callable[[Term, tuple[int, ...], int], Term | None]

# A longer chain would exhaust Python's stack.
_MAX_DEPTH = 100


def before_transposing(outputs: Sequence[Term]) -> list[tuple[Term, tuple[int, ...]]]:
    """For each that is elementwise in transposed tensors: it without the transpose, and that. Otherwise it, and ()."""
    permuted, found = _permuting(), []
    for output in outputs:
        way_down = in_order([output], stop=lambda term: term.kind != "elementwise")
        ends = [term for term in way_down if term.shape == output.shape and term.kind != "elementwise"]
        dims = next((term.detail for term in ends if is_a_transpose(term)), ())
        is_followed = dims and not any(term.kind == "input" and 0 not in term.detail[1].strides for term in ends)
        moved = permuted(output, tuple(map(dims.index, range(len(dims)))), 0) if is_followed else None
        found.append((moved, dims) if moved else (output, ()))
    return found


def is_a_transpose(term: Term) -> bool:
    if term.kind != "align" or None in term.detail or math.prod(term.shape) != math.prod(term.operands[0].shape):
        return False
    return [*term.detail] != sorted(term.detail) == [*range(len(term.operands[0].shape))]


def in_one_order(outputs: Sequence[Term]) -> list[Term]:
    permuted = _permuting()

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        kept = [dim for dim in term.detail if dim is not None] if term.kind == "align" else []
        moved = _aligned(permuted, operands[0], term.detail, term.shape, 0) if kept != sorted(kept) else None
        return moved or (term if operands == term.operands else term.but(operands=operands))

    return rebuilt(outputs, rule)


def _aligned(
    permuted: Permuting, operand: Term, dims: Sequence[int | None], shape: tuple[int, ...], depth: int
) -> Term | None:
    kept = [dim for dim in dims if dim is not None]
    moved = permuted(operand, _among(len(operand.shape), kept), depth)
    places = iter(sorted(kept))
    return moved and align(moved, [None if dim is None else next(places) for dim in dims], shape)


def _permuting() -> Permuting:
    done: dict[tuple[Term, tuple[int, ...]], Term | None] = {}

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
            return _aligned(permuted, term.operands[0], [term.detail[dim] for dim in order], shape, depth)
        if term.kind == "reduce":
            rank = len(term.operands[0].shape)
            kept = [dim for dim in range(rank) if dim not in term.detail[1]]
            order = _among(rank, [kept[dim] for dim in order])
        elif term.kind != "elementwise":
            return None
        operands = tuple(permuted(operand, order, depth) for operand in term.operands)
        return None if None in operands else term.but(shape=shape, operands=operands)

    return permuted


def _among(rank: int, dims: Sequence[int]) -> tuple[int, ...]:
    """The permutation that puts `dims` in this order, in the places that they hold, and moves no others."""
    wanted = iter(dims)
    return tuple(next(wanted) if dim in dims else dim for dim in range(rank))
