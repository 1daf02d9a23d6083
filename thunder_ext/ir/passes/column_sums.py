"""Giving column sums a kernel of their own, where they would slow the row reductions beside them.

A norm's backward reduces along rows for the input's gradient, and down columns for the weight's. nvFuser's kernel for
both takes one row per block, and only sums that run over the same dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..terms import Argument, Reduce, Term, in_order, rebuilt

# A shorter row leaves most of a block's threads idle.
_SHORT_ROW = 512
# That kernel spends over 10 µs on joining its blocks' sums. Up to so many elements, reading them again costs less.
_READ_TWICE = 3 * 2**22
# Few columns make too few blocks, unless these join their sums. At such sizes a second, tiny kernel joins them sooner.
_JOINED_APART = range(2**20, 2**23)


def _is_along_rows(term: Reduce) -> bool:
    sizes = term.operands[0].shape
    return max((dim for dim, size in enumerate(sizes) if size > 1), default=None) in term.dims


def _length(term: Term) -> int:
    return math.prod(term.operands[0].shape) // math.prod(term.shape)


def in_stages(outputs: Sequence[Term], input_count: int) -> tuple[list[list[Term]], list[int]]:
    """The outputs of each stage, and where each of `outputs` is among them all.

    A stage's outputs are further inputs of the later ones, numbered from `input_count`.
    """
    reductions = [term for term in in_order(outputs) if isinstance(term, Reduce)]
    rows = [term for term in reductions if _is_along_rows(term)]
    columns = [term for term in reductions if term not in rows]
    whole = [[*outputs]], [*range(len(outputs))]
    if not rows or not columns or not set(columns).isdisjoint(in_order(rows)):
        return whole
    kinds = {(term.operands[0].shape, term.dims) for term in columns}
    is_big = math.prod(columns[0].operands[0].shape) > _READ_TWICE
    if len(kinds) == 1 and max(map(_length, rows)) >= _SHORT_ROW and is_big:
        return whole
    first, late, places = _cut(outputs, rows, columns, input_count)
    late = rebuilt(late, lambda term, operands: _in_two_steps(term.but(operands=operands) if operands else term, kinds))
    joins = [term for term in in_order(late) if isinstance(term, Reduce) and isinstance(term.operands[0], Reduce)]
    if not joins or len(kinds) == 1 or math.prod(columns[0].operands[0].shape) not in _JOINED_APART:
        return [first, late], places
    # Alone in its stage the first step is scheduled whole, and one fill serves all its sums. That pays at such sizes.
    second, third, later = _cut(late, [join.operands[0] for join in joins], joins, input_count + len(first))
    return [first, second, third], [p if p < len(first) else len(first) + later[p - len(first)] for p in places]


def _cut(
    outputs: Sequence[Term], handed_on: Sequence[Term], put_off: Sequence[Term], input_count: int
) -> tuple[list[Term], list[Term], list[int]]:
    """The outputs of two stages, and where each of `outputs` is among them. The second has all that needs `put_off`."""
    late = [output for output in outputs if not set(put_off).isdisjoint(in_order([output]))]
    first = [output for output in outputs if output not in late]
    first += [term for term in in_order(late) if term in handed_on and term not in first]

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        if term in handed_on:
            return Argument.holding(term, input_count + first.index(term))
        return term.but(operands=operands) if operands else term

    places = [first.index(output) if output in first else len(first) + late.index(output) for output in outputs]
    return first, rebuilt(late, rule), places


def _in_two_steps(term: Term, kinds: set[tuple[tuple[int, ...], tuple[int, ...]]]) -> Term:
    """First over the dimensions of another sum, so that the two read their inputs together; or over all but one."""
    if not isinstance(term, Reduce):
        return term
    (operand,), dims = term.operands, term.dims
    is_narrow = len(dims) > 1 and math.prod(term.shape) < _SHORT_ROW and math.prod(operand.shape) in _JOINED_APART
    first_steps = sorted(kinds)
    if is_narrow:
        first_steps.append((operand.shape, dims[:-1]))
    for shape, fewer in first_steps:
        if shape == operand.shape and set(fewer) < set(dims):
            kept = [dim for dim in range(len(shape)) if dim not in fewer]
            partial = term.but(shape=tuple(shape[dim] for dim in kept), dims=fewer)
            return term.but(operands=(partial,), dims=tuple(kept.index(d) for d in dims if d not in fewer))
    return term
