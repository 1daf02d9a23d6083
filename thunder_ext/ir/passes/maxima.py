"""Cheaper forms of the maximum that is subtracted before `exp`, as in a softmax or a log-sum-exp."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..graph import bound_on
from ..terms import Align, Elementwise, Reduce, Term, constant_in, in_order, rebuilt
from .choosing import elementwise

# The logarithm of float32's largest number, less a margin for rounding.
_LARGEST_EXPONENT = 86
# These give NaN if an operand is NaN.
_PASSING_NAN = frozenset(
    "abs add cast div exp exp2 log log1p log2 mul neg reciprocal set sub truediv".split()  # noqa: SIM905
)


def without_idle_nan_checks(outputs: Sequence[Term]) -> list[Term]:
    """A maximum need not skip NaN, as Triton's does, if a sum makes that row's results NaN anyway.

    Under its own schedule nvFuser then uses the GPU's one instruction for it.
    """
    order = in_order(outputs)

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        if isinstance(term, Reduce) and term.op == "max" and _unchecked(term.operands[0]):
            return term.on(operands if _shows(term, order, outputs) else operands[0].operands[-1:])
        return term.on(operands)

    return rebuilt(outputs, rule)


def in_one_pass(outputs: Sequence[Term]) -> list[Term]:
    """`sum(exp(x - top))` as `sum(exp(x)) / exp(top)`, where `x` is capped so that this cannot overflow.

    The sum then need not wait for the maximum, and the row is neither kept nor computed twice.
    """
    readers = collections.defaultdict(list)
    for term in in_order(outputs):
        for operand in term.operands:
            readers[operand].append(term)

    def is_only_summed(term: Term, dims: tuple[int, ...]) -> bool:
        return term not in outputs and all(
            (reader.op, reader.dims) == ("sum", dims)
            if isinstance(reader, Reduce)
            else _unmasked(reader) is term and is_only_summed(reader, dims)
            for reader in readers[term]
        )

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        term, summed = term.on(operands), term.operands[:1]
        if not isinstance(term, Reduce) or term.op != "sum" or term.dtype is not torch.float32:
            return term
        if not (found := _weights(_unmasked(operands[0]), term.dims)):
            return term
        x, top, steps = found
        length = math.prod(x.shape[dim] for dim in term.dims)
        is_capped = isinstance(x, Elementwise) and 2 * bound_on(x.node.results) + math.log(length) < _LARGEST_EXPONENT
        if not is_capped or not is_only_summed(_unmasked(summed[0]), term.dims):
            return term
        body = _applied(steps, x)
        if (masked := operands[0]) is not steps[-1]:
            body = masked.on(tuple(body if each is steps[-1] else each for each in masked.operands))
        # A true division, so that a row with one element that counts still sums to exactly one.
        return elementwise("div", term.shape, term.dtype, term.on((body,)), _applied(steps, top))

    return rebuilt(outputs, rule)


def _arguments(term: Term | float, *ops: str) -> list[Term | float]:
    """Those of an elementwise step that is one of `ops`, with its constants as numbers."""
    if not isinstance(term, Elementwise) or term.node.op not in ops or term.node.kwargs:
        return []
    operands = iter(term.operands)
    return [arg if isinstance(arg, (int, float)) else constant_in(next(operands, term)) for arg in term.node.args]


def _unchecked(term: Term) -> Term | None:
    """The `x` of `where(x != x, -inf, x)`."""
    match _arguments(term, "where"):
        case [condition, lowest, Term() as x] if lowest == -math.inf and _arguments(condition, "ne") == [x, x]:
            return x if (x.shape, x.dtype) == (term.shape, term.dtype) else None
    return None


def _unmasked(term: Term) -> Term:
    """The `x` of `where(c, x, 0)` or `where(c, 0, x)`. Any other term is its own."""
    match _arguments(term, "where"):
        case [_, Term() as x, 0] | [_, 0, Term() as x] if (x.shape, x.dtype) == (term.shape, term.dtype):
            return x
    return term


def _weights(term: Term, dims: tuple[int, ...]) -> tuple[Term, Term, list[Term]] | None:
    """For `exp(x - top)`, where `top` is the maximum of `x` over `dims`: those two, and the steps of `exp`."""
    if not _arguments(term, "exp", "exp2"):
        return None
    steps, exponent = [term], term.operands[0]
    match _arguments(exponent, "mul"):
        case [Term() as scaled, float(rate)] if _arguments(term, "exp2") and 0 < rate <= math.log2(math.e):
            steps, exponent = [exponent, term], scaled
    match _arguments(exponent, "sub"):
        case [Term() as x, Align(operands=(Reduce(op="max") as top,)) as spread] if top.dims == dims:
            is_its_own = x in (top.operands[0], _unchecked(top.operands[0])) and x.dtype is term.dtype
            is_in_place = [spread.dims[dim] for dim in top.kept] == [*range(len(top.kept))]
            return (x, top, steps) if is_its_own and is_in_place and x.shape == term.shape else None
    return None


def _applied(steps: Sequence[Term], x: Term) -> Term:
    for step in steps:
        x = step.but(shape=x.shape, operands=(x, *step.operands[1:]))
    return x


class _Effect(NamedTuple):
    """What a NaN among the elements of a maximum does to a term."""

    # For each dimension that the maximum keeps, the term's.
    rows: tuple[int, ...]
    # It is NaN in that element's place.
    holds: bool = False
    # Its whole row is NaN.
    fills: bool = False
    # Its row depends on whether the maximum skips the NaN.
    differs: bool = False


def _shows(top: Reduce, order: Sequence[Term], outputs: Sequence[Term]) -> bool:
    """Whether it may matter to an output that this maximum skips NaN."""
    x = top.operands[0].operands[-1]
    long = [dim for dim in top.kept if x.shape[dim] > 1]
    effects = {x: _Effect((*long,), holds=True), top: _Effect((*map(top.kept.index, long),), differs=True)}
    for term in order:
        if term in effects or not (given := [effects[each] for each in term.operands if each in effects]):
            continue
        effect = _effect_on(term, given, x, top.dims)
        if effect is not None:
            effects[term] = effect
        elif any(each.differs for each in given):
            return True
    return any(effects[output].differs for output in outputs if output in effects)


def _effect_on(term: Term, given: Sequence[_Effect], x: Term, dims: tuple[int, ...]) -> _Effect | None:
    """None if its rows cannot be followed."""
    first = given[0]
    if isinstance(term, Elementwise) and all(each.rows == first.rows for each in given):
        # A cast to an integer has no NaN.
        passes = term.node.op in _PASSING_NAN and term.dtype is not None and term.dtype.is_floating_point
        fills = passes and any(each.fills for each in given)
        holds = passes and term.shape == x.shape and any(each.holds for each in given)
        return _Effect(first.rows, holds, fills, not fills and any(each.differs for each in given))
    if isinstance(term, Align) and all(dim in term.dims for dim in first.rows):
        return first._replace(rows=(*map(term.dims.index, first.rows),), holds=False)
    if isinstance(term, Reduce) and all(dim in term.kept for dim in first.rows):
        fills = term.op == "sum" and (first.fills or (first.holds and term.dims == dims))
        return _Effect((*map(term.kept.index, first.rows),), False, fills, not fills and first.differs)
    return None
