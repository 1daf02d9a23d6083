"""Moving slices and reshapes out of a kernel, into views of its inputs and outputs.

nvFuser splits a region that has a slice beside a reduction into several kernels. A slice of an elementwise result is
the same function of sliced inputs, and a reshape that splits a dimension goes away once every tensor has it split.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...ops.layout import Layout
from ...upstream.nvfuser import MAX_RANK
from ..terms import (
    Align,
    Argument,
    Call,
    Elementwise,
    Lookup,
    Reduce,
    Reshape,
    Slice,
    Term,
    align,
    in_order,
    rebuilt,
    reshape,
    spelling_of,
)
from .unjoining import unjoined

# One dimension of one term.
Axis = tuple[Term, int]
# A longer chain is not worth computing twice, and would exhaust Python's stack.
_MAX_DEPTH = 100


def hoist(outputs: Sequence[Term]) -> list[Term]:
    """Terms with the same elements in the same order. An output's shape may come back split."""
    result = _hoist_slices(unjoined(outputs))
    while (found := _next_split(result)) is not None:
        result = _hoist_slices(_split(result, *found))
    return rebuilt(result, _choose_early)


def _with(items: Sequence[int], position: int, replacement: Sequence[int]) -> tuple[int, ...]:
    return (*items[:position], *replacement, *items[position + 1 :])


def _hoist_slices(outputs: Sequence[Term]) -> list[Term]:
    done: dict[tuple[Term, int, int, int], Term | None] = {}

    def narrowed(term: Term, dim: int, start: int, length: int, depth: int = 0) -> Term | None:
        if (key := (term, dim, start, length)) in done:
            return done[key]
        shape, sources = _with(term.shape, dim, [length]), term.sources(dim)
        if isinstance(term, Argument):
            done[key] = term.narrowed(dim, start, length)
        elif sources is None or isinstance(term, Reduce) or depth > _MAX_DEPTH:
            done[key] = None
        else:
            operands = tuple(
                operand if source is None else narrowed(operand, source, start, length, depth + 1)
                for operand, source in zip(term.operands, sources)
            )
            done[key] = None if None in operands else term.but(shape=shape, operands=operands)
        return done[key]

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        if isinstance(term, Slice):
            return narrowed(operands[0], term.dim, term.start, term.shape[term.dim]) or term.on(operands)
        return term.on(operands)

    return rebuilt(outputs, rule)


def _choose_early(term: Term, operands: tuple[Term, ...]) -> Term:
    """`where(c, f(a), f(b))` as `f(where(c, a, b))`, for two slices of one computation.

    That halves the work, and nvFuser keeps no reduction in one kernel with a use of it on a smaller domain.
    """
    term = term.on(operands)
    if not isinstance(term, Elementwise) or term.node.op != "where" or len(operands) != 3:
        return term
    condition = operands[0]
    done: dict[tuple[Term, Term], Term | None] = {}

    def merged(a: Term, b: Term, depth: int) -> Term | None:
        if a is b:
            return a
        if (a, b) not in done:
            done[a, b] = None
            if a.dtype is None or a.dtype != b.dtype or depth > _MAX_DEPTH:
                return None
            shape = tuple(map(max, condition.shape, a.shape, b.shape))
            if _is_same_step(a, b):
                parts = tuple(merged(x, y, depth + 1) for x, y in zip(a.operands, b.operands))
                done[a, b] = None if None in parts else a.but(shape=shape, operands=parts)
            if done[a, b] is None and a.dtype.itemsize >= 4:
                # nvFuser would widen a narrower type.
                done[a, b] = term.but(shape=shape, dtype=a.dtype, operands=(condition, a, b))
        return done[a, b]

    result = merged(operands[1], operands[2], 0) if _is_same_step(*operands[1:]) else None
    return result if result is not None and (result.shape, result.dtype) == (term.shape, term.dtype) else term


def _is_same_step(a: Term, b: Term) -> bool:
    """Whether both apply one elementwise op with the same constants."""
    return isinstance(a, Elementwise) and isinstance(b, Elementwise) and spelling_of(a.node) == spelling_of(b.node)


def _reshape_groups(term: Term) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """The smallest runs of dimensions, before and after, that hold the same elements."""
    before, after = ([(t, dim) for dim, size in enumerate(t.shape) if size != 1] for t in (term.operands[0], term))
    while before:
        sides = [before.pop(0)], [after.pop(0)]
        while (sizes := [math.prod(t.shape[dim] for t, dim in side) for side in sides])[0] != sizes[1]:
            smaller = int(sizes[1] < sizes[0])
            sides[smaller].append((before, after)[smaller].pop(0))
        yield sides


def _next_split(outputs: Sequence[Term]) -> tuple[set[Axis], tuple[int, ...]] | None:
    """Axes that run along each other and can all be split, with the sizes that some reshape splits one into."""
    linked: dict[Axis, list[Axis]] = {}
    fixed: set[Axis] = set()
    wishes: list[tuple[Axis, tuple[int, ...]]] = []

    def link(first: Axis, second: Axis) -> None:
        linked.setdefault(first, []).append(second)
        linked.setdefault(second, []).append(first)

    for term in in_order(outputs):
        if isinstance(term, Reshape):
            for one, many in (sorted(sides, key=len) for sides in _reshape_groups(term)):
                if len(many) == 1:
                    link(one[0], many[0])
                elif len(one) == 1:
                    wishes.append((one[0], tuple(t.shape[dim] for t, dim in many)))
            continue
        if isinstance(term, Call):
            fixed.update((operand, dim) for operand in term.operands for dim in range(len(operand.shape)))
        elif isinstance(term, (Slice, Lookup)):
            fixed.add((term.operands[0], term.dim))
            fixed.update((index, dim) for index in term.operands[1:] for dim in range(len(index.shape)))
        for dim in range(len(term.shape)):
            if (sources := term.sources(dim)) is None:
                fixed.add((term, dim))
            for operand, source in zip(term.operands, sources or ()):
                if source is not None:
                    link((term, dim), (operand, source))
    for axis, sizes in wishes:
        axes, stack = {axis}, [axis]
        while stack:
            stack += (new := [other for other in linked.get(stack.pop(), ()) if other not in axes])
            axes.update(new)
        terms = [term for term, _ in axes]
        fits = all(len(term.shape) + len(sizes) - 1 <= MAX_RANK for term in terms)
        if fits and axes.isdisjoint(fixed) and len(set(terms)) == len(terms):
            return axes, sizes
    return None


def _split(outputs: Sequence[Term], axes: set[Axis], sizes: tuple[int, ...]) -> list[Term]:
    split_dim = dict(axes)
    extra = len(sizes) - 1

    def renumber(term: Term, dim: int) -> list[int]:
        """What a dimension of the old term has become."""
        at = split_dim.get(term, math.inf)
        if dim == at:
            return list(range(dim, dim + extra + 1))
        return [dim if dim < at else dim + extra]

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        dim = split_dim.get(term)
        shape = term.shape if dim is None else _with(term.shape, dim, sizes)
        match term:
            case Reshape():
                return reshape(operands[0], shape)
            case Argument() if dim is not None:
                inner = [term.layout.strides[dim] * stride for stride in Layout.contiguous(sizes).strides]
                return term.viewed(shape, _with(term.layout.strides, dim, inner))
            case Elementwise() if dim is not None:
                spread = [*range(dim + 1), *[None] * extra, *range(dim + 1, len(term.shape))]
                operands = tuple(
                    new if old in split_dim or not old.dtype else align(new, spread)
                    for old, new in zip(term.operands, operands)
                )
            case Align():
                dims: list[int | None] = []
                for own, source in enumerate(term.dims):
                    moved = [] if source is None else renumber(term.operands[0], source)
                    dims += [*moved, *[None] * (len(renumber(term, own)) - len(moved))]
                return Align(shape, term.dtype, operands, tuple(dims))
            case Reduce():
                gone = tuple(new for old in term.dims for new in renumber(term.operands[0], old))
                return Reduce(shape, term.dtype, operands, term.op, gone)
            case Slice() | Lookup():
                return term.but(shape=shape, operands=operands, dim=renumber(term, term.dim)[0])
        return term.but(shape=shape, operands=operands)

    return rebuilt(outputs, rule)
