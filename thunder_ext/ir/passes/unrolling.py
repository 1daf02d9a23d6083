"""Writing out a tiny dimension that only chooses between formulas, as rope's two halves or a cell's three gates do.

With `where(iota == k, ...)` a thread loads and computes every choice, and keeps one. Written out, one thread makes all
the pieces from the same loads, and each piece goes into its own slice of the output.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

from ...upstream import nvfuser
from ..graph import Node, Value
from ..terms import Align, Argument, Elementwise, Reduce, Result, Term, align, in_order

_MOST_PIECES = 4
_JOINS = {"sum": "add", "max": "maximum", "min": "minimum"}

# An output whole, or the dimension in which it is cut and its pieces, each of size one there.
Unrolled = Term | tuple[int, list[Term]]


class _CannotUnroll(Exception):
    pass


def unrolled(outputs: Sequence[Term]) -> list[Unrolled] | None:
    ordered = in_order(outputs)
    counters = [term for term in ordered if _made_by(term, "iota") and 1 < term.shape[0] <= _MOST_PIECES]
    if len(counters) != 1:
        return None
    try:
        dims = _dims_along(counters[0], ordered)
        unroller = _Unroller(counters[0], dims)
        for term in ordered:
            unroller.add(term)
        result = [(dims[o], unroller.pieces[o]) if o in dims else unroller.pieces[o][0] for o in outputs]
    except _CannotUnroll:
        return None
    pieces = [piece for output in outputs for piece in unroller.pieces[output]]
    return result if not dims.keys().isdisjoint(outputs) and all(isinstance(p, Term) for p in pieces) else None


def _made_by(term: object, op: str) -> TypeGuard[Result]:
    return isinstance(term, Result) and term.call.node.op == op


def _constant(number: float, like: Term) -> Term:
    filling = Node("full", ([1], number, nvfuser.lcdtype_to_nvdtype(like.dtype)), {})
    return Result.made_by(filling, (1,), like.dtype)


def _dims_along(counter: Term, ordered: Sequence[Term]) -> dict[Term, int]:
    """For each term that has one, the dimension that runs along the counter."""
    linked: dict[tuple[Term, int], list[tuple[Term, int]]] = {}
    for term in ordered:
        for dim in range(len(term.shape)):
            for operand, source in zip(term.operands, term.sources(dim) or ()):
                if source is not None:
                    linked.setdefault((term, dim), []).append((operand, source))
                    linked.setdefault((operand, source), []).append((term, dim))
    dims, stack = {counter: 0}, [(counter, 0)]
    while stack:
        for term, dim in linked.get(stack.pop(), ()):
            if term not in dims:
                stack.append((term, dim))
            if dims.setdefault(term, dim) != dim:
                raise _CannotUnroll
    return dims


class _Unroller:
    def __init__(self, counter: Result, dims: dict[Term, int]) -> None:
        self._counter, self._dims, self._count = counter, dims, counter.shape[0]
        # One for each index, or just one for a term without the dimension. What follows from the index is a number.
        self.pieces: dict[Term, list[Any]] = {}
        self._made: dict[tuple[object, ...], Term] = {}

    def add(self, term: Term) -> None:
        if term is self._counter:
            _, *start_and_step = self._arguments(self._counter.call.node, self._counter.call.operands)[:3]
            if start_and_step != [0, 1]:
                raise _CannotUnroll
            self.pieces[term] = [*range(self._count)]
        elif term in self._dims:
            self.pieces[term] = [self._piece(term, index) for index in range(self._count)]
        elif isinstance(term, Reduce) and term.operands[0] in self._dims:
            self.pieces[term] = [self._reduced(term)]
        elif any(operand in self._dims for operand in term.operands):
            raise _CannotUnroll
        else:
            self.pieces[term] = [self._once(term.but(operands=tuple(self.pieces[o][0] for o in term.operands)))]

    def _once(self, term: Term) -> Term:
        """The partner half is the other piece of the same input, and is to be loaded once."""
        return self._made.setdefault(term.structure, term)

    def _arguments(self, node: Node, operands: Sequence[object]) -> list[object]:
        """The call's positional arguments, with constants as numbers."""
        remaining = iter(operands)
        given = [next(remaining) if isinstance(arg, Value) else arg for arg in node.args]
        return [(*x.call.node.args, None)[0] if _made_by(x, "define_scalar") else x for x in given]

    def _piece(self, term: Term, index: int) -> Term | int:
        dim = self._dims[term]
        shape = (*term.shape[:dim], 1, *term.shape[dim + 1 :])
        if isinstance(term, Argument):
            return self._once(term.narrowed(dim, index, 1))
        if not isinstance(term, (Elementwise, Align, Reduce)):
            raise _CannotUnroll
        operands = tuple(self.pieces[operand][index if operand in self._dims else 0] for operand in term.operands)
        if not all(isinstance(operand, Term) for operand in operands):
            return self._folded(term, operands, shape)
        if isinstance(term, Align):
            return self._once(align(operands[0], term.dims, shape))
        return self._once(term.but(shape=shape, operands=operands))

    def _folded(self, term: Term, operands: Sequence[Term | int], shape: tuple[int, ...]) -> Term | int:
        if isinstance(term, Align) or (isinstance(term, Elementwise) and term.node.op == "set"):
            return operands[0]
        if isinstance(term, Elementwise):
            op, (first, *others) = term.node.op, self._arguments(term.node, operands)
            if op == "eq" and all(type(x) is int for x in (first, *others)):
                return first == others[0]
            if op == "where" and type(first) is bool and len(others) == 2:
                chosen = others[0] if first else others[1]
                if isinstance(chosen, Term) and chosen.dtype == term.dtype:
                    return self._once(align(chosen, range(len(shape)), shape))
                if isinstance(chosen, (int, float)):
                    return align(_constant(chosen, term), [*[None] * (len(shape) - 1), 0], shape)
        raise _CannotUnroll

    def _reduced(self, term: Reduce) -> Term:
        """A reduction across the pieces first joins them, element by element."""
        (operand,) = term.operands
        joined, *others = pieces = self.pieces[operand]
        # nvFuser would widen a narrower type.
        if not all(isinstance(piece, Term) for piece in pieces) or operand.dtype != term.dtype:
            raise _CannotUnroll
        join = Node(_JOINS[term.op], (Value(), Value()), {})
        for piece in others:
            joined = Elementwise(joined.shape, joined.dtype, (joined, piece), join)
        return term.but(operands=(joined,))
