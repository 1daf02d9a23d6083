"""Joining equal parts of a row, as a rope does, by choosing between them. That is elementwise, and any kernel can."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...upstream import nvfuser
from ..graph import Node, Value
from ..terms import Align, Elementwise, Reduce, Result, Slice, Term, align, in_order, rebuilt, reshape, spelling_of

# Each element reads all the parts.
_MOST_PARTS = 4
# A rope's half in bfloat16, with its casts, is 7 steps deep.
_MOST_DEPTH = 12
_AT_MOST_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)


def with_choices(outputs: Sequence[Term]) -> list[Term]:
    return _with_choices(outputs, only_of_slices=False)


def with_choices_of_slices(outputs: Sequence[Term]) -> list[Term]:
    return _with_choices(outputs, only_of_slices=True)


def _with_choices(outputs: Sequence[Term], *, only_of_slices: bool) -> list[Term]:
    counter_to, summed = functools.cache(counter), _summed_down_columns(outputs)

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        needs_slices = only_of_slices and term not in summed
        term = term.on(operands)
        parts = _parts(term) if isinstance(term, Result) else ()
        if len(halves := _tensors(parts)) == len(parts) == 2 and (joined := _Halves(term, counter_to(2)).join(*halves)):
            return joined
        if not 1 < len(parts) <= _MOST_PARTS or (needs_slices and not all(map(_is_a_slice, _tensors(parts)))):
            return term
        return _chosen(term, parts, counter_to(len(parts)))

    return rebuilt(outputs, rule)


def _summed_down_columns(outputs: Sequence[Term]) -> set[Term]:
    """Each `cat` of computed parts before a sum such as a bias's gradient, if no row is reduced beside it."""
    sums = [term for term in in_order(outputs) if isinstance(term, Reduce)]
    if any(len(term.operands[0].shape) - 1 in term.dims for term in sums):
        return set()
    cats = (term for term in in_order(sums) if isinstance(term, Result) and term.call.node.op == "cat")
    return {term for term in cats if all(isinstance(part, Elementwise) for part in _parts(term))}


def _tensors(parts: Sequence[Term | int]) -> list[Term]:
    return [part for part in parts if isinstance(part, Term) and part.dtype]


def _is_a_slice(term: Term) -> bool:
    """Or a function of one, such as its negative."""
    while isinstance(term, Elementwise) and len(term.operands) == 1:
        term = term.operands[0]
    return isinstance(term, Slice)


def counter(count: int) -> Term:
    counting = Node("iota", (count, 0, 1, nvfuser.lcdtype_to_nvdtype(torch.int64)), {})
    return Result.made_by(counting, (count,), torch.int64)


def _without_sign(part: Term | int) -> tuple[Term | int, float]:
    """`-x` as x and -1. Widening and narrowing again changes nothing."""
    term, sign = part, 1.0
    while isinstance(term, Elementwise) and term.node.op in ("cast", "neg", "set"):
        assert isinstance(part, Term)
        if term.dtype not in (part.dtype, torch.float32) or part.dtype not in _AT_MOST_FLOAT32:
            break
        sign = -sign if term.node.op == "neg" else sign
        term = term.operands[0]
        if sign < 0 and term.dtype == part.dtype:
            return term, sign
    return part, 1.0


def _parts(term: Result) -> Sequence[Term | int]:
    """The tensors and constants that its last dimension consists of, if they are equally long."""
    call, node = term.call, term.call.node
    tensors = [operand for operand in call.operands if operand.dtype]
    if node.op not in ("cat", "pad") or {x.shape[:-1] for x in tensors} != {term.shape[:-1]}:
        return ()
    length = tensors[0].shape[-1]
    if any((x.shape[-1], x.dtype) != (length, term.dtype) for x in tensors) or length < 2 or term.shape[-1] % length:
        return ()
    if node.op == "cat":
        return tensors
    widths: Any = node.args[1] if len(node.args) > 1 else None
    fill = [*node.args[2:], *node.kwargs.values(), None][0]
    if not widths or not all(type(width) is int and width >= 0 for width in widths) or widths[0] % length:
        return ()
    filling: Any = call.operands[-1] if isinstance(fill, Value) else fill or 0
    return [*[filling] * (widths[0] // length), tensors[0], *[filling] * (widths[1] // length)]


def elementwise(op: str, shape: tuple[int, ...], dtype: torch.dtype | None, *args: object) -> Term:
    node = Node(op, tuple(Value() if isinstance(arg, Term) else arg for arg in args), {})
    return Elementwise(shape, dtype, tuple(arg for arg in args if isinstance(arg, Term)), node)


def _chosen(term: Term, parts: Sequence[Term | int], counted: Term) -> Term:
    count, outer = len(parts), [*range(len(term.shape) - 1)]
    shape = (*term.shape[:-1], count, term.shape[-1] // count)
    index = align(counted, [*[None] * len(outer), 0, None])
    are_here = [elementwise("eq", index.shape, torch.bool, index, number) for number in range(count - 1)]
    # With the sign left out of the choice, whatever computed the parts is done once for them all.
    bare, signs = zip(*map(_without_sign, parts))
    spread = [_as_one_of_many(x) if isinstance(x, Term) and x.dtype else x for x in bare]
    result: Any = spread[-1]
    for number in reversed(range(count - 1)):
        own_shape = shape if _tensors(spread[number:]) else index.shape
        result = elementwise("where", own_shape, term.dtype, are_here[number], spread[number], result)
    if min(signs) < 0:
        wide = cast(result, torch.float32)
        negative = elementwise("neg", shape, torch.float32, wide)
        result = negative if signs[-1] < 0 else wide
        for number in reversed(range(count - 1)):
            result = elementwise(
                "where", shape, torch.float32, are_here[number], negative if signs[number] < 0 else wide, result
            )
    # nvFuser chooses in a wider type.
    return reshape(cast(result, term.dtype), term.shape)


class _Halves:
    """`cat([a * c - b * s, b * c + a * s])` as one formula of the row whose halves are a and b."""

    def __init__(self, joined: Term, counted: Term) -> None:
        self._joined, self._has_row = joined, False
        index = align(counted, [*[None] * (len(joined.shape) - 1), 0, None])
        self._is_first = elementwise("eq", index.shape, torch.bool, index, 0)
        self._both = functools.cache(self._merged)

    def join(self, first: Term, second: Term) -> Term | None:
        """None unless they are such formulas."""
        both = self._both(first, second, 0) if isinstance(first, Elementwise) else None
        return reshape(both, self._joined.shape) if both and self._has_row else None

    def _merged(self, a: Term, b: Term, depth: int) -> Term | None:
        """With a dimension before the last, along which it is first a and then b."""
        if (a.shape, a.dtype) != (b.shape, b.dtype) or depth > _MOST_DEPTH:
            return None
        if a.structure == b.structure:
            return _as_one_of_many(a) if a.dtype else a
        if isinstance(a, Align) and isinstance(b, Align):  # Each half has its own part of a table.
            return self._choice(_as_one_of_many(a), _as_one_of_many(b))
        if isinstance(a, Slice) and isinstance(b, Slice):
            return self._of_slices(a, b)
        if not (isinstance(a, Elementwise) and isinstance(b, Elementwise) and a.dtype):
            return None
        found = [self._both(x, y, depth + 1) for x, y in zip(a.operands, b.operands)]
        operands = [each for each in found if each is not None]
        if not len(operands) == len(a.operands) == len(b.operands):
            return None
        if spelling_of(a.node) == spelling_of(b.node):
            return a.but(shape=_broadcast(operands), operands=tuple(operands))
        if {a.node.op, b.node.op} != {"add", "sub"} or [x.dtype for x in operands] != [torch.float32] * 2:
            return None
        left, right = operands
        signed = [elementwise("neg", right.shape, right.dtype, right) if x.node.op == "sub" else right for x in (a, b)]
        return elementwise("add", _broadcast([left, right, self._is_first]), a.dtype, left, self._choice(*signed))

    def _of_slices(self, a: Slice, b: Slice) -> Term | None:
        (row,), (*outer, length) = a.operands, a.shape
        if (b.operands, a.dim, b.dim) != (a.operands, len(outer), len(outer)) or row.shape[-1] != 2 * length:
            return None
        if (a.start, b.start) == (length, 0):
            return self._choice(_as_one_of_many(a), _as_one_of_many(b))
        self._has_row = True
        return reshape(row, (*outer, 2, length)) if (a.start, b.start) == (0, length) else None

    def _choice(self, first: Term, second: Term) -> Term:
        chosen = elementwise("where", _broadcast([self._is_first, first]), first.dtype, self._is_first, first, second)
        return chosen if first.dtype is torch.float32 else cast(chosen, first.dtype)


def _broadcast(terms: Sequence[Term]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(term.shape for term in _tensors(terms)))))


def _as_one_of_many(part: Term) -> Term:
    """With a dimension of size one before its last. A slice of a row becomes a slice in that dimension."""
    *outer, length = part.shape
    if isinstance(part, Slice) and part.dim == len(outer):
        (whole,) = part.operands
        if part.start % length == whole.shape[-1] % length == 0:
            pieces = reshape(whole, (*outer, whole.shape[-1] // length, length))
            return Slice((*outer, 1, length), part.dtype, (pieces,), len(outer), part.start // length)
    return align(part, [*range(len(outer)), None, len(outer)])


def cast(term: Term, dtype: torch.dtype | None) -> Term:
    return elementwise("cast", term.shape, dtype, term, nvfuser.lcdtype_to_nvdtype(dtype))
