"""Fitting terms to run in lanes, and parting those that do from those that do not."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence

import torch

from ..graph import Node, Value
from ..terms import Align, Argument, Call, Reduce, Result, Term, align, in_order, rebuilt
from .choosing import cast, counter, elementwise
from .unjoining import joined_along

_HALVES = (torch.float16, torch.bfloat16)
_FEW_STEPS = 24


def in_turn(
    outputs: Sequence[Term],
    input_count: int,
    can_be_a_stage: Callable[[list[Term], list[list[Term]]], bool],
    most: float,
) -> tuple[list[list[Term]], list[int]] | None:
    """The outputs of each stage, and where each of `outputs` is among them all. None if that takes over `most` stages.

    A stage's outputs are further inputs of the later ones, numbered from `input_count`. No output is an input.
    """
    stages: list[list[Term]] = []
    rest = [*outputs]
    while order := [term for term in _rows_first(rest) if term.dtype and not isinstance(term, Argument)]:
        if len(stages) >= most:
            return None

        def is_too_long(length: int, order: Sequence[Term] = order, rest: Sequence[Term] = rest) -> bool:
            return not can_be_a_stage(_handed_on(order[:length], rest), stages)

        length = bisect.bisect_left(range(1, len(order) + 1), True, key=is_too_long)
        first = input_count + sum(map(len, stages))
        stages.append(_handed_on(order[: max(length, 1)], rest) or order[:1])
        held = {term: Argument.holding(term, first + place) for place, term in enumerate(stages[-1])}
        rest = rebuilt(rest, lambda term, operands, held=held: held.get(term) or term.on(operands))  # type: ignore[misc]
    return stages, [term.position - input_count for term in rest if isinstance(term, Argument)]


def without_cats(outputs: Sequence[Term]) -> list[Term]:
    """Each as a choice by the position, which is free once a thread's loops are unrolled."""

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        term = term.on(operands)
        if not isinstance(term, Result) or term.dtype is None or (dim := joined_along(term)) is None:
            return term
        if term.dtype.itemsize < 4 and term.dtype not in (*_HALVES, torch.bool):
            return term
        index = align(counter(term.shape[dim]), [0 if own == dim else None for own in range(len(term.shape))])
        # nvFuser chooses in a wider type.
        wide = torch.promote_types(term.dtype, torch.float32) if term.dtype in _HALVES else term.dtype
        chosen, start = None, 0
        for part in term.call.operands:
            placed = _placed(part if part.dtype is wide else cast(part, wide), dim, start, term.shape)
            is_here = elementwise("ge", index.shape, torch.bool, index, start)
            chosen = elementwise("where", term.shape, wide, is_here, placed, chosen) if chosen else placed
            start += part.shape[dim]
        assert chosen is not None
        return chosen if wide is term.dtype else cast(chosen, term.dtype)

    return rebuilt(outputs, rule)


def _placed(part: Term, dim: int, start: int, shape: tuple[int, ...]) -> Term:
    if part.shape[dim] == 1:
        return part
    widths = [0, 0] * (len(shape) - 1 - dim) + [start, shape[dim] - start - part.shape[dim]]
    return Result(shape, part.dtype, (Call((), None, (part,), Node("pad", (Value(), widths), {})),), 0)


def with_own_counters(outputs: Sequence[Term]) -> list[Term]:
    """A counter, or a mask made of counters, that runs along two dimensions would tie them together."""
    # For each term that is made of counters and constants alone, its steps if none were shared.
    steps: dict[Term, int] = {}

    def own(term: Term) -> Term:
        return term.but(operands=tuple(map(own, term.operands)))

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        new = term.on(tuple(own(x) if x.shape and steps.get(x, math.inf) <= _FEW_STEPS else x for x in operands))
        if not isinstance(term, Argument) and all(x in steps for x in operands):
            steps[new] = 1 + sum(steps[x] for x in operands)
        return new

    return rebuilt(outputs, rule)


def row_by_row(outputs: Sequence[Term]) -> list[Term]:
    """A reduction across rows and along them in two steps, of which the first can go with others along the rows."""

    def rule(term: Term, operands: tuple[Term, ...]) -> Term:
        term = term.on(operands)
        if not isinstance(term, Reduce) or term.dtype is not operands[0].dtype or min(shape := operands[0].shape) == 1:
            return term
        if len(shape) < 2 or not {0, len(shape) - 1} <= {*term.dims}:
            return term
        return term.but(operands=(term.but(shape=shape[:-1], dims=term.dims[-1:]),), dims=term.dims[:-1])

    return rebuilt(outputs, rule)


def _rows_first(outputs: Sequence[Term]) -> list[Term]:
    """In order, with all that builds on a reduction across rows at the end."""
    is_late: dict[Term, bool] = {}
    for term in in_order(outputs):
        is_late[term] = (isinstance(term, Reduce) and 0 in term.dims) or any(is_late[x] for x in term.operands)
    return sorted(is_late, key=is_late.__getitem__)


def _handed_on(early: Sequence[Term], outputs: Sequence[Term]) -> list[Term]:
    """Those that the later steps read. They broadcast and count for themselves."""
    with_data: set[Term] = set()
    for term in in_order(outputs):
        if isinstance(term, (Argument, Reduce)) or not with_data.isdisjoint(term.operands):
            with_data.add(term)
    kept = {term for term in early if (term in with_data and not isinstance(term, Align)) or term in outputs}
    return [term for term in in_order(outputs, stop=kept.__contains__) if term in kept]
